import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from kfp_rlhf.trainer import loop
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.location import locate
from tests import tiny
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
def train(tiny_model, reward_model, tmp_path):
    """Six steps, in two epochs."""
    data = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(10))

    def start(stage, output, **values):
        common = {"model": tiny_model("llama"), "data": data, "heldout_fraction": 0, "batch_size": 4, "epochs": 2}
        if stage == "ppo":
            common |= {"reward_model": reward_model(tiny_model("llama")).uri, "rollout_size": 4, "batch_size": 2}
            common |= {"max_new_tokens": 4, "kl_target": 0.5, "kl_horizon": 4, "ptx_coef": 0.1}
        return run(stage, output, **common | {"lr": 3e-3, "save_interval": 1} | values)

    return start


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
@pytest.mark.parametrize(("crash_at", "values"), [(4, {}), (3, {"lora_rank": 2}), (6, {"precision": "fp16"})])
@pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "moe"])
def test_a_resumed_run_equals_an_unbroken_one(train, steps_run, tmp_path, stage, crash_at, values):
    unbroken = train(stage, tmp_path / "unbroken", **values)
    steps_run.crash_at = crash_at
    with pytest.raises(Crash):
        train(stage, tmp_path / "broken", **values)
    resumed = train(stage, tmp_path / "broken", **values)

    assert steps_run == list(range(crash_at, 7))
    assert curve(resumed, "step") == [1, 2, 3, 4, 5, 6]
    assert curve(resumed) == curve(unbroken)
    assert_same_weights(resumed, unbroken, tolerance=0)


@pytest.mark.invariant(number=37)
@pytest.mark.parametrize("fault", ["unfinished", "corrupt"])
def test_a_bad_checkpoint_gives_way_to_the_one_before(train, steps_run, tmp_path, place, fault, capsys):
    steps_run.crash_at = 5
    with pytest.raises(Crash):
        train("sft", place)
    assert json.loads(locate(place).read("steps.jsonl").splitlines()[0])["step"] == 1
    newest = locate(place) / "checkpoints/step-00000004"
    newest.delete(["manifest.json"]) if fault == "unfinished" else newest.write("model/rank-0.safetensors", b"torn")

    resumed = train("sft", place)
    assert steps_run == [4, 5, 6]
    assert ("Passing over a damaged checkpoint" in capsys.readouterr().err) == (fault == "corrupt")
    assert_same_weights(resumed, train("sft", tmp_path / "unbroken"), tolerance=0)
    assert locate(place).names() == sorted(["manifest.json", *resumed.manifest.files])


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
