"""Models on the hub, through the real `huggingface_hub` and transformers."""

import contextlib
import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from transformers import GenerationConfig

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.models.files import ModelFiles
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.skeleton import config_of, skeleton
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.runtime.job import Job
from tests import hub_server, oracle, tiny
from tests.meddling import meddling
from tests.stages import curve, opened, run, settings_of

hub = hub_server.hub

TEMPLATE = "{% for m in messages %}own {{ m.content }}{{ eos_token }}{% endfor %}"
STEPS = ["revision/main", "tree/", "config.json", "tokenizer_config", "tokenizer.json", "jinja", "generation_config"]
STEPS += ["index.json", "model-00002"]


@pytest.fixture(scope="module")
def sharded(tiny_model, tmp_path_factory):
    """With all that is optional, and with copies of its weights that nobody needs."""
    folder = shutil.copytree(tiny_model("llama"), tmp_path_factory.mktemp("sharded") / "model")
    model = oracle.causal(tiny_model("llama"))
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size=60_000)
    GenerationConfig(eos_token_id=[2, 7]).save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for name in ("pytorch_model.bin", "consolidated.safetensors", "tf_model.h5"):
        (folder / name).write_text("unused")
    return folder


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("kfp_rlhf.trainer.data.hub_requests.request_timeout", lambda: 1)
    monkeypatch.setattr("kfp_rlhf.trainer.store.retry._FIRST_PAUSE", 0.001)


def assert_whole(name, tiny_model):
    pretrained = opened(name)
    assert (pretrained.tokenizer.chat_template, 7 in pretrained.renderer.stop_ids) == (TEMPLATE, True)
    loaded, plain = LanguageModel.load(pretrained).model, oracle.causal(tiny_model("llama"))
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), atol=0, rtol=0)


def go_offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("step", STEPS)
def test_an_outage_at_any_step_is_a_failure_to_try_again_and_spoils_no_later_run(hub, sharded, tiny_model, step):
    hub.push("org/m", sharded)
    hub.fail(step, 503)
    with pytest.raises(RlhfError, match="the hub answered 503") as failure:
        LanguageModel.load(opened("org/m"))
    assert failure.value.exit_code == 1
    hub.faults.clear()
    assert_whole("org/m", tiny_model)


@pytest.mark.parametrize("fault", [429, 500, "reset", "hang", "cut", "stall"])
def test_a_request_is_tried_no_longer_than_the_limit_says(hub, sharded, quick, fault):
    hub.push("org/m", sharded)
    hub.fail("GET .*jinja", fault)
    with pytest.raises(RlhfError) as failure:
        opened("org/m")
    assert (failure.value.exit_code, sum(each.startswith("GET") and "jinja" in each for each in hub.requests)) == (1, 1)


@pytest.mark.parametrize("fault", [503, "reset", "cut", "page"])
def test_an_outage_that_ends_changes_nothing(hub, sharded, tiny_model, quick, monkeypatch, fault):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "60")
    hub.push("org/m", sharded)
    for step in STEPS:
        hub.fail(f"GET .*{step}", fault, times=1)
    assert_whole("org/m", tiny_model)
    assert not any(times for *_, times in hub.faults)


def test_only_the_needed_files_come_down_and_weights_only_to_be_loaded(hub, sharded):
    hub.push("org/m", sharded)
    pretrained = opened("org/m")
    assert not any("safetensors" in each for each in hub.requests)
    LanguageModel.load(pretrained)
    assert not any(each.endswith((".bin", ".h5", "consolidated.safetensors")) for each in hub.requests)


def test_a_branch_a_tag_a_pull_request_or_a_commit_can_be_named(hub, tiny_model):
    commits = {ref: hub.push("org/m", tiny_model("gpt2"), ref) for ref in ("main", "v1", "refs/pr/1")}
    named = {"org/m": commits["main"]} | {
        f"org/m@{key}": commits[ref] for ref in commits for key in (ref, commits[ref])
    }
    for address, commit in named.items():
        source = ModelSource.find(address)
        assert (source.content, source.uri) == (f"revision:{commit}", f"org/m@{commit}")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("org/absent", "gave no such model.*404"),
        ("org/m@v9", "no such revision"),
        (f"org/m@{'0' * 40}", "no such revision"),
        ("org/m@", "give a branch"),
        ("org/m@../../x", "give a branch"),
        ("org/empty", "has no config.json"),
        ("org/adapter", "PEFT adapter"),
        ("org/gated", "403.*HF_TOKEN"),
    ],
)
def test_what_the_hub_refuses_is_bad_input(hub, address, message):
    for name in ("m", "gated"):
        hub.push(f"org/{name}", {"config.json": "{}"})
    hub.push("org/empty", {"README.md": ""})
    hub.push("org/adapter", {"config.json": "{}", "adapter_config.json": "{}"})
    hub.fail("gated/resolve", 403)
    with pytest.raises(InputError, match=message):
        ModelSource.find(address)


