"""What the first release wrote, which every later one must open. Never write these fixtures again: add a format-2.

They are two steps of PPO on a one-layer Llama, and a registry after two promotions and a rollback.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import execute
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.output import Output
from kfp_rlhf.trainer.store.registry import Registry
from tests import tiny
from tests.stages import assert_same_weights, curve, settings_of

ROOT = Path(__file__).parents[2] / "fixtures" / "format-1"
TUNED = ROOT / "ppo" / "tuned"


def test_the_artifact_opens_and_its_model_runs(rlhf):
    artifact = Artifact.open(TUNED)
    artifact.fetch()
    assert (artifact.manifest.stage, artifact.metrics["steps"], curve(artifact, "step")) == ("ppo", 2, [1, 2])
    assert artifact.manifest.inputs["reward_model"][0].uri == "s3://tests/format-1/reward/judge"
    assert rlhf("generate", "--model", TUNED, "--max-new-tokens", 1, "--json", "hello").json["tokens"] == 1


def test_a_run_resumes_from_the_checkpoint(reward_model, tmp_path):
    """Another model resumes from the last step's checkpoint, and so must become the artifact's."""
    made, saved = Artifact.open(TUNED), tmp_path / "out" / "checkpoints" / "step-00000002"
    shutil.copytree(TUNED / "checkpoints", saved.parent)
    other = tiny.build(tmp_path / "other", "llama", seed=1, hidden_size=8, intermediate_size=8, num_hidden_layers=1)
    values = {name: made.manifest.settings[name] for name in ("data", "max_steps", "kl_target", "keep_checkpoint")}
    inputs = {"model": other, "reward_model": reward_model(other).uri, "output": tmp_path / "out"}
    job = Job.plan(settings_of("ppo", **values, **inputs))
    # Other inputs have another fingerprint.
    execute(replace(job, output=Output(job.output.location, made.manifest)))
    resumed = Artifact.open(tmp_path / "out")
    assert_same_weights(resumed, made, tolerance=0)
    assert resumed.rows("steps.jsonl") == made.rows("steps.jsonl")


def test_the_registry_opens_with_the_addresses_of_its_new_place():
    registry = Registry(locate(str(ROOT)))
    assert [(entry.version, entry.action, entry.model) for entry in registry.history()] == [
        (3, "rollback", f"{ROOT}/ppo/tuned/model"),
        (2, "promote", f"{ROOT}/sft/other/model"),
        (1, "promote", f"{ROOT}/ppo/tuned/model"),
    ]
    assert registry.production.content == f"sha256:{Artifact.open(TUNED).content('model/')}"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 2}, "has format version 2"), ({"previous": "../../secret"}, "is not valid: previous")],
)
def test_a_registry_that_cannot_be_trusted_is_refused(tmp_path, change, message):
    entry = json.loads((ROOT / "registry" / "production.json").read_text())
    locate(str(tmp_path)).write("registry/production.json", json.dumps(entry | change).encode())
    with pytest.raises(InputError, match=rf"registry/production\.json {message}"):
        Registry(locate(str(tmp_path)))
