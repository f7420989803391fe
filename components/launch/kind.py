"""What differs between the kinds of job. A new launcher is a file with one of these."""

from collections.abc import Callable
from dataclasses import dataclass

from kfp_rlhf.components.launch.api import Resource
from kfp_rlhf.components.launch.settings import LaunchSettings
from kfp_rlhf.components.launch.shapes import Object


@dataclass(frozen=True)
class JobKind:
    name: str
    resource: Resource
    operator: str  # What to install, in words.
    container: str
    success: str  # The type of the condition that a job has once it has succeeded.
    job_label: str  # The label in which a pod holds its job's name.
    leader_label: tuple[str, str]
    # (the pods' template, the settings, the cluster's schema if the kind `varies`) -> the job's spec, and any runtime
    # that it names, which the launcher must create first
    parts: Callable[[Object, LaunchSettings, Object | None], tuple[Object, Object | None]]
    nodes: Callable[[Object], int]
    is_suspended: Callable[[Object], bool]
    varies: bool = False  # Whether the operator's releases take different fields under one API version.
