import math

import pytest

from kfp_rlhf.trainer.config.reward_gate import RewardGateSettings
from kfp_rlhf.trainer.evaluation.gates import reward_gate

REWARD = {
    "heldout_pairs": 100,
    "heldout_accuracy": 0.7,
    "heldout_accuracy_interval": [0.6, 0.78],
    "longer_wins_accuracy": 0.6,
    "margin_over_longer": 0.1,
    "margin_over_longer_error": 0.05,
}


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        ({}, {"min_accuracy": 0.7, "min_margin_over_longer": 0.1, "min_pairs": 100}, None),
        ({"heldout_accuracy_interval": [0.5, 0.8]}, {}, "the lower end of the reward model's accuracy is 0.5"),
        ({}, {"min_accuracy": 0.75}, "accuracy is 0.7, and must be at least 0.75"),
        ({}, {"min_margin_over_longer": 0.15}, '"longer wins" is 0.1, and must be at least 0.15'),
        ({"margin_over_longer_error": 0.07}, {}, '"longer wins" is 0.1, and must be above 0.115'),
        ({"margin_over_longer": 0.0, "margin_over_longer_error": 0.0}, {}, "It may have learned only length"),
        ({"margin_over_longer": -0.2}, {"min_margin_over_longer": None}, None),
        ({"heldout_pairs": 19}, {}, "held-out pairs is 19, and must be at least 20"),
        ({"heldout_accuracy_interval": None}, {}, "is missing or not finite"),
        ({"heldout_accuracy": math.inf}, {"min_margin_over_longer": None}, "is missing or not finite"),
    ],
)
def test_the_reward_gate(change, settings, reason):
    reasons = reward_gate(REWARD | change, RewardGateSettings(**settings))
    assert [reason in each for each in reasons] == ([True] if reason else [])


@pytest.mark.parametrize(("accuracy", "passes"), [(0.7, False), (0.8, True)])
def test_a_reward_model_of_format_1_must_beat_longer_wins_too(accuracy, passes):
    old = {name: value for name, value in REWARD.items() if not name.startswith("margin")}
    assert (reward_gate(old | {"heldout_accuracy": accuracy}, RewardGateSettings()) == []) is passes


def test_no_figures_at_all_fail_every_check():
    assert len(reward_gate({}, RewardGateSettings())) == 4
