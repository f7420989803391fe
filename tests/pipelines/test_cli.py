import json
import os
import signal
import subprocess
import sys
import time

import pytest

from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.store.artifact import Artifact
from tests import tiny
from tests.s3_server import READER
from tests.stages import assert_same_weights, curve

RLHF = [sys.executable, "-m", "kfp_rlhf.pipelines"]


@pytest.fixture
def flags(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.conversations(24))

    def of(**values):
        given = {"model": tiny_model("llama"), "data": data, "output": tmp_path / "out", "precision": "fp32"} | values
        return [text for name, value in given.items() for text in (f"--{name.replace('_', '-')}", str(value))]

    return of


def test_results_go_to_standard_output_and_progress_to_standard_error(rlhf, flags, tmp_path):
    first = rlhf("sft", *flags(), "--json")
    assert (first.json["uri"], first.json["reused"]) == (str(tmp_path / "out"), False)
    assert first.json["metrics"] == json.loads((tmp_path / "out" / "metrics.json").read_text())
    assert "sft 2/2  loss" in first.err
    assert rlhf("sft", *flags()).out.split()[:4] == ["sft", "reused", "held-out", "loss"]
    assert rlhf("generate", "--model", tmp_path / "out", "--max-new-tokens", 3, "hello", "--json").json["tokens"] == 3


def test_flags_override_a_config_file_and_may_have_underscores(rlhf, flags, tmp_path, tiny_model):
    flags()
    (tmp_path / "sft.yaml").write_text("data: rows.jsonl\noutput: out\nlr: 0.5\nmax-steps: 9\nseed: 3")
    options = ("--config", tmp_path / "sft.yaml", "--model", tiny_model("gpt2"), "--max_steps", 1, "--lr=2e-5")
    settings = Artifact.open(rlhf("sft", *options, "--json").json["uri"]).manifest.settings
    assert [settings[name] for name in ("output", "lr", "max_steps", "seed")] == [str(tmp_path / "out"), 2e-5, 1, 3]


def test_a_source_with_a_comma_or_a_bracket_is_one_source(rlhf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a,b.jsonl", "[1].jsonl"):
        tiny.write_rows(tmp_path / name, [{"prompt": name}])
    result = rlhf("prepare", "--prompts", "a,b.jsonl", "--prompts", "[1].jsonl", "--output", "out", "--json").json
    assert result["metrics"]["prompts"]["read"] == 2


def test_score_prints_a_line_for_each_row(rlhf, tiny_model, reward_model, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(3))
    ended = rlhf("score", "--model", reward_model(tiny_model("gpt2")).uri, "--data", data)
    rows = [line.split("\t") for line in ended.out.splitlines()]
    assert [row[0] for row in rows] == [f"pairs.jsonl, line {n}" for n in (1, 2, 3)]
    assert f"accuracy {sum(float(chosen) > float(rejected) for _, chosen, rejected in rows) / 3:.4g}" in ended.err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"data": "absent.jsonl"}, "absent.jsonl"),
        ({"data": "broken.jsonl"}, "broken.jsonl, line 2"),
        ({"model": "org/absent"}, "'org/absent' as the model"),
        ({"epoch": 2}, "--epochs"),
        ({"lr": "fast"}, "fast"),
        ({"batch_size": 0}, "'batch_size' is 0"),
        ({"chat_template": "fancy"}, "chat_template is 'fancy'"),
        ({"config": "absent.yaml"}, "Cannot read absent.yaml"),
        ({"output": "rows.jsonl/out"}, "Cannot write"),
        ({"strategy": "naive", "nproc": 2}, "runs one process"),
    ],
)
def test_bad_input_exits_2_in_one_message_before_weights_load(rlhf, flags, tmp_path, monkeypatch, values, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Pretrained, "load", lambda *_, **__: pytest.fail("Weights were loaded first."))
    (tmp_path / "broken.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": \n{"prompt": "c"}\n')
    code, out, err = rlhf("sft", *flags(**values))
    assert (code, out, err.count("Error:")) == (2, "", 1)
    assert message in err.partition("Error:")[2]
    assert not (tmp_path / "out").exists()


def test_a_bucket_that_refuses_exits_2_before_weights_load(rlhf, flags, s3, s3_server, monkeypatch):
    monkeypatch.setattr(Pretrained, "load", lambda *_, **__: pytest.fail("Weights were loaded first."))
    for name, value in s3_server.environment(READER).items():
        monkeypatch.setenv(name, value)
    code, _, err = rlhf("sft", *flags(output=s3))
    assert code == 2
    assert f"Error: Cannot write {s3}/started.json: the server refused (AccessDenied)" in err


@pytest.mark.slow
def test_bad_input_in_several_processes_is_still_one_message(flags, tmp_path):
    ended = subprocess.run([*RLHF, "sft", *flags(max_length=3, nproc=2)], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("Error"), "Traceback" in ended.stderr) == (2, 1, False), ended.stderr
    assert "None of the training conversations can be used" in ended.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.invariant(number=36)
def test_a_killed_run_resumes_in_two_processes_to_the_same_model(rlhf, flags, tmp_path):
    options = {"max_steps": 150, "save_interval": 10, "batch_size": 4, "lr": 1e-4, "added_tokens": "$${x}$(HOME)= cat"}
    with subprocess.Popen([*RLHF, "sft", *flags(**options)]) as process:
        while not list(tmp_path.glob("out/checkpoints/*/manifest.json")):
            assert process.poll() is None
            time.sleep(0.01)
        os.kill(process.pid, signal.SIGKILL)
    assert not (tmp_path / "out" / "manifest.json").exists()

    ended = subprocess.run([*RLHF, "sft", *flags(**options, nproc=2)], capture_output=True, text=True, check=True)
    assert ended.stderr.count("Resuming after step") == 1
    resumed = Artifact.open(tmp_path / "out")
    unbroken = Artifact.open(rlhf("sft", *flags(**options, output=tmp_path / "unbroken"), "--json").json["uri"])
    assert curve(resumed) == pytest.approx(curve(unbroken), abs=1e-4)
    assert_same_weights(resumed, unbroken, tolerance=1e-4)


def test_check_says_what_it_found_and_leaves_nothing(rlhf, tmp_path):
    lines = rlhf("check", "smoke", "--root", tmp_path / "root").out.splitlines()
    assert "builtin://smoke/preferences.jsonl reads as preferences: prompt/chosen/rejected" in "\n".join(lines)
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=org/absent", "'org/absent' as the model"),
        ("evaluate.judge=./absent", "as the judge"),
        ("data.preferences=builtin://smoke/instructions.jsonl", "instructions.jsonl, line 1"),
        ("data.instructions=[]", "sft reads instructions, and the recipe has none"),
        ("ppo.reward_model=builtin://tiny-llama", "reward_model: builtin://tiny-llama has no trained head"),
        ("evaluate.judge=sft", "judge cannot be 'sft', which gives a language model"),
        ("ppo.model=reward", "model cannot be 'reward', which gives a reward model"),
        ("moe.data=absent.csv", "absent.csv"),
        ("ppo.lr", "expected KEY=VALUE"),
    ],
)
def test_check_finds_a_late_stages_mistake(rlhf, tmp_path, override, message):
    code, _, err = rlhf("check", "smoke", "--root", tmp_path, "--set", override)
    assert code == 2
    assert message in err


