import functools
import itertools
import random

import pytest

from kfp_rlhf.trainer.parallel.experts.balancing import balanced, rank_loads


def best_peak(tokens, ranks):
    """By trying every placement."""

    @functools.cache
    def best(left):
        if not left:
            return 0
        hands = ((left[0], *others) for others in itertools.combinations(left[1:], len(tokens) // ranks - 1))
        return min(max(sum(tokens[e] for e in hand), best(tuple(e for e in left if e not in hand))) for hand in hands)

    return best(tuple(range(len(tokens))))


@pytest.mark.parametrize(("experts", "ranks"), [(4, 1), (4, 4), (8, 2), (8, 4), (9, 3), (12, 3), (12, 4)])
def test_the_busiest_rank_ends_within_a_tenth_of_the_best_placement(experts, ranks):
    draw = random.Random(0)
    for skew in [0, 0.3, 1, 2] * 10:
        tokens = [int(100 * draw.lognormvariate(0, skew)) * (draw.random() > 0.1) for _ in range(experts)]
        placement = balanced(draw.sample(range(experts), experts), tokens, ranks)
        assert sorted(placement) == list(range(experts))
        assert max(rank_loads(placement, tokens, ranks)) <= 1.1 * best_peak(tokens, ranks)


def test_few_experts_move_and_none_for_a_small_gain():
    assert balanced([0, 1, 2, 3], [101, 101, 100, 100], 2) == [0, 1, 2, 3]
    placement = balanced(range(8), [9, 9, 1, 1, 1, 1, 1, 1], 2)
    assert rank_loads(placement, [9, 9, 1, 1, 1, 1, 1, 1], 2) == [12, 12]
    assert sum(slot != expert for slot, expert in enumerate(placement)) == 2
