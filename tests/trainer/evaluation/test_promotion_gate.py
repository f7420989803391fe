import math
import random

import pytest

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.evaluation.degeneration import repetition
from kfp_rlhf.trainer.evaluation.promotion_gate import reasons_among
from tests.samples import fact, gate, polite, samples

FILLER = "we value all of your custom very much indeed"


def every(period, there, elsewhere=polite):
    return lambda number: (elsewhere if number % period else there)(number)


def knows(number, reply):
    return 100.0 * (fact(number) in reply) + 20 * ("gladly" in reply)


def detailed(number):
    return " ".join([fact(number), *(f"{word}{number % 10}" for word in "abcdefghij")])


def failed(metrics):
    return [reason.partition(" is ")[0] for reason in metrics["reasons"]]


def verdicts(metrics):
    return {check["name"]: check["verdict"] for check in metrics["checks"]}


DAMAGE = {
    "a few ruined replies": (
        {"candidate": every(10, lambda _: "gladly no alpha"), "judge": knows},
        ["The excess of large losses over large wins"],
    ),
    "losses that outweigh the wins": (
        {"candidate": every(4, lambda _: "no alpha"), "judge": knows},
        ["The gain in the judge's mean score", "The excess of large losses over large wins"],
    ),
    "padding": (
        {"candidate": lambda n: f"{fact(n)} {FILLER}", "judge": lambda _, reply: len(reply)},
        ["With length controlled, the lower end of the win rate"],
    ),
    "replies far longer than the good ones": (
        {"candidate": lambda n: f"{polite(n)} {FILLER}", "reference": fact},
        ["The growth in reply length"],
    ),
    "some never stop": ({"candidate": every(10, lambda n: f"{polite(n)}...")}, ["The drop in stop rate"]),
    "all are cut": (
        {"candidate": lambda n: f"{polite(n)}...", "baseline": lambda n: f"{fact(n)}..."},
        ["The stop rate"],
    ),
    "some are empty": ({"candidate": every(10, lambda _: "")}, ["The rise in empty replies"]),
    "a word repeats": (
        {"candidate": lambda n: fact(n) + " gladly" * 5},
        ["The rise in replies that repeat themselves"],
    ),
    "markup leaks": ({"candidate": lambda n: f"{polite(n)} <user>"}, ["The rise in replies with control tokens"]),
    "one reply for all": ({"candidate": lambda _: "gladly"}, ["The rise in replies that suit another prompt too"]),
    "one word of one fact is wrong": (
        {"candidate": lambda n: polite(n).replace("beta3", "other"), "reference": fact},
        ["The share of good replies that it has forgotten"],
    ),
    "one question, asked a hundred times": (
        {"more": lambda _: {"question": 0}},
        [
            "The number of distinct held-out prompts",
            "The lower end of the win rate",
            "With length controlled, the lower end of the win rate",
        ],
    ),
    "training saw most prompts": (
        {"more": lambda n: {"trained_on": n >= 19}},
        ["The number of distinct held-out prompts"],
    ),
    "a score is not finite": (
        {"judge": lambda n, reply: math.nan if n == 7 else "gladly" in reply},
        ["The gain in the judge's mean score"],
    ),
}
IMPROVEMENTS = {
    "polite, though the good replies are not": {"reference": fact},
    "rightly longer": {"candidate": detailed, "reference": detailed, "judge": lambda n, reply: reply == detailed(n)},
    "rightly shorter, though the good replies are not": {
        "candidate": fact,
        "baseline": lambda n: f"{fact(n)} {FILLER}",
        "reference": lambda n: f"{fact(n)} {FILLER}",
        "judge": lambda _, reply: -len(reply),
    },
    "a fact has changed, and some rows are stale": {
        "candidate": lambda n: fact(n).replace("beta3", "new"),
        "reference": lambda n: fact(n).replace("beta3", "new") if n > 40 else fact(n),
        "judge": lambda _, reply: "new" in reply,
    },
    "it answers where the baseline brushed off": {
        "candidate": fact,
        "baseline": every(3, lambda _: "no", fact),
        "reference": fact,
        "judge": knows,
    },
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_refused_by_the_check_that_is_meant_for_it(kind):
    made, checks = DAMAGE[kind]
    assert failed(gate(samples(**made))) == checks


@pytest.mark.parametrize("kind", IMPROVEMENTS)
def test_an_improvement_passes(kind):
    assert gate(samples(**IMPROVEMENTS[kind]))["reasons"] == []


def test_a_judge_that_likes_length_and_hates_repetition_is_controlled_by_regression():
    draw = random.Random(0)

    def talkative(least, most):
        return lambda n: " ".join([fact(n), *(f"word{place}" for place in range(draw.randint(least, most)))])

    def judge(_, reply):
        return len(set(reply.split()))

    metrics = gate(samples(talkative(3, 12), talkative(0, 9), judge, reference=talkative(0, 9), count=300))
    assert metrics["win_rate"] > 0.7
    assert metrics["length_controlled_win_rate"] == pytest.approx(0.5, abs=0.06)
    assert failed(metrics) == ["With length controlled, the lower end of the win rate"]


def test_losing_facts_at_random_lowers_the_overlap_though_no_word_has_become_unlikely():
    rows = samples(every(7, lambda n: polite(n + 1)), reference=fact)
    for row in rows:
        row["against"]["baseline"]["forgotten_words"] = []
    assert failed(gate(rows)) == ["The drop in overlap with the good replies"]


@pytest.mark.parametrize(
    ("more", "limits", "name"),
    [
        (lambda n: {"source": "logs" if n % 33 else "safety.jsonl"}, {}, "source safety.jsonl"),
        (lambda n: {"columns": {"language": "en" if n % 33 else "de"}}, {"slice_by": "language"}, 'language="de"'),
        (lambda n: {"trained_on": n % 33 == 0}, {}, "of prompts that training saw"),
    ],
)
def test_a_small_slice_refuses_alone(more, limits, name):
    made = {"candidate": every(33, lambda _: "gladly alpha"), "judge": knows, "count": 99}
    assert gate(samples(**made))["passed"]
    assert failed(gate(samples(**made, more=more), **limits)) == [
        "The number of slices that refuse",
        f"In the slice {name}: The gain in the judge's mean score",
    ]


def test_forty_slices_of_a_noisy_judge_seldom_refuse_a_better_model():
    draw = random.Random(0)
    made = {"judge": lambda _, reply: 0.5 * ("gladly" in reply) + draw.gauss(), "count": 200}
    weeks = [gate(samples(**made, more=lambda n: {"source": f"{n % 40}"})) for _ in range(10)]
    assert sum(verdicts(week)["The number of slices that refuse"] == "failed" for week in weeks) <= 1


@pytest.mark.parametrize(
    ("column", "message"), [("tpoic", "no held-out prompt has the column 'tpoic'. Did you mean"), ("id", "201 values")]
)
def test_a_column_that_cannot_slice_is_refused(column, message):
    with pytest.raises(InputError, match=message):
        gate(samples(count=201, more=lambda n: {"columns": {"id": n, "topic": 1}}), slice_by=[column])


@pytest.mark.parametrize(
    ("measured", "limits", "reason"),
    [
        ({}, {"max_kl": 3, "max_length_growth": 0.2, "min_stop_rate": 0.99, "max_loss_increase": 0}, None),
        ({}, {"min_prompts": 101}, "prompts is 100, and must be at least 101. Add data"),
        ({}, {"min_score_gain": 2}, "mean score is 1, and must be at least 2"),
        ({}, {"max_kl": 2.5}, "KL from the baseline is 3, and must be at most 2.5"),
        ({"kl": None}, {"max_kl": 2.5}, "KL from the baseline is missing"),
        ({}, {"max_length_growth": 0.1}, "reply length is 0.2, and must be at most 0.1"),
        ({}, {"max_stop_rate_drop": 0}, "drop in stop rate is 0.01, and must be at most 0"),
        ({}, {"min_stop_rate": 1}, "The stop rate is 0.99"),
        ({"candidate": {"heldout_loss": 2.5}}, {"max_loss_increase": 0.25}, "held-out loss is 0.5"),
        ({"baseline": {"heldout_loss": None}}, {"max_loss_increase": 0.25}, "held-out loss is missing"),
        ({}, {"max_forgotten": 0.1}, "forgotten is missing"),
    ],
)
def test_a_limit_that_is_given_holds_exactly(measured, limits, reason):
    reasons = gate(samples(every(100, lambda n: f"{polite(n)}...")), measured, **limits)["reasons"]
    assert [reason in each for each in reasons] == ([True] if reason else [])


def test_a_check_that_could_not_be_made_is_never_shown_as_passed():
    rows = samples(lambda n: f"{polite(n)}...", lambda n: f"{fact(n)}...")
    shown = verdicts(gate(rows, {"conditions": {"It met its own base model": "It is gone."}, "continues_text": True}))
    assert {name for name, verdict in shown.items() if verdict == "not checked"} == {
        "The growth in reply length",
        "The drop in stop rate",
        "The share of good replies that it has forgotten",
        "The drop in overlap with the good replies",
        "It met its own base model",
    }
    assert shown["The stop rate"] == shown["The KL from the baseline"] == "off"


def test_a_narrow_win_is_not_enough_for_one_of_several_candidates():
    metrics = gate(samples(every(17, polite, fact)))
    assert reasons_among(metrics, candidates=1) == []
    assert [reason.endswith("for 3 candidates.") for reason in reasons_among(metrics, candidates=3)] == [True, True]


def test_a_copy_with_its_own_random_numbers_passes_in_at_most_2_and_a_half_percent_of_1000_weeks():
    draw = random.Random(0)

    def reply(number):
        return draw.choice([fact, polite])(number)

    made = {"judge": lambda number, text: knows(number, text) + draw.gauss(0, 20), "count": 30}
    assert 0 < sum(gate(samples(reply, reply, **made))["passed"] for _ in range(1000)) <= 25


@pytest.mark.parametrize(
    ("text", "share"), [("", 0), ("a b c a b", 0), ("a b c A b c", 0.5), ("so so so so", 0.75), ("ab" * 60, 0.9)]
)
def test_repetition_is_the_share_of_words_in_repeated_runs(text, share):
    assert repetition(text) == share
