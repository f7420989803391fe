"""Where an artifact came from, by the inputs in its manifest, and in theirs."""

from collections.abc import Iterator

from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import MANIFEST, InputEntry

_ARTIFACT_INPUTS = {name for settings in STAGES.values() for name in settings.artifact_inputs()}


def parent(setting: str, entry: InputEntry) -> Artifact | None:
    """The artifact behind an input, if it is one and is still there."""
    return Artifact.at(entry.uri) if setting in _ARTIFACT_INPUTS else None


def ancestry(artifact: Artifact, seen: set[str] | None = None) -> Iterator[Artifact]:
    """The artifact and every ancestor, each once, nearest first along each line."""
    seen = set() if seen is None else seen
    if artifact.uri not in seen:
        seen.add(artifact.uri)
        yield artifact
        for setting, entries in artifact.manifest.inputs.items():
            for found in filter(None, (parent(setting, entry) for entry in entries)):
                yield from ancestry(found, seen)


def descent(model: InputEntry) -> Iterator[InputEntry]:
    """A model, the one that it was trained from, and so on back to the base."""
    yield model
    if (artifact := Artifact.at(model.uri)) and "model" in artifact.manifest.inputs:
        yield from descent(artifact.input("model"))


def evaluations(root: Location) -> Iterator[Artifact]:
    folders = [name.partition("/")[0] for name in (root / "evaluate").names() if name.endswith(f"/{MANIFEST}")]
    return filter(None, (Artifact.find(root / "evaluate" / folder) for folder in folders))


def candidate_name(evaluation: Artifact) -> str:
    """The stage that made an evaluation's candidate, or else its address."""
    uri = evaluation.input("model").uri
    return artifact.manifest.stage if (artifact := Artifact.at(uri)) else uri


def judge_was_optimised(evaluation: Artifact) -> bool:
    """Whether PPO trained the candidate, or an ancestor of it, against the very model that judged it."""
    judge, model = evaluation.input("judge"), Artifact.at(evaluation.input("model").uri)
    optimised = (each.manifest.inputs.get("reward_model", []) for each in (ancestry(model) if model else ()))
    return any(entry.content == judge.content for entries in optimised for entry in entries)
