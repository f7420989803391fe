"""An export has the type that training computed in, and what is measured is what it holds."""

import pytest
import torch

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import oracle, tiny
from tests.stages import loose_settings, model_of, opened, run

CHATS = tiny.conversations(6)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = {"instructions": CHATS[:4], "heldout_instructions": CHATS[4:]}
    return run("prepare", folder / "out", **{k: tiny.write_rows(folder / k, v) for k, v in rows.items()}).uri


def served_loss(artifact, train_on="all"):
    examples = [opened(model_of(artifact)).renderer.example(row["messages"], train_on) for row in CHATS[4:]]
    return oracle.mean_loss(oracle.causal(model_of(artifact)).float(), examples).item()


@pytest.mark.parametrize(
    ("values", "expected"),
    [({"precision": "bf16"}, torch.bfloat16), ({"precision": "bf16", "export_dtype": "fp32"}, torch.float32)],
)
def test_the_type_is_the_one_that_was_computed_in_unless_it_is_set(tiny_model, data, tmp_path, values, expected):
    folder = model_of(run("sft", tmp_path / "out", model=tiny_model("gpt2"), data=data, max_steps=1, **values))
    assert {values.dtype for values in oracle.weights(folder).values()} == {expected}
    assert oracle.causal(folder).dtype == expected


@pytest.mark.slow
@pytest.mark.invariant(number=45)
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_stage_and_the_gate_measure_the_rounded_weights(tiny_model, reward_model, data, tmp_path, lora_rank):
    base = tiny_model("llama")
    training = {"model": base, "data": data, "max_steps": 2, "lr": 1e-2, "lora_rank": lora_rank}
    exact, rounded = (run("sft", tmp_path / name, export_dtype=name, **training) for name in ("fp32", "bf16"))
    expected = {name: values.bfloat16() for name, values in oracle.weights(model_of(exact)).items()}
    torch.testing.assert_close(oracle.weights(model_of(rounded)), expected, atol=0, rtol=0)
    assert abs(served_loss(exact) - served_loss(rounded)) > 5e-5
    assert rounded.metrics["heldout_loss"] == pytest.approx(served_loss(rounded), abs=5e-6)

    judging = {"baseline": base, "judge": reward_model(base).uri, "data": data, "max_new_tokens": 2}
    judged = run("evaluate", tmp_path / "gate", model=rounded.uri, **judging).metrics["candidate"]
    assert abs(served_loss(exact, "last") - served_loss(rounded, "last")) > 5e-5
    assert judged["heldout_loss"] == pytest.approx(served_loss(rounded, "last"), abs=5e-6)


def test_weights_that_fp16_cannot_hold_are_refused(tiny_model, tmp_path):
    model = LanguageModel.load(pretrained := opened(tiny_model("llama")))
    model.make_trainable(loose_settings(export_dtype="fp16"))
    model.model.lm_head.weight.data[3, 3] = 1e5
    with pytest.raises(InputError, match=r"lm_head\.weight has values that are too large for fp16"):
        model.export(pretrained, tmp_path / "out")
