"""What a pipeline run leaves under `<root>/runs/<id>/`. Its steps share nothing else, and its last reads it all."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.store.location import Location, locate
from kfp_rlhf.trainer.store.manifest import Versioned

Outcome = Literal["promoted", "rejected", "unchanged", "finished", "failed"]

PLAN = "plan.json"
RESULT = "result.json"
REPORT = "report.html"
SNAPSHOTS = "snapshots"
SNAPSHOT_SUFFIX = ".snapshot"
_LATEST = "latest.json"
_UNFINISHED = "unfinished.json"


class HeldoutNeed(BaseModel):
    """The fewest held-out rows that a gate takes from a step's data."""

    step: str
    kind: str
    least: int
    setting: str  # The gate's, which says so.


class Plan(Versioned):
    recipe: str | None = None  # Its name.
    steps: list[str]
    reads: list[str] = []  # The models and data from outside the run. The last is production, if there is one.
    from_production: list[str] | None = None  # The inputs that are `production`, as STEP.SETTING.
    pins: dict[str, str] = {}  # For each input on the hub, the address of the commit that the run reads.
    heldout_needs: list[HeldoutNeed] = []
    repeats: "Result | None" = None  # An earlier run, if every step would give what it gave then.


class StepRecord(Versioned):
    """A step writes one when it knows its output's address, and again when it ends."""

    done: bool = False
    uri: str | None = None
    reused: bool = False
    reasons: list[str] = []  # A gate's, for refusing.
    version: int | None = None  # In the registry, after a promotion.
    settled: bool = True  # False when the same run could end otherwise next time.
    error: str | None = None
    exit_code: int = 0


class StageResult(BaseModel):
    uri: str
    reused: bool


class Result(Versioned):
    name: str
    run: str
    outcome: Outcome
    reasons: list[str] = []
    model: str | None = None  # The Hugging Face folder of the run's model, promoted or not.
    version: int | None = None
    stages: dict[str, StageResult] = {}
    report: str | None = None
    failed_step: str | None = None
    exit_code: int = 0
    # False if it failed or production changed under it, so the next run must work. Release 0.1.0 stored a `key`.
    settled: Annotated[bool, BeforeValidator(bool)] = Field(False, validation_alias=AliasChoices("settled", "key"))
    at: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))

    def summary(self) -> dict[str, Any]:
        """What `rlhf run --json` prints, and a webhook gets."""
        return self.model_dump(mode="json", exclude={"format_version", "exit_code", "settled"})


class Run:
    def __init__(self, location: Location) -> None:
        self.location = location

    @classmethod
    def of(cls, root: str, run_id: str) -> Self:
        if not re.fullmatch(r"\w[\w.-]*", run_id):
            raise InputError(f"'{run_id}' cannot name a run's folder.")
        return cls(locate(root) / "runs" / run_id)

    def begin(self, plan: Plan) -> None:
        self.location.write(PLAN, plan.encode())

    def recipe(self) -> str | None:
        """The name of the recipe that it ran."""
        plan, result = self.plan(), self.result()
        return result.name if result else plan.recipe if plan else None

    def plan(self) -> Plan | None:
        return Plan.read(self.location, PLAN)

    def record(self, step: str, record: StepRecord) -> None:
        self.location.delete([RESULT])  # KFP and Argo can retry a run that has ended, from the step that failed.
        self.location.write(f"steps/{step}.json", record.encode())

    def records(self) -> dict[str, StepRecord]:
        found = {name: StepRecord.read(self.location / "steps", name) for name in (self.location / "steps").names()}
        return {name.removesuffix(".json"): record for name, record in found.items() if record}

    def result(self) -> Result | None:
        return Result.read(self.location, RESULT)

    def end(self, root: Location, result: Result) -> None:
        self.location.write(RESULT, result.encode())
        if result.outcome != "failed":
            (root / "runs").write(_LATEST, result.encode())
        if result.exit_code in (0, InputError.exit_code) and kept_pins(root):  # A newer commit may mend bad input.
            (root / "runs").delete([_UNFINISHED])


def keep_pins(root: Location, plan: Plan) -> None:
    """Until a run ends, those after it resume with its commits, though the hub has newer ones."""
    if plan.pins:
        (root / "runs").write(_UNFINISHED, plan.encode())


def kept_pins(root: Location) -> dict[str, str]:
    plan = Plan.read(root / "runs", _UNFINISHED)
    return plan.pins if plan else {}


def last_finished(root: Location) -> Result | None:
    return Result.read(root / "runs", _LATEST)


def all_runs(root: Location) -> list[Run]:
    ids = {name.partition("/")[0] for name in (root / "runs").names() if "/" in name}
    return [Run(root / "runs" / run_id) for run_id in sorted(ids)]
