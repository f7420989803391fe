"""Artifacts with real manifests and a few bytes for weights, for testing what only reads manifests."""

import copy
import functools
import json

from kfp_rlhf.trainer.evaluation.checks import Check
from kfp_rlhf.trainer.evaluation.statistics import Outcomes
from kfp_rlhf.trainer.store import SAMPLES, to_json_lines
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import InputEntry, Manifest
from kfp_rlhf.trainer.store.output import Output
from kfp_rlhf.trainer.store.scratch import scratch_folder
from tests.samples import gate, samples

BASE = InputEntry(uri="org/base", content="revision:1")
_FAILED = Check.of("Its harm", 1, "at most", 0)
REFUSAL = _FAILED.reason


def entry(item):
    return (
        item if isinstance(item, InputEntry) else InputEntry(uri=item.uri, content=f"sha256:{item.content('model/')}")
    )


def output(root, stage, name, **inputs):
    inputs = {setting: [entry(item)] for setting, item in inputs.items()}
    place = locate(root) / stage / name
    manifest = Manifest(stage=stage, stage_version=1, fingerprint=name, settings={"output": place.uri}, inputs=inputs)
    return Output(place, manifest)


def folder_with(name, text):
    path = scratch_folder() / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path.parents[name.count("/")]


def model(root, name, stage="sft", config=None, **inputs):
    metrics = {"heldout_loss": None, "heldout_pairs": 0, "steps": 1, "seconds": 1}
    metrics |= {"reward_before": 0, "reward": 1, "kl": 1, "stop_rate": 1}
    files = folder_with("model/weights", name)
    if config:
        (files / "model/config.json").write_text(json.dumps(config))
    return output(root, stage, name, **{"model": BASE, **inputs}).publish(files, metrics)


def evaluation(root, candidate, baseline=BASE, judge=BASE, win_rate=0.9, refused=False, name=None, prompts=1000):
    """One that is refused has the reason `REFUSAL`."""
    outcomes = Outcomes(prompts, win_rate * prompts, (1 - win_rate) * prompts)._asdict()
    metrics = copy.deepcopy(_passing()) | {
        "win_rate": win_rate,
        "outcomes": dict.fromkeys(("raw", "length_controlled"), outcomes),
    }
    if refused:
        metrics["checks"].append(_FAILED._asdict())
        metrics |= {"passed": False, "reasons": [REFUSAL]}
    name = name or f"{candidate.manifest.fingerprint}-{entry(baseline).content[-6:].replace(':', '')}"
    return output(root, "evaluate", name, model=candidate, baseline=baseline, judge=judge).publish(
        folder_with(SAMPLES, ""), metrics
    )


def evaluation_of(root, rows, **limits):
    """The gate's own verdict on these samples."""
    metrics = gate(rows, **limits) | {"seconds": 1}
    made = output(root, "evaluate", "gated", model=model(root, "new"), baseline=BASE, judge=BASE, data=BASE)
    return made.publish(folder_with(SAMPLES, to_json_lines(rows).decode()), metrics)


@functools.cache
def _passing():
    return gate(samples(count=20))
