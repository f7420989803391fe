"""An export takes the place of its base: it has the base's files, with only what training changed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from kfp_rlhf.trainer.models.language import LanguageModel
from tests import families, oracle, tiny
from tests.stages import loose_settings, opened

EOS, END = 2, 4  # In `tiny.piece_tokenizer`, whose template ends a turn with the second.
TURNS = tiny.turns("the cat", "sat", "on")


@pytest.fixture
def llama(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "base")


def read(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def edit(folder, name, without=(), **values):
    old = read(folder, name) if (folder / name).exists() else {}
    (folder / name).write_text(json.dumps({k: v for k, v in (old | values).items() if k not in without}))


def exported(base, export_dtype=None, **options):
    pretrained = opened(base, **options)
    model = LanguageModel.load(pretrained)
    model.make_trainable(loose_settings(export_dtype=export_dtype))
    model.export(pretrained, base.with_name("export"))
    return base.with_name("export")


def test_settings_keep_the_names_by_which_transformers_4_reads_them(llama):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    older = {"rope_theta": 5e5, "rope_scaling": scaling | {"original_max_position_embeddings": 16}}
    edit(llama, "config.json", ["rope_parameters", "dtype"], **older, torch_dtype="float32", for_a_server={"a": 1})
    changed = {"eos_token_id": END, "torch_dtype": "bfloat16", "dtype": "bfloat16"}
    assert read(exported(llama, "bf16")) == read(llama) | changed


def test_a_text_models_settings_inside_those_of_a_multimodal_one_keep_their_names_too(tmp_path):
    families.build(base := tmp_path / "base", "mistral3")
    text = {key: value for key, value in read(base)["text_config"].items() if key != "rope_parameters"}
    edit(base, "config.json", text_config=text | {"rope_theta": 1e9})
    end = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids("<|end|>")
    assert read(exported(base)) == read(base) | {"text_config": text | {"rope_theta": 1e9, "eos_token_id": end}}


def test_the_files_of_processors_and_of_other_tokenizer_formats_come_along(llama, capfd):
    kept = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json", "tekken.json"]
    for name in [*kept, "notes.txt"]:
        (llama / name).write_text(f'{{"name":   "{name}"}}')
    edit(llama, "generation_config.json", top_k=20, temperature=0.6, do_sample=False)  # Transformers saves no such.
    export = exported(llama)
    assert {file.name for file in export.iterdir()} == {file.name for file in llama.iterdir()} - {"notes.txt"}
    assert [name for name in kept if (export / name).read_bytes() != (llama / name).read_bytes()] == []
    assert read(export, "generation_config.json") == read(llama, "generation_config.json") | {
        "eos_token_id": [END, EOS]
    }
    assert "The export leaves out these files" in (said := capfd.readouterr().err)
    assert "notes.txt." in said


@pytest.mark.parametrize(("listed", "expected"), [(EOS, END), ([EOS], [END, EOS])])
def test_every_file_names_the_token_that_ends_a_reply(llama, listed, expected):
    edit(llama, "config.json", eos_token_id=listed)
    edit(llama, "special_tokens_map.json", bos_token="<s>", eos_token={"content": "</s>"})
    (llama / "chat_template.jinja").write_text(tiny.CHAT.replace("{{ bos_token }}", "{{ eos_token }}"))
    export = exported(llama)
    ours, theirs = AutoTokenizer.from_pretrained(export), AutoTokenizer.from_pretrained(llama)
    assert (theirs.eos_token_id, ours.eos_token_id, read(export)["eos_token_id"]) == (EOS, END, expected)
    assert read(export, "generation_config.json")["eos_token_id"][0] == END
    assert read(export, "special_tokens_map.json") == {"bos_token": "<s>", "eos_token": "<|end|>"}
    assert ours.apply_chat_template(TURNS) == theirs.apply_chat_template(TURNS)


def test_a_new_template_and_new_tokens_reach_every_file_that_holds_them(llama):
    (llama / "chat_template.jinja").unlink()
    for name in ("tokenizer_config.json", "chat_template.json", "processor_config.json"):
        edit(llama, name, chat_template=tiny.CHAT)
    edit(llama, "added_tokens.json")
    (template := llama.with_name("new.jinja")).write_text(tiny.CHAT.replace("<|turn|>", "<|new|>"))
    export = exported(llama, chat_template=str(template), added_tokens=["<|new|>=cat"])
    held = [read(export, f"{name}.json") for name in ("tokenizer_config", "chat_template", "processor_config")]
    assert [values["chat_template"] for values in held] == [template.read_text()] * 3
    new, tokenizer = len(AutoTokenizer.from_pretrained(llama)), AutoTokenizer.from_pretrained(export)
    assert read(export, "added_tokens.json") == {"<|new|>": new}
    assert tokenizer.apply_chat_template(TURNS)["input_ids"].count(new) == len(TURNS)
    assert len(oracle.causal(export).lm_head.weight) == new + 1


def test_a_template_that_only_the_processor_has_is_the_models(llama):
    (llama / "chat_template.jinja").unlink()
    edit(llama, "chat_template.json", chat_template=tiny.CHAT)
    assert AutoTokenizer.from_pretrained(exported(llama)).chat_template == tiny.CHAT


def test_tensors_that_transformers_skips_are_kept_for_the_servers_that_use_them(llama):
    weights = oracle.weights(llama) | {"mtp.fc.weight": torch.randn(4, 4).bfloat16()}
    weights = {name: values.clone() for name, values in weights.items()}
    save_file(weights, llama / "model.safetensors", {"format": "pt"})
    torch.testing.assert_close(oracle.weights(exported(llama)), weights, atol=0, rtol=0)
