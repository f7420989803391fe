import hashlib
import json
import shutil

import pytest
from safetensors.torch import save_file

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.source import TINY, ModelSource
from kfp_rlhf.trainer.store.location import locate
from tests import oracle
from tests.stages import opened


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "copy")


def edit_config(folder, **values):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | values))


def test_a_folder_counts_by_its_content_wherever_it_is(folder, tiny_model, place):
    for file in folder.iterdir():
        locate(place).write(file.name, file.read_bytes())
    assert ModelSource.find(place).content == ModelSource.find(tiny_model("llama")).content
    assert opened(place).config.model_type == "llama"
    locate(place).write("chat_template.jinja", b"other")
    assert ModelSource.find(place).content != ModelSource.find(tiny_model("llama")).content


def test_an_ordinary_folder_counts_by_the_same_files_in_every_release(folder):
    """If this changes, an upgrade retrains everything that began with a folder."""
    for name in ("notes.txt", "extra.py"):
        (folder / name).write_text(name)
    hashes = {f"model/{file.name}": hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    for name in ("README.md", "tokenizer.model.v3", "optimizer.pt", "original/tokenizer.model", "step-1/config.json"):
        locate(str(folder)).write(name, b"{}")
    expected = hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()
    assert ModelSource.find(str(folder)).content == f"sha256:{expected}"


@pytest.mark.parametrize(
    "name", ["additional_chat_templates/default.jinja", "source.spm", "shards/one.safetensors", "v/tokenizer.4.0.json"]
)
def test_each_file_that_transformers_reads_counts(folder, name):
    (folder / "model.safetensors").rename(folder / "two.safetensors")
    index = {"weight_map": {"a": "shards/one.safetensors", "b": "two.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "tokenizer_config.json").write_text(json.dumps({"fast_tokenizer_files": ["v/tokenizer.4.0.json"]}))
    contents = set()
    for content in (b"one", b"two"):
        locate(str(folder)).write(name, content)
        contents.add(ModelSource.find(str(folder)).content)
    assert len(contents) == 2


def test_a_hub_model_counts_by_its_revision_and_loads_at_it(folder, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--org--tiny", "ab" * 20
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    assert ModelSource.find("org/tiny").content == f"revision:{commit}"
    assert LanguageModel.load(opened("org/tiny")).packed


def test_the_built_in_model_is_always_the_same():
    one, other = (oracle.weights(ModelSource.find(TINY).fetch()) for _ in range(2))
    assert all(one[name].equal(other[name]) for name in one)


@pytest.mark.parametrize("name", ["org/absent", "not a name", "./absent", "/absent/model", "ftp://host/model"])
def test_a_model_that_is_not_there_is_named(name):
    with pytest.raises(InputError, match=f"Cannot use '{name}' as the reward model"):
        ModelSource.find(name, "reward_model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no weights"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"x" * 99), "Cannot load"),
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "Cannot load"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin").write_text("v1"),
            "pickled weights of .* are damaged",
        ),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "Cannot load"),
        (lambda folder: edit_config(folder, hidden_size="32"), "Cannot load"),
        (lambda folder: edit_config(folder, vocab_size=9), "too few for its tokenizer"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "gptq"}), "is quantized"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").write_text(json.dumps({"model_type": "novel"})), "novel"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (
            lambda folder: save_file(dict(list(oracle.weights(folder).items())[1:]), folder / "model.safetensors"),
            "has no weights of the right shape for",
        ),
    ],
)
def test_a_damaged_folder_is_refused(folder, damage, message):
    damage(folder)
    with pytest.raises(InputError, match=message):
        LanguageModel.load(opened(folder))
