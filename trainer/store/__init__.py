"""Artifacts, the registry and the records of runs, in a folder or a bucket. Nothing in this folder imports torch.

A root holds these files:

    STAGE/FINGERPRINT/          An artifact, or a stage's unfinished output. `output.py` lists its files.
    registry/production.json    A copy of the history's newest entry.
    registry/history/, cards/   An entry for each promotion and rollback, and the model cards.
    registry/*.json             The held candidate, the destinations to publish to, and the state of KServe.
    runs/ID/                    A run's recipe, plan, steps' records and logs, result and report.
    runs/latest.json            The result of the last run that did not fail.
    runs/unfinished.json        The plan of a run that has not ended, whose hub commits the next run keeps.
    runs/recipe-file.txt        In a default root, the path of the recipe's file.
    snapshots/                  A copy of each raw file that a run has prepared, named by its SHA-256.
    inputs/                     Copies of the KFP artifacts that a user's own steps gave to ours.
    served-elsewhere/           A note for each model here that was promoted in another root.
    untracked/ID                A mark of a run that MLflow does not have whole yet.
    damaged/                    The records that `rlhf repair` set aside.
"""

from kfp_rlhf.trainer.store.artifact import DROPPED, SAMPLES, STEPS, SUITES, Artifact
from kfp_rlhf.trainer.store.history import HistoryEntry
from kfp_rlhf.trainer.store.jsonfiles import from_json_lines, to_json, to_json_lines
from kfp_rlhf.trainer.store.location import Location, in_parallel, locate
from kfp_rlhf.trainer.store.manifest import MANIFEST, FileEntry, InputEntry, Manifest, digest
from kfp_rlhf.trainer.store.output import HELDOUT_SOURCES, TRAINED_PROMPTS, VERDICTS, Output
from kfp_rlhf.trainer.store.publishing import STARTED
from kfp_rlhf.trainer.store.registry import Registry
from kfp_rlhf.trainer.store.runs import HeldoutNeed, Plan, Result, Run, StepRecord
from kfp_rlhf.trainer.store.scratch import cache_folder, scratch_folder
