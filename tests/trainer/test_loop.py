import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kfp_rlhf.trainer import loop
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.runtime.checkpoints import Checkpoints
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from tests import oracle, tiny
from tests.stages import assert_same_weights, curve, loose_settings, run


class Crash(Exception):
    pass


@pytest.fixture
def steps_run(monkeypatch):
    """The numbers of the steps that start. One fails when it is in `crash_at`."""

    class Steps(list):
        crash_at = None

    started, real = Steps(), loop.learning_rate

    def spy(settings, step, total):
        if step == started.crash_at:
            started.crash_at = None
            started.clear()
            raise Crash
        started.append(step)
        return real(settings, step, total)

    monkeypatch.setattr(loop, "learning_rate", spy)
    return started


@pytest.fixture
def train(six_steps, monkeypatch):
    monkeypatch.setattr(Checkpoints, "uploading", False)  # So that a bucket too gets every step's checkpoint.
    return lambda stage, output, **values: run(stage, output, **six_steps(stage) | values)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.8536, 0.5, 0.1464]),
    ],
)
def test_the_learning_rate_warms_up_and_decays(schedule, expected):
    settings = loose_settings(lr=1, lr_schedule=schedule, warmup_fraction=0.34)
    assert [loop.learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.invariant(number=36)
@pytest.mark.parametrize(
    ("crash_at", "values"),
    [(4, {}), (3, {"lora_rank": 2}), pytest.param(6, {"precision": "fp16"}, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "moe"])
def test_a_resumed_run_equals_an_unbroken_one(train, unbroken, steps_run, tmp_path, stage, crash_at, values):
    expected = train(stage, tmp_path / "unbroken", **values) if values else unbroken(stage)
    steps_run.crash_at = crash_at
    with pytest.raises(Crash):
        train(stage, tmp_path / "broken", **values)
    resumed = train(stage, tmp_path / "broken", **values)

    assert steps_run == list(range(crash_at, 7))
    assert curve(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert curve(resumed) == curve(expected)
    assert_same_weights(resumed, expected, tolerance=0)


@pytest.mark.invariant(number=37)
@pytest.mark.parametrize(
    ("stage", "name", "content"),
    [
        ("sft", "model/rank-0.safetensors", b"torn"),
        ("reward", "model/rank-0.safetensors", None),
        ("ppo", "critic/rank-0.safetensors", b"torn"),
        ("ppo", "state.json", b"{}"),
        ("moe", "manifest.json", b'{"format_'),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_an_older(train, unbroken, steps_run, place, capfd, stage, name, content):
    expected, steps_run.crash_at = unbroken(stage), 5
    with pytest.raises(Crash):
        train(stage, place)
    assert json.loads(locate(place).read("steps.jsonl").splitlines()[0])["step"] == 1
    newest = locate(place) / "checkpoints/step-00000004"
    newest.write(name, content) if content else newest.delete([name])

    resumed = train(stage, place)
    assert steps_run == [4, 5, 6]
    assert f"Passing over a damaged checkpoint: {newest.uri}/{name}" in capfd.readouterr().err
    assert_same_weights(resumed, expected, tolerance=0)
    assert locate(place).names() == sorted(["manifest.json", *resumed.manifest.files])


def test_damaged_checkpoints_of_later_steps_do_not_crowd_out_new_ones(train, steps_run, tmp_path):
    for steps_run.crash_at in (6, 3):
        with pytest.raises(Crash):
            train("sft", tmp_path)
        for step in (4, 5):
            (tmp_path / f"checkpoints/step-0000000{step}/state.json").write_text("torn")
    train("sft", tmp_path)
    assert steps_run == [3, 4, 5, 6]


def test_a_checkpoint_of_other_work_is_not_taken_and_one_of_a_later_release_is_refused(train, steps_run, tmp_path):
    steps_run.crash_at = 2
    with pytest.raises(Crash):
        train("sft", tmp_path)
    path = tmp_path / "checkpoints/step-00000001/manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"format_version": 2}))
    with pytest.raises(InputError, match=r"step-00000001/manifest\.json has format version 2"):
        train("sft", tmp_path)
    path.write_text(json.dumps(manifest | {"fingerprint": "other"}))
    train("sft", tmp_path)
    assert steps_run == [1, 2, 3, 4, 5, 6]


def test_a_damaged_input_is_an_error_that_names_the_file(train, place, tmp_path, monkeypatch):
    model = train("sft", f"{place}/model-in", max_steps=1)
    model.location.write("model/model.safetensors", b"torn")
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match=rf"{model.uri}/model/model\.safetensors does not match its SHA-256"):
        train("reward", f"{place}/out", model=model.uri)


@pytest.mark.invariant(number=37)
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "moe"])
def test_a_loss_that_is_not_finite_names_the_step_and_the_row_and_keeps_the_checkpoint(train, tmp_path, place, stage):
    model = tiny.build(tmp_path / "poisoned", "llama")
    weights = oracle.causal(model)
    weights.model.embed_tokens.weight.data[tiny.piece_tokenizer().convert_tokens_to_ids("%")] = float("nan")
    weights.save_pretrained(model)
    rows = tiny.pairs(10)
    rows[1]["prompt"] = "100% cat"  # With this seed, the second row is in the third step.
    values = {"model": model, "data": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    with pytest.raises(RlhfError, match=f"{stage} stopped at step 3. .*(not finite|is nan)") as raised:
        train(stage, place, **values | ({"ptx_coef": 0} if stage == "ppo" else {}))
    assert "row 2 ('100% cat')" in str(raised.value)
    assert str(raised.value).count("row ") == (2 if stage == "ppo" else 1)
    assert Artifact.find(locate(place)) is None
    assert len(Artifact.open(f"{place}/checkpoints/step-00000002").rows("steps.jsonl")) == 2


def test_other_settings_do_not_take_over_an_unfinished_run(train, steps_run, tmp_path):
    steps_run.crash_at = 3
    with pytest.raises(Crash):
        train("sft", tmp_path / "out")
    with pytest.raises(InputError, match=r"holds an unfinished sft run .*\(lr was 0.003\)"):
        train("sft", tmp_path / "out", lr=1e-4)
    train("sft", tmp_path / "out", micro_batch_tokens=64, save_interval=0)
    assert steps_run == [3, 4, 5, 6]


def test_a_finished_run_is_reused_and_never_overwritten(train, steps_run, place):
    first = train("sft", place, keep_checkpoint=True)
    assert train("sft", place).manifest == first.manifest
    assert steps_run == [1, 2, 3, 4, 5, 6]
    with pytest.raises(InputError, match=r"holds a finished sft run .*\(seed was 0\)"):
        train("sft", place, seed=1)
    assert {name.split("/")[0] for name in (locate(place) / "checkpoints").names()} == {"step-00000006"}


def test_tensorboard_gets_each_step_once_and_while_the_stage_runs(train, steps_run, place):
    steps_run.crash_at = 3
    with pytest.raises(Crash):
        train("sft", place, tensorboard=True)
    assert (locate(place) / "tensorboard").names()
    resumed = train("sft", place, tensorboard=True)
    points = EventAccumulator(str(resumed.fetch("tensorboard/"))).Reload().Scalars("loss")
    assert [point.step for point in points] == [1, 2, 3, 4, 5, 6]
    assert [point.value for point in points] == pytest.approx(curve(resumed))
