"""Running stages from tests."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import execute
from tests import oracle

PROMPTS = [{"prompt": f"{number} hello"} for number in range(30)]
VLLM_STAND_IN = Path(__file__).parent / "vllm_stand_in"


def settings_of(stage, **values):
    defaults = {} if stage == "prepare" else {"precision": "fp32"}
    values = {name: str(value) if hasattr(value, "__fspath__") else value for name, value in values.items()}
    return STAGES[stage].parse(defaults | values, "test")


def run(stage, output, **values):
    """In this process, with no launcher, so it also serves one of torchrun's ranks."""
    job = Job.plan(settings_of(stage, output=output, **values))
    if job.output.finished() is None:
        execute(job)
    return Artifact.open(job.output.location.uri)


def model_of(artifact):
    return str(artifact.fetch("model/"))


def curve(artifact, name="loss"):
    return [step[name] for step in artifact.rows("steps.jsonl")]


def opened(folder, max_length=128, **options):
    return Pretrained(ModelSource.find(str(folder)), max_length, **options)


def loose_settings(**values) -> PpoSettings:
    """For the parts that read no inputs."""
    return settings_of(
        "ppo", **{"model": "-", "reward_model": "-", "data": "-", "output": "-", "max_new_tokens": 64} | values
    )


def strategy(**values):
    return strategy_for(loose_settings(**values))


def assert_same_weights(one, other, tolerance):
    ours, theirs = oracle.weights(model_of(one)), oracle.weights(model_of(other))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def assert_same_result(one, other):
    assert one.manifest.fingerprint == other.manifest.fingerprint
    assert figures(one.metrics) == pytest.approx(figures(other.metrics), abs=1e-4)
    rows = "samples.jsonl" if one.manifest.stage == "evaluate" else "steps.jsonl"
    assert figures(one.rows(rows)) == pytest.approx(figures(other.rows(rows)), abs=1e-4)
    if one.files("model/"):
        assert one.rows(rows)[0]["grad_norm"] > 0.02  # So that clipping binds.
        assert_same_weights(one, other, tolerance=1e-4)
    if one.files("adapter/") or other.files("adapter/"):
        ours, theirs = (load_file(each.fetch("adapter/") / "adapter_model.safetensors") for each in (one, other))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def assert_same_within_rounding(one, other):
    """AdamW moves a weight by about lr = 1e-3 a step, even if its gradient is only rounding. So bound the mean."""
    assert curve(one) == pytest.approx(curve(other), abs=0.02)
    assert finite_norms(one) == pytest.approx(finite_norms(other), rel=0.03)
    ours, theirs = (oracle.weights(model_of(artifact)) for artifact in (one, other))
    assert ours.keys() == theirs.keys()
    assert torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).abs().mean() < 5e-5
    if one.manifest.stage == "ppo" and one.files("checkpoints/"):
        assert curve(one, "critic_grad_norm") == pytest.approx(curve(other, "critic_grad_norm"), rel=0.03)
        assert (critic_weights(one) - critic_weights(other)).abs().mean() < 5e-5


def critic_weights(artifact):
    """All in one row, from the pieces `<name>@<start>` of a kept checkpoint."""
    files = artifact.fetch("checkpoints/").glob("*/critic/*.safetensors")
    pieces = {key: values for file in files for key, values in load_file(file).items() if "/" not in key}
    return torch.cat(
        [pieces[key] for key in sorted(pieces, key=lambda key: (key.split("@")[0], int(key.split("@")[1])))]
    )


def finite_norms(artifact):
    return {step: norm for step, norm in enumerate(curve(artifact, "grad_norm"), start=1) if norm is not None}


def figures(value, path=""):
    """Every number in some metrics, by its path, but those that describe the hardware."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        items = [(key, item) for key, item in items if key not in ("seconds", "rank_imbalance")]
        return {k: v for key, item in items for k, v in figures(item, f"{path}/{key}").items()}
    return {path: value}
