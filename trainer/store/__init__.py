"""Artifacts, the registry and the records of runs, in a folder or a bucket. Nothing in this folder imports torch."""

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
