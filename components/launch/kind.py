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
    success: str  # The type of the condition that says so.
    job_label: str  # The label in which a pod holds its job's name.
    leader_label: tuple[str, str]
    spec: Callable[[Object, LaunchSettings], Object]  # From the pods' template.
    nodes: Callable[[Object], int]
    is_suspended: Callable[[Object], bool]
    needs: Callable[[LaunchSettings], list[tuple[Resource, str]]] = lambda _: []  # Objects that a job refers to.
