"""A recipe's one recurring run on a Kubeflow Pipelines server. KFP cannot edit one, so a change replaces it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kfp_rlhf.components.launch.settings import KFP_ACCOUNTS
from kfp_rlhf.pipelines.backends.cron import Cron
from kfp_rlhf.pipelines.backends.kfp_api import KfpObject, KfpServer, NotFoundError
from kfp_rlhf.pipelines.backends.kubeflow import FINAL_STATES, run_link
from kfp_rlhf.trainer.errors import InputError, RlhfError, suggest
from kfp_rlhf.trainer.log import log

# Names of recurring runs are not unique. This description tells ours from those that people made in the UI.
_MARK = "Managed by `rlhf schedule`."
_DEFINING = ("experiment_id", "pipeline_version_reference", "service_account", "trigger")

Change = Literal["created", "updated", "unchanged"]


@dataclass(frozen=True)
class Schedule:
    name: str
    id: str
    enabled: bool
    created_at: str
    definition: KfpObject

    @property
    def cron(self) -> Cron:
        return Cron.from_kfp(self.definition["trigger"]["cron_schedule"]["cron"])

    def is_defined_by(self, definition: KfpObject) -> bool:
        """Compares the definitions, allowing for the account that the server fills in where none was named."""
        return self.definition in (definition, *({"service_account": own} | definition for own in KFP_ACCOUNTS))


class Schedules:
    def __init__(self, server: KfpServer) -> None:
        self.server = server

    def all(self, name: str | None = None) -> list[Schedule]:
        """The schedules that this command made, oldest first."""
        where = {"display_name": name} if name else {}
        records = self.server.find("recurringruns", "recurringRuns", where, namespace=self.server.namespace)
        ours = [_schedule(record) for record in records if record.get("description") == _MARK]
        return sorted(ours, key=lambda schedule: (schedule.created_at, schedule.id))

    def apply(self, name: str, cron: Cron, fields: KfpObject) -> tuple[Schedule, Change]:
        definition = fields | {"trigger": {"cron_schedule": {"cron": cron.for_kfp()}}}
        old = self.all(name)
        enabled = not old or any(schedule.enabled for schedule in old)
        if same := [schedule for schedule in old if schedule.is_defined_by(definition) and schedule.enabled == enabled]:
            self._remove([schedule for schedule in old if schedule is not same[-1]])  # Left by an interrupted update.
            return same[-1], "unchanged"
        return self._replace(name, old, definition, enabled), "updated" if old else "created"

    def pause(self, name: str) -> Schedule:
        for schedule in self._named(name):
            self._disable(schedule)
        return self._named(name)[-1]

    def resume(self, name: str) -> Schedule:
        old = self._named(name)
        if enabled := [schedule for schedule in old if schedule.enabled]:
            return enabled[-1]
        # Once enabled, a recurring run makes up for its last missed time, whatever no_catchup says. A copy has missed
        # nothing, but would not wait for the original's run.
        if not self._in_progress(old[-1]):
            return self._replace(name, old, old[-1].definition, enabled=True)
        log.info(
            "A run is in progress. If a scheduled time has passed since it began, another follows as soon as it ends."
        )
        self._enable(old[-1])
        return self._named(name)[-1]

    def delete(self, name: str) -> None:
        self._remove(self._named(name))

    def _named(self, name: str) -> list[Schedule]:
        if name and (found := self.all(name)):
            return found
        names = sorted({schedule.name for schedule in self.all()})
        remedy = suggest(name, names) if names else "Create one with: rlhf schedule RECIPE --cron ..."
        raise InputError(f"{self.server.host} has no schedule named '{name}'. {remedy}")

    def _replace(self, name: str, old: Sequence[Schedule], definition: KfpObject, enabled: bool) -> Schedule:
        policy = {"mode": "DISABLE", "max_concurrency": "1", "no_catchup": True, "runtime_config": {}}
        record = definition | policy | {"display_name": name, "description": _MARK}
        new = _schedule(self.server.call("POST", "recurringruns", json=record))
        if enabled:
            self._switch([schedule for schedule in old if schedule.enabled], new)
        self._remove(old, successor=new if enabled else None)
        # Of two commands at once, at least one sees the other's work here, and both would keep the same schedule.
        rivals = [schedule for schedule in self._named(name) if schedule.enabled == enabled]
        self._remove(rivals[:-1])
        return rivals[-1] if rivals else new

    def _switch(self, old: Sequence[Schedule], new: Schedule) -> None:
        """Disable the old schedules before enabling the new one. After a failure, restore the old one."""
        try:
            for schedule in old:
                with contextlib.suppress(NotFoundError):
                    self._disable(schedule)
            self._enable(new)
        except (RlhfError, KeyboardInterrupt):
            try:
                self._delete(new)
                for schedule in old[-1:]:
                    self._enable(schedule)
            except RlhfError:
                log.info(f"The schedule may be left paused. Repeat this command, then: rlhf schedule resume {new.name}")
            raise

    def _remove(self, schedules: Sequence[Schedule], successor: Schedule | None = None) -> None:
        for schedule in schedules:
            for run in self._in_progress(schedule):
                log.info(f"A run of the old schedule goes on: {run_link(self.server, run)}")
                if successor:
                    due = f"{successor.cron.next_times()[0]:%Y-%m-%d %H:%M} UTC"
                    log.info(f"The new schedule does not wait for it. If it lasts past {due}, two runs will overlap.")
            self._delete(schedule)

    def _in_progress(self, schedule: Schedule) -> list[KfpObject]:
        runs = self.server.find("runs", "runs", {"recurring_run_id": schedule.id}, namespace=self.server.namespace)
        return [run for run in runs if run.get("state") not in FINAL_STATES]

    def _enable(self, schedule: Schedule) -> None:
        self.server.call("POST", f"recurringruns/{schedule.id}:enable")

    def _disable(self, schedule: Schedule) -> None:
        self.server.call("POST", f"recurringruns/{schedule.id}:disable")

    def _delete(self, schedule: Schedule) -> None:
        # A recurring run owns its Workflows, so by default Kubernetes would delete a training in progress with it.
        with contextlib.suppress(NotFoundError):
            self.server.call("DELETE", f"recurringruns/{schedule.id}", params={"propagation_policy": "ORPHAN"})


def _schedule(record: KfpObject) -> Schedule:
    return Schedule(
        name=record["display_name"],
        id=record["recurring_run_id"],
        enabled=record.get("status") == "ENABLED",
        created_at=record["created_at"],
        definition={key: record[key] for key in _DEFINING if key in record},
    )
