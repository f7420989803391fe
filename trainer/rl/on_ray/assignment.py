"""All that a worker needs to load a role, on a machine that may have none of the driver's files."""

import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from kfp_rlhf.trainer.config.on_policy import OnPolicySettings
from kfp_rlhf.trainer.config.templates import read_template
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.rl.roles import RoleSpec
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.manifest import MANIFEST
from kfp_rlhf.trainer.store.publishing import STARTED
from kfp_rlhf.trainer.store.scratch import scratch_folder


@dataclass(frozen=True)
class Assignment:
    role: str
    build: Callable[..., Any]
    settings: OnPolicySettings  # With the group's own strategy.
    model: str
    content: str  # Of the model that the driver fingerprinted.
    template: str | None  # The text of a chat template that replaces the model's own.
    output: Location

    @classmethod
    def of(cls, role: str, spec: RoleSpec, job: Job[OnPolicySettings], is_policy: bool) -> Self:
        content = next(source.content for source in job.models.values() if source.uri == spec.pretrained.uri)
        template = read_template(job.settings.chat_template) if is_policy else None
        settings = job.settings.model_copy(update={"strategy": job.settings.ray_groups()[role].strategy})
        return cls(role, spec.build, settings, spec.pretrained.uri, content, template, job.output.location)

    def open(self) -> Pretrained:
        """The role's model, as this machine finds it."""
        try:
            source = self._source()
        except InputError as error:
            raise InputError(
                f"A Ray worker of the {self.role} group, on {socket.gethostname()}: {error} "
                "Every node needs its own credentials for s3:// and the hub, and a path must be on a volume they share."
            ) from None
        template = scratch_folder() / "template.jinja"
        template.write_text(self.template or "", encoding="utf-8", newline="")
        return Pretrained(source, self.settings.max_length, "auto" if self.template is None else str(template))

    def _source(self) -> ModelSource:
        # A folder that is not shared would take this worker's checkpoints without complaint.
        if self.settings.roles()[self.role].trained and not (self.output.read(STARTED) or self.output.read(MANIFEST)):
            raise InputError(f"It cannot see the output {self.output.uri}, where its checkpoints go.")
        source = ModelSource.find(self.model).trusting(self.settings.trust_remote_code)
        if source.content != self.content:
            raise InputError(f"It finds another model at {self.model} than the driver does.")
        return source
