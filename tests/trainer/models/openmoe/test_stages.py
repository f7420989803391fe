import math

import pytest
import torch

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.generation.sampler import Sampler
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import openmoe, oracle, tiny
from tests.stages import curve, loose_settings, model_of, opened, run, strategy

ROWS = tiny.conversations(6)


@pytest.fixture
def moe(published, tmp_path):
    common = {"model": published, "data": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "heldout_fraction": 0}
    return lambda name, **values: run(
        "moe", tmp_path / name, **common | {"lr": 1e-2, "lr_schedule": "constant"} | values
    )


@pytest.fixture
def examples(published):
    renderer = opened(published).renderer
    return [renderer.example(row["messages"]) for row in ROWS]


@pytest.mark.parametrize("options", [{"gradient_checkpointing": True}, {"lora_rank": 2}])
def test_fine_tuning_starts_at_the_checkpoint_and_exports_what_it_learned(moe, examples, options):
    two, three = (moe(f"{steps}", max_steps=steps, **options) for steps in (2, 3))
    first, _, third = curve(three, "lm_loss")
    exported = oracle.weights(model_of(two))
    assert first == pytest.approx(openmoe.mean_loss(examples), abs=1e-4)
    assert first > third == pytest.approx(openmoe.mean_loss(examples, exported), abs=1e-4)
    assert exported.keys() == openmoe.WEIGHTS.keys()
    assert not any(exported[name].equal(openmoe.WEIGHTS[name]) for name in exported if "mlp." in name)
    assert torch.tensor(two.metrics["expert_load"]).shape == (2, openmoe.E)


def test_a_capacity_factor_drops_tokens_in_training_and_not_in_the_export(moe, examples):
    trained = moe("out", capacity_factor=0.5, micro_batch_tokens=1, gradient_checkpointing=True)
    [loss] = curve(trained, "lm_loss")
    assert loss == pytest.approx(openmoe.mean_loss(examples, capacity_factor=0.5), abs=1e-4)
    assert loss != pytest.approx(openmoe.mean_loss(examples), abs=1e-3)
    exported = oracle.mean_loss(oracle.causal(model_of(trained)), examples).item()
    assert exported == pytest.approx(openmoe.mean_loss(examples, oracle.weights(model_of(trained))), abs=1e-4)
    with pytest.raises(InputError, match="other settings"):
        moe("out", capacity_factor=0.5, micro_batch_tokens=2048)


def test_a_capacity_factor_is_refused_for_another_model(moe, tiny_model):
    with pytest.raises(InputError, match="is for OpenMoE, not for a mixtral model"):
        moe("out", model=tiny_model("mixtral"), capacity_factor=1.25)


def test_half_precision_stays_near_the_full_one(moe, examples):
    [loss] = curve(moe("out", precision="bf16"), "lm_loss")
    assert 1e-6 < abs(loss - openmoe.mean_loss(examples)) < 0.05


def test_the_sampler_gives_the_probabilities_of_the_independent_pass(published):
    values, prompts = {"max_new_tokens": 6, "temperature": 0.7}, [[0, 5, 6, 7, 8], [0], [0, 9, 10]]
    sampler = Sampler(LanguageModel.load(opened(published)), [1], loose_settings(**values), strategy(**values))
    tokens = len(opened(published).tokenizer)  # The table has more rows, which are never sampled.
    for prompt, reply in zip(prompts, sampler.sample(prompts, (0,)), strict=True):
        table = (openmoe.logits([prompt + reply.ids])[0, len(prompt) - 1 : -1, :tokens] / 0.7).log_softmax(-1)
        assert reply.logprobs == pytest.approx(table[range(len(table)), reply.ids].tolist(), abs=1e-4)


def test_a_fine_tuned_one_is_the_policy_the_critic_and_the_reward_model_of_ppo(moe, reward_model, tmp_path, rlhf):
    policy = model_of(moe("moe"))
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": pair["prompt"]} for pair in tiny.pairs(8)])
    sizes = {"rollout_size": 4, "batch_size": 4, "max_new_tokens": 4, "max_steps": 2, "heldout_fraction": 0}
    trained = run(
        "ppo", tmp_path / "ppo", model=policy, reward_model=reward_model(policy).uri, data=prompts, lr=1e-2, **sizes
    )
    first, second = curve(trained, "kl")
    assert abs(first) < 1e-4 < abs(second)
    assert rlhf("generate", "--model", trained.uri, "--max-new-tokens", 3, "--json", "the cat").json["tokens"] == 3


def test_the_test_size_trains_on_random_data(tmp_path):
    names = {"model": "builtin://openmoe-test", "data": "builtin://noise/instructions.jsonl"}
    metrics = run("moe", tmp_path, **names, lr=1e-2, batch_size=4, max_steps=6).metrics
    assert metrics["heldout_loss_before"] == pytest.approx(math.log(257), abs=0.1)
    # It can learn which 62 characters there are, and no more.
    assert math.log(62) < metrics["heldout_loss"] < metrics["heldout_loss_before"] - 0.5
