"""A job that is handed to another process can still read every kind of input."""

from pathlib import Path

import pytest

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.data import freeze, open_sources
from kfp_rlhf.trainer.runtime.handoff import hand_over, take_over
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import work_for_ranks
from kfp_rlhf.trainer.store import locate
from tests import hub_server
from tests.stages import run, settings_of

hub = hub_server.hub

ROWS = "prompt,completion\nhello,good\ncat,bad\n"


def handed_over(stage, output, **values):
    job = Job.plan(settings_of(stage, output=output, heldout_fraction=0, **values))
    take_over(hand_over(work_for_ranks(job, gpus=0)))()
    return Artifact.open(output).metrics


def test_sources_in_a_store_in_a_snapshot_and_on_the_hub(place, hub, tmp_path):
    locate(place).write("in/a.csv", ROWS.encode())
    snapshot = freeze(open_sources([f"{place}/in"]), locate(place) / "copies", locate(place), "a")
    hub.push("team/data", {"train.csv": ROWS})
    for number, source in enumerate([f"{place}/in", snapshot, "hf://team/data"]):
        assert handed_over("prepare", tmp_path / str(number), instructions=source)["instructions"]["train"] == 2


@pytest.mark.parametrize("kind", ["folder", "artifact", "hub"])
def test_models_and_data_in_a_store_and_on_the_hub(place, hub, tiny_model, tmp_path, kind):
    for file in Path(tiny_model("gpt2")).iterdir():
        locate(place).write(f"folder/{file.name}", file.read_bytes())
    hub.push("org/model", tiny_model("gpt2"))
    hub.push("team/data", {"train.csv": ROWS})
    locate(place).write("a.csv", ROWS.encode())
    inputs = {"model": f"{place}/folder", "data": f"{place}/a.csv"}
    if kind == "artifact":
        data = run("prepare", f"{place}/data", instructions=inputs["data"], heldout_fraction=0).uri
        inputs = {"model": run("sft", f"{place}/model", model=inputs["model"], data=data).uri, "data": data}
    elif kind == "hub":
        inputs = {"model": "org/model", "data": "hf://team/data"}
    assert handed_over("sft", tmp_path / "out", **inputs)["steps"] == 1