def test_the_cache_answers_for_a_commit_but_for_a_branch_only_offline(hub, sharded, tiny_model, monkeypatch):
    commit = hub.push("org/m", sharded)
    assert_whole("org/m", tiny_model)
    hub.requests.clear()
    assert_whole(f"org/m@{commit}", tiny_model)
    assert hub.requests == []
    for fault in (503, "reset", 401):
        hub.fail("", fault, times=1)
        with pytest.raises(RlhfError):
            ModelSource.find("org/m")
    go_offline(monkeypatch)
    assert_whole("org/m", tiny_model)


def test_offline_a_file_that_never_came_down_is_not_taken_to_be_absent(hub, sharded, monkeypatch):
    hub.push("org/m", sharded)
    hub.fail("jinja", 503)
    with pytest.raises(RlhfError):
        opened("org/m")
    go_offline(monkeypatch)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        opened("org/m")


def test_a_tokenizer_that_transformers_corrects_by_its_name_is_still_corrected(hub, tiny_model, tmp_path):
    folder, name = shutil.copytree(tiny_model("llama"), tmp_path / "model"), "deepseek-ai/deepseek-coder-1b"
    values = json.loads((folder / "tokenizer_config.json").read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(values))
    hub.push(name, folder)
    assert type(opened(name).tokenizer) is type(transformers.AutoTokenizer.from_pretrained(name))
    assert type(opened(name).tokenizer) is not type(opened(folder).tokenizer)


def test_the_files_of_every_tokenizer_are_known():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    tables = [file.read_text().partition("VOCAB_FILES_NAMES = {")[2].partition("}")[0] for file in sources]
    names = sorted({word for table in tables for word in table.split('"')[1::2] if "." in word})
    assert "spiece.model" in names
    assert ModelFiles(names, lambda name: b"{}").small() == names


@pytest.mark.parametrize(("ref", "address"), [("main", "org/m"), ("dev", "org/m@dev")])
def test_a_job_keeps_its_commit_in_other_processes_and_on_resume(
    hub, six_steps, unbroken, tiny_model, tmp_path, ref, address
):
    values = six_steps("sft") | {"model": address}
    commit = hub.push("org/m", tiny_model("llama"), ref)
    launched = Job.plan(settings_of("sft", output=tmp_path / "out", **values))
    moved = hub.push("org/m", tiny.build(tmp_path / "new", "llama", seed=1), ref)
    with meddling(stop_before=4):
        run("sft", **json.loads(launched.settings.model_dump_json(exclude_unset=True)))

    hub.refs["org/m"]["other"] = moved
    with pytest.raises(InputError, match=r"unfinished .* \(model had other content"):
        run("sft", tmp_path / "out", **values | {"model": "org/m@other"})
    with meddling() as steps:
        resumed = run("sft", tmp_path / "out", **values)
    assert (steps, curve(resumed)) == ([4, 5, 6], curve(unbroken("sft")))
    assert resumed.input("model").content == f"revision:{commit}"


def test_other_work_does_not_inherit_the_commit_of_an_output_that_was_only_begun(hub, six_steps, tiny_model, tmp_path):
    values = six_steps("sft") | {"model": "org/m", "output": tmp_path / "out"}
    hub.push("org/m", tiny_model("llama"))
    with Job.plan(settings_of("sft", **values)).output.claimed():
        moved = hub.push("org/m", tiny_model("llama"))
    assert Job.plan(settings_of("sft", **values | {"lr": 1e-4})).settings.model == f"org/m@{moved}"


@pytest.mark.parametrize("kernel", ["kernels-community/flash-attn2", "flash_attention_2"])
def test_a_folder_with_the_name_of_a_hub_model_asks_the_hub_for_nothing(hub, tmp_path, monkeypatch, kernel):
    monkeypatch.chdir(tmp_path)
    config = transformers.GPTBigCodeConfig(vocab_size=len(tiny.byte_tokenizer()), n_embd=16, n_layer=1, n_head=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("org/m")
    tiny.byte_tokenizer().save_pretrained("org/m")
    Path("org/m/config.json").write_text(json.dumps(config.to_dict() | {"attn_implementation": kernel}))
    assert not LanguageModel.load(opened("org/m")).packed
    skeleton(transformers.AutoModelForCausalLM, config_of(ModelSource.find("org/m")))
    assert hub.requests == []


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="bitsandbytes is not installed")
def test_what_lora_and_colossalai_import_asks_the_hub_for_nothing(hub, tmp_path):
    """A library asks as it is imported, which happens once in a process."""
    program = "import kfp_rlhf.trainer.models.pretrained, bitsandbytes"
    environment = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.endpoint, "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert hub.requests == []


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])  # With a chat template, and without.
def test_offline_a_cache_that_another_tool_filled_is_used_only_if_it_is_whole(
    hub, tiny_model, monkeypatch, architecture
):
    folder = Path(tiny_model(architecture))
    for name in ("org/part", "org/whole"):
        hub.push(name, folder)
        for file in {"chat_template.jinja", *(path.name for path in folder.iterdir())}:
            with contextlib.suppress(huggingface_hub.errors.EntryNotFoundError):
                if name == "org/whole" or file != "chat_template.jinja":
                    huggingface_hub.hf_hub_download(name, file)
    go_offline(monkeypatch)
    assert opened("org/whole").tokenizer.chat_template == opened(folder).tokenizer.chat_template
    with pytest.raises(InputError, match=r"does not say whether .* has a chat_template\.jinja"):
        opened("org/part")