@pytest.mark.parametrize("command", ["check", "run"])
@pytest.mark.parametrize(
    ("package", "settings"),
    [
        ("ray", "{placement: ray}"),
        ("colossalai", "{strategy: colossalai_zero1}"),
        ("einops", "{placement: ray, critic_strategy: colossalai_zero2}"),
    ],
)
def test_a_package_that_a_late_stage_lacks_is_named_at_once(rlhf, tmp_path, monkeypatch, command, package, settings):
    monkeypatch.setitem(sys.modules, package, None)
    code, _, err = rlhf(command, "smoke", "--root", tmp_path / "root", "--set", f"ppo={settings}")
    assert (code, package in err.partition("pip install")[2]) == (2, True)
    assert not (tmp_path / "root").exists()


def test_a_package_that_a_recipe_for_a_cluster_lacks_here_is_only_a_warning(rlhf, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, out, _ = rlhf("check", "smoke", "--root", tmp_path, "--set=ppo.placement=ray", "--set=cluster.gpus=4")
    assert (code, "Warning: ppo can run only on the cluster." in out) == (0, True)


@pytest.mark.parametrize(("flag", "value"), [("--epochs", "2.7"), ("--max-steps", "2.000")])
def test_a_fraction_is_not_rounded_where_a_whole_number_belongs(rlhf, flag, value):
    ended = rlhf("sft", "--model", "a", "--data", "b", "--output", "c", flag, value, "--dry-run")
    assert (ended.code, flag in ended.err, "should be a whole number" in ended.err) == (2, True, True)


@pytest.mark.parametrize("target", ["kfp", "argo"])
def test_compile_overwrites_its_own_output_and_no_other_file(rlhf, tmp_path, target):
    (tmp_path / "recipe.yaml").write_text("the only copy")
    ended = rlhf("compile", "smoke", "--target", target, "--output", tmp_path / "recipe.yaml")
    assert (ended.code, (tmp_path / "recipe.yaml").read_text()) == (2, "the only copy")
    for root in ("s3://team/first", "s3://team/second"):
        assert rlhf("compile", "smoke", "--target", target, "--root", root, "--output", tmp_path / "out.yaml").code == 0
        assert root in (tmp_path / "out.yaml").read_text()
