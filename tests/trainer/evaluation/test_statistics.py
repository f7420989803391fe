import math

import pytest
from scipy.stats import binomtest

from kfp_rlhf.trainer.evaluation.statistics import (
    calibration_table,
    comparison_metrics,
    preference_metrics,
    wilson_interval,
)


@pytest.mark.parametrize(("wins", "count"), [(0, 1), (1, 1), (7, 10), (0, 50), (433, 500)])
def test_the_interval_is_scipys(wins, count):
    assert wilson_interval(wins / count, count) == pytest.approx(binomtest(wins, count).proportion_ci(method="wilson"))


@pytest.mark.invariant(number=14)
def test_a_tie_never_counts_as_correct():
    metrics = preference_metrics(margins=[1.0, 0.0, 0.0, -3.0], length_margins=[2, 1, 1, 0])
    assert (metrics["heldout_accuracy"], metrics["longer_wins_accuracy"], metrics["heldout_margin"]) == (
        0.25,
        0.75,
        -0.5,
    )


def test_a_tie_is_half_a_win():
    assert comparison_metrics([1.0, 0.0, -1.0, 2.0])["win_rate"] == 0.625


def test_the_calibration_table_sets_confidence_beside_accuracy():
    three_to_one = math.log(3)
    table = calibration_table([three_to_one, three_to_one, -three_to_one, 0.0, 500.0])
    assert [row["pairs"] for row in table] == [1, 0, 3, 0, 1]
    assert [row["accuracy"] for row in table] == [0.0, None, pytest.approx(2 / 3), None, 1.0]
    assert table[2]["confidence"] == pytest.approx(0.75)
