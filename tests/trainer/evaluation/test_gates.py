import math

import pytest

from kfp_rlhf.trainer.config.reward_gate import RewardGateSettings
from kfp_rlhf.trainer.evaluation.gates import promotion_gate, reward_gate
from kfp_rlhf.trainer.evaluation.statistics import comparison_metrics
from kfp_rlhf.trainer.generation.sampler import Sampler
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.rewards.loading import open_reward
from tests import tiny
from tests.stages import loose_settings, opened, settings_of, strategy

REWARD = {
    "heldout_pairs": 100,
    "heldout_accuracy": 0.7,
    "heldout_accuracy_interval": [0.6, 0.78],
    "longer_wins_accuracy": 0.6,
}
SIDE = {"score": 0.0, "response_length": 10, "stop_rate": 0.9, "heldout_loss": 2.0}
EVALUATION = {"prompts": 100, "win_rate_interval": [0.6, 0.78], "kl": 3.0, "candidate": SIDE, "baseline": SIDE}


def limits(**values):
    return settings_of("evaluate", model="-", baseline="-", judge="-", data="-", output="-", **values)


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        ({}, {"min_accuracy": 0.7, "min_margin_over_longer": 0.1, "min_pairs": 100}, None),
        ({"heldout_accuracy_interval": [0.5, 0.8]}, {}, "the lower end of the reward model's accuracy is 0.5"),
        ({}, {"min_accuracy": 0.75}, "accuracy is 0.7, and must be at least 0.75"),
        ({}, {"min_margin_over_longer": 0.15}, '"longer wins" is 0.1, and must be at least 0.15'),
        ({"heldout_pairs": 19}, {}, "held-out pairs is 19, and must be at least 20"),
        ({"heldout_accuracy_interval": None}, {}, "is missing or not finite"),
        ({"heldout_accuracy": math.inf}, {}, "is missing or not finite"),
    ],
)
def test_the_reward_gate(change, settings, reason):
    reasons = reward_gate(REWARD | change, RewardGateSettings(**settings))
    assert [reason in each for each in reasons] == ([True] if reason else [])


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        ({}, {"max_kl": 3, "max_length_growth": 0, "min_stop_rate": 0.9, "max_loss_increase": 0}, None),
        ({}, {"min_win_rate": 0.6}, "win rate is 0.6, and must be above 0.6"),
        ({"prompts": 19}, {}, "held-out prompts is 19"),
        ({}, {"max_kl": 2.5}, "KL from the baseline is 3, and must be at most 2.5"),
        ({"kl": None}, {"max_kl": 2.5}, "KL from the baseline is missing"),
        ({"candidate": SIDE | {"response_length": 21}}, {}, "reply length is 1.1, and must be at most 1"),
        ({"candidate": SIDE | {"stop_rate": 0.7}}, {}, "drop in stop rate is 0.2"),
        ({}, {"min_stop_rate": 0.95}, "The stop rate is 0.9"),
        ({"candidate": SIDE | {"heldout_loss": 2.5}}, {"max_loss_increase": 0.25}, "held-out loss is 0.5"),
        ({"baseline": SIDE | {"heldout_loss": None}}, {"max_loss_increase": 0.25}, "held-out loss is missing"),
        ({"candidate": SIDE | {"score": math.nan}}, {}, "mean score is missing or not finite"),
    ],
)
def test_the_promotion_gate(change, settings, reason):
    reasons = promotion_gate(EVALUATION | change, limits(**settings))
    assert [reason in each for each in reasons] == ([True] if reason else [])


def test_no_figures_at_all_fail_both_gates():
    assert len(reward_gate({}, RewardGateSettings())) == 3
    assert len(promotion_gate({}, limits())) == 6


@pytest.mark.slow
def test_a_resampled_copy_of_production_passes_in_at_most_5_percent_of_trials(tiny_model, reward_model):
    """The stage gives both sides the same random numbers, so a copy only ties. Here each side has its own."""
    trials, size, policy, alone = 400, 30, opened(tiny_model("gpt2")), strategy()
    settings = loose_settings(max_new_tokens=2, temperature=1, sampler_batch_size=2000)
    sampler = Sampler(LanguageModel.load(policy), policy.renderer.stop_ids, settings, alone)
    judge = open_reward(ModelSource.find(reward_model(tiny_model("gpt2")).uri), 64)(alone)
    prompts = [policy.renderer.prompt(tiny.turns(f"{n}"), 2) for n in range(size)] * trials

    sides = [sampler.sample([prompt.ids for prompt in prompts], (seed,)) for seed in (1, 2)]
    texts = [[policy.renderer.text(reply.ids) for reply in pair] for pair in zip(*sides, strict=True)]
    margins = [ours - theirs for ours, theirs in judge.score([prompt.row for prompt in prompts], texts)]
    trial_metrics = [comparison_metrics(margins[start : start + size]) for start in range(0, len(margins), size)]
    passed = sum(not promotion_gate(EVALUATION | metrics, limits()) for metrics in trial_metrics)
    assert 0 < passed <= 0.05 * trials
