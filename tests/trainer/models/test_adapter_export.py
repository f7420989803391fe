"""A LoRA run writes its adapter. On the base, in PEFT, that gives the run's merged export."""

import warnings

import pytest
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.data import Comparison
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.reward import RewardModel
from tests import families, oracle, tiny
from tests.stages import PROMPTS, loose_settings, model_of, opened, run

IDS = list(range(1, 30))
ROWS = {"sft": tiny.conversations(4), "moe": tiny.conversations(4), "reward": tiny.pairs(4), "ppo": PROMPTS[:4]}


@pytest.fixture
def train(tmp_path):
    def with_lora(stage, model, output="out", **values):
        data = tiny.write_rows(tmp_path / f"{stage}.jsonl", ROWS[stage])
        values = {"heldout_fraction": 0, "lora_rank": 2, "lora_alpha": 5, "lr": 1e-2, "max_steps": 2} | values
        return run(stage, tmp_path / output, model=model, data=data, **values)

    with warnings.catch_warnings(action="ignore"):  # PEFT warns of what it sets right by itself.
        yield with_lora


def assert_gives_the_export(adapted, artifact, base, ids=IDS):
    expected = oracle.logits(oracle.causal(model_of(artifact)), ids)
    assert_close(oracle.logits(adapted, ids), expected, atol=2e-5, rtol=0)
    untrained = oracle.logits(oracle.causal(base), IDS)
    assert (oracle.logits(adapted, IDS)[:, : untrained.shape[1]] - untrained).abs().max() > 1e-2


@pytest.mark.invariant(number=44)
@pytest.mark.parametrize(("stage", "architecture"), [("sft", "gpt2"), ("sft", "llama"), ("moe", "mixtral")])
def test_peft_finds_the_base_and_gives_the_export(train, tiny_model, stage, architecture):
    trained = train(stage, base := tiny_model(architecture))
    assert_gives_the_export(
        AutoPeftModelForCausalLM.from_pretrained(folder := trained.fetch("adapter/")), trained, base
    )
    # vLLM reads only these.
    assert all(".lora_" in name for name in load_file(folder / "adapter_model.safetensors"))
    ours, theirs = (AutoTokenizer.from_pretrained(each) for each in (folder, model_of(trained)))
    assert (ours.chat_template, ours.eos_token) == (theirs.chat_template, theirs.eos_token)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_added_tokens_come_with_the_adapter(train, tiny_model, architecture):
    trained = train("sft", base := tiny_model(architecture), added_tokens=["cat dog=cat"])
    ids = [*IDS, len(AutoTokenizer.from_pretrained(base)), 7]
    assert_gives_the_export(AutoPeftModelForCausalLM.from_pretrained(trained.fetch("adapter/")), trained, base, ids)
    ours = LanguageModel.load(opened(trained.fetch("adapter/"))).model
    assert_close(ours.state_dict(), oracle.causal(model_of(trained)).state_dict(), atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bert"])
def test_a_reward_models_adapter_holds_its_head(train, tiny_model, architecture):
    trained = train("reward", base := tiny_model(architecture))
    plain = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    adapted, export = PeftModel.from_pretrained(plain, trained.fetch("adapter/")), oracle.classifier(model_of(trained))
    assert oracle.score(adapted, IDS) == pytest.approx(oracle.score(export, IDS), abs=1e-5)
    ours = RewardModel.load(opened(trained.fetch("adapter/")))
    assert ours.model.config.reward_calibration == export.config.reward_calibration
    assert ours(pack([Comparison([], [IDS])])).item() == pytest.approx(oracle.score(export, IDS), abs=1e-5)


@pytest.mark.slow
def test_an_adapter_that_ppo_learned_on_an_artifact_names_that_model(train, tiny_model, reward_model):
    tuned = train("sft", base := tiny_model("llama"), "sft")
    sampling = {"reward_model": reward_model(base).uri, "rollout_size": 4, "max_new_tokens": 4}
    aligned = train("ppo", tuned.uri, **sampling, lora_target_modules=["o_proj"])
    adapted = AutoPeftModelForCausalLM.from_pretrained(aligned.fetch("adapter/"))
    assert_gives_the_export(adapted, aligned, model_of(tuned))


@pytest.mark.slow
def test_rounding_the_export_leaves_the_adapter_exact(train, tiny_model):
    exact, rounded = (train("sft", tiny_model("llama"), name, export_dtype=name) for name in ("fp32", "bf16"))
    ours, theirs = (load_file(each.fetch("adapter/") / "adapter_model.safetensors") for each in (rounded, exact))
    assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "targets", "changed"),
    [
        ("llama", ["q_proj", "1.mlp.down_proj"], {"q_proj", "down_proj"}),
        ("mixtral", ["o_proj"], {"o_proj", "gate"}),  # Routers train whole.
        ("mixtral", ["down_proj"], {"w2", "gate"}),
    ],
)
def test_only_the_chosen_modules_learn(train, tiny_model, architecture, targets, changed):
    base = tiny_model(architecture)
    trained = train("sft", base, lora_target_modules=targets, lora_control_tokens=False)
    old, new = oracle.weights(base), oracle.weights(model_of(trained))
    assert {name.split(".")[-2] for name in old if not old[name].equal(new[name])} == changed
    assert new[untouched := "model.layers.0.self_attn.k_proj.weight"].equal(old[untouched])
    assert_gives_the_export(AutoPeftModelForCausalLM.from_pretrained(trained.fetch("adapter/")), trained, base)


def test_a_module_that_the_model_lacks_is_refused_with_those_that_it_has(tiny_model):
    model = LanguageModel.load(opened(tiny_model("gpt2")))
    with pytest.raises(InputError, match=r"has 'q_proj', but a gpt2 model .* It has c_attn, c_proj, c_fc\."):
        model.make_trainable(loose_settings(lora_rank=2, lora_target_modules=["c_attn", "q_proj"]))


def test_on_a_mamba_hybrid_every_factor_learns_and_the_fused_projection_is_left_out(tmp_path):
    model = LanguageModel.load(opened(families.build(tmp_path, "falcon_h1")))
    model.make_trainable(loose_settings(lora_rank=2))
    oracle.logits(model.model, IDS).square().sum().backward()
    factors = {name: weight for name, weight in model.named_parameters() if "lora_B" in name}
    assert all(weight.grad.any() for weight in factors.values())
    assert {name.split(".")[-4] for name in factors} == {
        f"{name}_proj" for name in ("in", *"qkvo", "gate", "up", "down")
    }


def test_a_dense_model_that_became_a_mixture_gets_no_adapter_and_the_log_says_why(train, tiny_model, capfd):
    assert not train("moe", tiny_model("llama"), max_steps=1).files("adapter/")
    assert "No adapter is written" in capfd.readouterr().err
