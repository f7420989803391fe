"""QLoRA on the CPU. The measure is transformers' own 4-bit model, with PEFT on top."""

import gc
import sys
import warnings
import weakref

import pytest
import torch
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from kfp_rlhf.trainer.config.extras import require_extras
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import families, oracle, tiny
from tests.meddling import meddling
from tests.stages import PROMPTS, assert_same_weights, curve, loose_settings, model_of, opened, run, strategy

ROWS = tiny.conversations(4)
QLORA = {"lora_rank": 2, "load_in_4bit": True}
EXAMPLE = Example.of([1, 2], list(range(3, 30)))


def quantized(folder):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").eval()
    for module in model.modules():  # Or on some CPUs it would be repacked for a kernel that computes in bf16.
        module.support_avx512bf16_for_cpu = False
    return model


def placed(folder, **values):
    model, settings = LanguageModel.load(opened(folder)), loose_settings(**QLORA, **values)
    model.make_trainable(settings)
    strategy(**values).learner(model, settings)
    return model


@pytest.fixture
def train(tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    values = {"data": data, "heldout_fraction": 0, "lr": 1e-2, "lr_schedule": "constant", **QLORA}
    return lambda output, model, **more: run("sft", tmp_path / output, model=model, **values | more)


@pytest.mark.invariant(number=44)
def test_training_starts_at_the_4_bit_model_and_exports_it_with_the_adapter(base, train):
    trained, examples = train("out", base, max_steps=3), [opened(base).renderer.example(r["messages"]) for r in ROWS]
    start = oracle.mean_loss(quantized(base), examples).item()
    assert curve(trained)[0] == pytest.approx(start, abs=1e-5)
    assert abs(oracle.mean_loss(oracle.causal(base), examples) - start) > 1e-3
    with warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(quantized(base), trained.fetch("adapter/"))
    export = oracle.causal(model_of(trained))
    assert_close(oracle.logits(export, EXAMPLE.ids), oracle.logits(adapted, EXAMPLE.ids), atol=2e-5, rtol=0)
    assert oracle.mean_loss(export, examples) < start - 0.1


def test_after_a_pass_without_gradients_the_gradient_still_reaches_the_first_layer(tiny_model, tmp_path, monkeypatch):
    """On CPUs with AVX512-BF16, such a pass repacks bitsandbytes' own layers for a kernel that has no gradient."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    model, pretrained = placed(tiny_model("llama")), opened(tiny_model("llama"))
    model.export(pretrained, tmp_path)
    with torch.no_grad():
        model(pack([EXAMPLE]))
    model(pack([EXAMPLE])).logprobs.sum().backward()

    plain = oracle.causal(tmp_path)  # It has the dequantized weights.
    oracle.logprobs(plain, EXAMPLE.ids, EXAMPLE.mask).sum().backward()
    layer, whole = (each.model.layers[0].self_attn.v_proj for each in (model.model, plain))
    expected = 2 * whole.weight.grad @ layer.lora_A["default"].weight.T
    assert_close(layer.lora_B["default"].weight.grad, expected, atol=1e-4, rtol=1e-4)


def test_a_projection_takes_half_a_byte_a_weight_and_its_original_is_let_go(tiny_model):
    model, settings = LanguageModel.load(opened(tiny_model("llama"))), loose_settings(**QLORA)
    originals, count = [*map(weakref.ref, model.projections())], sum(each.numel() for each in model.projections())
    model.make_trainable(settings)
    learner = strategy().learner(model, settings)
    gc.collect()
    assert [each for each in originals if each() is not None] == []
    assert sum(each.nbytes for name, each in learner.network.named_buffers() if name.endswith(".packed")) == count / 2


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_5", "falcon_h1", "nemotron_h", "gpt_oss", "gemma4"])
def test_mixtures_hybrids_and_multimodal_models_compute_what_they_export(tmp_path, model_type):
    model = placed(base := families.build(tmp_path / "base", model_type), gradient_checkpointing=True)
    model.export(opened(base), tmp_path / "out")
    ours, exact = (
        oracle.logprobs(families.load(tmp_path / name, model_type), EXAMPLE.ids, EXAMPLE.mask)
        for name in ("out", "base")
    )
    assert_close(found := model(pack([EXAMPLE])).logprobs, ours, atol=2e-5, rtol=0)
    assert (ours - exact).abs().max() > 1e-3
    found.sum().backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.slow
def test_a_resumed_run_in_bf16_equals_an_unbroken_one(tiny_model, train):
    values = {"max_steps": 3, "save_interval": 1, "precision": "bf16"}
    with meddling(stop_before=2):
        train("resumed", tiny_model("llama"), **values)
    resumed, unbroken = (train(output, tiny_model("llama"), **values) for output in ("resumed", "unbroken"))
    assert_same_weights(resumed, unbroken, tolerance=0)
    assert curve(unbroken)[-1] < curve(unbroken)[0] - 0.1


@pytest.mark.slow
def test_a_reward_model_and_ppo_train_on_a_4_bit_base(tiny_model, tmp_path):
    common = {"model": tiny_model("llama"), "heldout_fraction": 0, "lr": 1e-2, "max_steps": 3, **QLORA}
    judge = run("reward", tmp_path / "reward", data=tiny.write_rows(tmp_path / "pairs", tiny.pairs(4)), **common)
    assert curve(judge)[-1] < curve(judge)[0] - 0.05
    sampling = {"data": tiny.write_rows(tmp_path / "prompts", PROMPTS[:4]), "rollout_size": 4, "max_new_tokens": 4}
    aligned = run("ppo", tmp_path / "ppo", reward_model=judge.uri, **sampling, **common)
    assert max(curve(aligned, "ratio_gap")) < 1e-4
    assert abs(curve(aligned, "kl")[0]) < 1e-4 < abs(curve(aligned, "kl")[-1])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"load_in_4bit": True}, "load_in_4bit applies only to LoRA"),
        ({"lora_target_modules": ["q_proj"]}, "lora_target_modules applies only to LoRA"),
        (QLORA | {"strategy": "fsdp"}, "load_in_4bit keeps a whole base in each process"),
    ],
)
def test_settings_that_cannot_work_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        loose_settings(**values)


def test_without_bitsandbytes_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(InputError, match=r"load_in_4bit needs bitsandbytes, .* pip install"):
        require_extras(loose_settings(**QLORA))
