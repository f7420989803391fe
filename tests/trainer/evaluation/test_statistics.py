import math

import pytest
from scipy.stats import binom, binomtest

from kfp_rlhf.trainer.evaluation.statistics import (
    Outcomes,
    calibration_table,
    preference_metrics,
    wilson_interval,
)


@pytest.mark.parametrize(("wins", "count"), [(0, 1), (1, 1), (7, 10), (0, 50), (433, 500)])
def test_the_interval_is_scipys(wins, count):
    assert wilson_interval(wins / count, count) == pytest.approx(binomtest(wins, count).proportion_ci(method="wilson"))


@pytest.mark.invariant(number=14)
def test_a_tie_never_counts_as_correct():
    metrics = preference_metrics(margins=[1.0, 0.0, 0.0, -3.0], length_margins=[2, 1, 1, 0], questions="abcd")
    assert (metrics["heldout_accuracy"], metrics["longer_wins_accuracy"], metrics["heldout_margin"]) == (
        0.25,
        0.75,
        -0.5,
    )


def test_pairs_that_share_a_prompt_count_once_in_the_interval():
    metrics = preference_metrics([1.0] * 60, [1] * 60, questions="abc" * 20)
    assert metrics["heldout_accuracy_interval"] == pytest.approx(binomtest(3, 3).proportion_ci(method="wilson"))


def test_longer_wins_tosses_a_coin_between_replies_of_one_length():
    assert preference_metrics([1.0, -1.0], [0, 0], questions="ab")["margin_over_longer"] == 0


def test_a_tie_is_half_a_win():
    assert Outcomes.of([1, 0, -1, 1]).rate == 0.625


@pytest.mark.parametrize("candidates", [1, 2, 5, 20])
def test_an_equal_model_passes_with_a_chance_of_at_most_2_and_a_half_percent_among_all_candidates(candidates):
    """Exactly, for each number of prompts that are no tie. So it holds whatever the chance of a tie is."""
    for decided in [*range(1, 150), 500, 2000]:
        passing = (
            wins for wins in range(decided + 1) if Outcomes(2000, wins, decided - wins).interval(candidates)[0] > 0.5
        )
        chance = binom.sf(next(passing, decided + 1) - 1, decided, 0.5)
        assert candidates * chance <= 0.025
    assert candidates * chance > 0.02  # It wastes little power.


def test_ties_do_not_hide_a_few_sure_wins():
    assert Outcomes(prompts=200, wins=6, losses=0).interval()[0] > 0.5 > Outcomes(200, 5, 0).interval()[0]


def test_the_calibration_table_sets_confidence_beside_accuracy():
    three_to_one = math.log(3)
    table = calibration_table([three_to_one, three_to_one, -three_to_one, 0.0, 500.0])
    assert [row["pairs"] for row in table] == [1, 0, 3, 0, 1]
    assert [row["accuracy"] for row in table] == [0.0, None, pytest.approx(2 / 3), None, 1.0]
    assert table[2]["confidence"] == pytest.approx(0.75)
