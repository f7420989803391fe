"""A PEFT folder is a model. PEFT's own pass through the adapter is the measure."""

import json
import shutil
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.data import Comparison, Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.reward import RewardModel
from kfp_rlhf.trainer.models.source import ModelSource
from tests import families, oracle, tiny
from tests.hub_server import hub  # noqa: F401
from tests.stages import model_of, opened, run

EXAMPLE = Example.of([1], list(range(2, 30)))


def adapt(model, folder, config=None, **saving):
    """Saves an adapter that has learned something, and returns PEFT's model."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(model, config or peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        for weight in adapted.parameters():
            if weight.requires_grad:
                weight.data += 0.2 * torch.randn_like(weight)
        adapted.save_pretrained(folder, **saving)
    return adapted.eval()


def configure(folder, **values):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def assert_is_the_model(address, expected, example=EXAMPLE):
    ours = LanguageModel.load(opened(address))(pack([example])).logprobs
    assert_close(ours, oracle.logprobs(expected, example.ids, example.mask), atol=2e-5, rtol=0)


@pytest.mark.invariant(number=44)
@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", peft.LoraConfig(r=2, lora_alpha=5, target_modules="all-linear", use_rslora=True)),
        ("llama", peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, modules_to_save=["lm_head"])),
        ("llama", peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[3, 4])),
        ("llama", peft.IA3Config(task_type="CAUSAL_LM")),
        ("gpt2", peft.LoraConfig(r=2, target_modules=["c_attn", "wte"], bias="all")),  # Its tables are tied.
        ("gpt2", peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["lm_head"])),
        ("gpt2", peft.LoraConfig(r=2, target_modules=["c_attn"], trainable_token_indices=[3, 4])),
        ("mixtral", peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["experts.down_proj"])),
    ],
)
def test_an_adapter_gives_the_probabilities_that_peft_gives(tiny_model, tmp_path, architecture, config):
    assert_is_the_model(tmp_path, adapt(oracle.causal(tiny_model(architecture)), tmp_path, config))


def test_an_adapter_beside_its_base_needs_no_name_for_it(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "both")
    adapted = adapt(oracle.causal(folder), folder, safe_serialization=False)
    configure(folder, base_model_name_or_path=None)
    assert_is_the_model(folder, adapted)


def test_an_adapter_may_bring_a_tokenizer_and_tables_with_more_tokens(tiny_model, tmp_path):
    model, tokenizer = oracle.causal(tiny_model("llama")), AutoTokenizer.from_pretrained(tiny_model("llama"))
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(tmp_path)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted, new = adapt(model, tmp_path, save_embedding_layers=True), len(tokenizer) - 1
    assert opened(tmp_path).tokenizer.convert_tokens_to_ids("<new>") == new
    assert_is_the_model(tmp_path, adapted, Example.of([1, new], [7, new, 8]))


def test_an_adapter_of_a_multimodal_models_text_model_goes_into_the_whole(tmp_path):
    base = families.build(tmp_path / "base", "qwen3_5")
    adapted = adapt(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    assert_is_the_model(tmp_path / "adapter", adapted)
    assert hasattr(LanguageModel.load(opened(tmp_path / "adapter")).model.model, "visual")


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_an_adapter_with_a_scoring_head_is_a_reward_model(tiny_model, tmp_path, architecture):
    model = AutoModelForSequenceClassification.from_pretrained(tiny_model(architecture), num_labels=1)
    adapted = adapt(model, tmp_path, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
    [score] = RewardModel.load(opened(tmp_path))(pack([Comparison([], [EXAMPLE.ids])]))
    assert score.item() == pytest.approx(oracle.score(adapted, EXAMPLE.ids), abs=1e-5)


def test_a_stage_trains_on_from_an_adapter_and_exports_a_whole_model(tiny_model, tmp_path):
    adapted, rows = adapt(oracle.causal(tiny_model("llama")), tmp_path / "adapter"), tiny.conversations(2)
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    tuned = run("sft", tmp_path / "out", model=tmp_path / "adapter", data=data, heldout_fraction=0, lr=1e-9)
    examples = [opened(tiny_model("llama")).renderer.example(row["messages"]) for row in rows]
    expected = pytest.approx(oracle.mean_loss(adapted, examples).item(), abs=1e-5)
    assert tuned.rows("steps.jsonl")[0]["loss"] == expected
    assert oracle.mean_loss(oracle.causal(model_of(tuned)), examples).item() == expected
    assert not [name for name in tuned.files("model/") if "adapter" in name]


def test_an_adapters_content_covers_its_base(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("llama"), tmp_path / "base")
    adapt(oracle.causal(base), tmp_path / "adapter")
    before = ModelSource.find(str(tmp_path / "adapter")).content
    LanguageModel.load(opened(tmp_path / "adapter"))
    tiny.build(base, "llama", seed=1)
    assert ModelSource.find(str(tmp_path / "adapter")).content != before
    assert_is_the_model(tmp_path / "adapter", peft.PeftModel.from_pretrained(oracle.causal(base), tmp_path / "adapter"))


def test_an_adapter_on_the_hub_gets_its_base_at_the_revision_that_it_names(hub, tiny_model, tmp_path):  # noqa: F811
    adapted = adapt(oracle.causal(tiny_model("llama")), tmp_path)
    hub.push("org/base", tiny_model("llama"), ref="v1")
    hub.push("org/base", tiny_model("gpt2"))
    hub.push("org/local", tmp_path)
    configure(tmp_path, base_model_name_or_path="org/base", revision="v1")
    hub.push("org/adapter", tmp_path)
    assert_is_the_model("org/adapter", adapted)
    with pytest.raises(InputError, match="base_model_name_or_path"):  # It names a folder of this machine.
        ModelSource.find("org/local")


def _without_a_factor(folder):
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({name: values.clone() for name, values in weights.items() if name != min(weights)}, file)


def _in_a_circle(folder):
    other = shutil.copytree(folder, folder.with_name("other"))
    configure(folder, base_model_name_or_path=str(other))
    configure(other, base_model_name_or_path=str(folder))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: configure(folder, base_model_name_or_path=None), "names no base"),
        (lambda folder: configure(folder, base_model_name_or_path="/absent"), "base_model_name_or_path, '/absent'"),
        (lambda folder: configure(folder, peft_type="PROMPT_TUNING", num_virtual_tokens=4), "no weights can hold"),
        (lambda folder: configure(folder, target_modules=["q_proj"]), "the base has no place for .*v_proj"),
        (lambda folder: configure(folder, r=4), "PEFT cannot merge the adapter"),
        (lambda folder: (folder / "adapter_model.safetensors").unlink(), "adapter with no weights"),
        (lambda folder: (folder / "adapter_model.safetensors").write_text("cut"), "Cannot read the adapter's"),
        (_without_a_factor, "its file has no .*q_proj.lora_A"),
        (_in_a_circle, "It is its own base"),
    ],
)
def test_an_adapter_that_cannot_be_merged_whole_is_refused(tiny_model, tmp_path, spoil, message):
    adapt(oracle.causal(tiny_model("llama")), tmp_path / "adapter")
    spoil(tmp_path / "adapter")
    with pytest.raises(InputError, match=message):
        LanguageModel.load(opened(tmp_path / "adapter"))
