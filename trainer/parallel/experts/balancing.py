"""Chooses the expert for each slot. A layer takes as long as its busiest rank, and every rank has as many slots."""

from collections.abc import Sequence

_WORTH_MOVING = 0.98  # The busiest rank's load must fall below this share of what it was.


def rank_loads(placement: Sequence[int], tokens: Sequence[int], ranks: int) -> list[int]:
    """`placement` names the expert in each slot, rank by rank, and `tokens` counts each expert's."""
    per_rank = len(placement) // ranks
    return [sum(tokens[e] for e in placement[start : start + per_rank]) for start in range(0, len(placement), per_rank)]


def balanced(placement: Sequence[int], tokens: Sequence[int], ranks: int) -> Sequence[int]:
    """A placement near the best. Of those about as good, it is the one with the fewest moves."""
    candidates = [placement, _swapped(placement, tokens, ranks), _swapped(_greedy(tokens, ranks), tokens, ranks)]
    peaks = [max(rank_loads(candidate, tokens, ranks)) for candidate in candidates]
    return next(each for each, peak in zip(candidates, peaks, strict=True) if peak * _WORTH_MOVING <= min(peaks))


def _greedy(tokens: Sequence[int], ranks: int) -> list[int]:
    """From the busiest expert down, each goes to the idlest rank that has room."""
    assigned: list[list[int]] = [[] for _ in range(ranks)]
    for expert in sorted(range(len(tokens)), key=lambda expert: -tokens[expert]):
        with_room = (held for held in assigned if len(held) < len(tokens) // ranks)
        min(with_room, key=lambda held: sum(tokens[each] for each in held)).append(expert)
    return [expert for held in assigned for expert in held]


def _swapped(start: Sequence[int], tokens: Sequence[int], ranks: int) -> list[int]:
    """Swaps one of the busiest rank's experts for another's, for as long as that leaves both below its load."""
    placement, per_rank = list(start), len(start) // ranks
    while True:
        loads = rank_loads(placement, tokens, ranks)
        busiest = loads.index(max(loads))
        peak, ours, theirs = min(
            (max(loads[busiest] - shed, loads[theirs // per_rank] + shed), ours, theirs)
            for ours in range(busiest * per_rank, (busiest + 1) * per_rank)
            for theirs in range(len(placement))
            for shed in [tokens[placement[ours]] - tokens[placement[theirs]]]
        )
        if peak >= loads[busiest]:
            return placement
        placement[ours], placement[theirs] = placement[theirs], placement[ours]
