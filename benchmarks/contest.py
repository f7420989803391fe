"""One stage of ours and TRL's trainer for it, on the same work, each in a process of its own."""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import profiled
from workload import GROUP, KL_COEF, LR, TEMPERATURE, Workload

HERE = Path(__file__).parent
PEERS = dict.fromkeys(("sft", "reward", "ppo", "moe", "dpo", "kto", "grpo"), "trl-1.20.0") | {"ppo": "trl-1.12.0"}
TOLERANCE = {"fp32": 1e-3, "bf16": 0.03}
_LONG_RUN = 100_000  # Steps. Our side plans for these, and is stopped after those that are timed.


class RunFailed(Exception):
    pass


class Run(NamedTuple):
    steps: list[dict[str, Any]]
    seconds: float  # Of a step, after those that warm up.
    gigabytes: float  # The peak: allocated on a GPU, or else resident.
    profile: str
    rollout: dict[str, Any] | None  # The peer's first, in PPO and GRPO.


@dataclass(frozen=True)
class Contest:
    stage: str
    work: Workload
    precision: str
    peers: Path  # Holds a folder for each release of TRL.
    peer_micro_batch: int
    settings: dict[str, Any] = field(default_factory=dict)  # Ours, in the place of the defaults.
    profile: bool = False

    def ours(self) -> Run:
        work, folder = self.work, self.work.folder
        settings: dict[str, Any] = {"model": work.start(self.stage), "data": folder / f"{self.stage}.jsonl"}
        settings |= {"output": tempfile.mkdtemp(dir=folder), "precision": self.precision, "max_steps": _LONG_RUN}
        settings |= {"batch_size": work.batch, "max_length": work.max_length, "heldout_fraction": 0}
        settings |= {"lr": LR, "lr_schedule": "constant", "warmup_fraction": 0}
        if self.stage == "ppo":
            settings |= {"reward_model": work.start("reward"), "rollout_size": work.batch, "ppo_epochs": 1}
            settings |= {"max_new_tokens": work.new_tokens, "temperature": TEMPERATURE}
        elif self.stage == "grpo":
            settings |= {"reward": f"{HERE / 'length_reward.py'}:characters", "rollout_size": work.batch // GROUP}
            settings |= {"group_size": GROUP, "kl_coef": KL_COEF}
            settings |= {"max_new_tokens": work.new_tokens, "temperature": TEMPERATURE}
        elif self.stage in ("dpo", "kto"):  # They score every planned step's rows first. A long run would be fused.
            settings |= {"max_steps": work.steps, "use_kernels": True}
            settings |= {"desirable_weight": 1} if self.stage == "kto" else {}
        elif self.stage != "reward":
            settings |= {"train_on": "last"}
        if self.stage == "moe":  # The peer has no z-losses, and defines the balance loss in another way.
            settings |= {"router_aux_loss_factor": 0, "router_z_loss_factor": 0, "z_loss_factor": 0}
        command = [HERE / "our_run.py", self.stage, json.dumps(settings | self.settings, default=str), work.steps]
        return self._timed(command, {}, self.profile)

    def peer(self) -> Run:
        work, environment = self.work, self.peers.absolute() / PEERS[self.stage]
        if not (environment / "trl").is_dir():
            raise RunFailed(f"{environment} does not hold TRL. `make peers` installs it.")
        task = {"stage": self.stage, "model": work.start(self.stage), "scorer": work.start("reward")}
        task |= {"rows": work.folder / f"{self.stage}.json", "output": work.folder / "peer"}
        numbers = {"batch": work.batch, "micro_batch": self.peer_micro_batch, "new_tokens": work.new_tokens}
        options = task | numbers | {"lr": LR, "temperature": TEMPERATURE, "bf16": self.precision == "bf16"}
        options |= {"group": GROUP, "kl_coef": KL_COEF}
        path = os.pathsep.join(filter(None, [str(environment), os.environ.get("PYTHONPATH")]))
        profile = self.profile and self.stage != "ppo"  # Under the profiler, the peer's PPO needs over 24 GB.
        return self._timed([HERE / "trl_peer.py", json.dumps(options, default=str)], {"PYTHONPATH": path}, profile)

    def compared(self, ours: Run, peer: Run) -> dict[str, tuple[float, float]]:
        """Our figure and the peer's, for what must be equal."""
        if peer.rollout and self.stage == "grpo":
            own = self.work.relearn(peer.rollout, self.precision)
            return {
                "loss 1": (own["loss"], peer.steps[0]["loss"]),
                "gradient norm 1": (own["grad_norm"], peer.steps[0]["grad_norm"]),
            }
        if peer.rollout:
            return self.work.rescore(peer.rollout)
        # After KTO's first step, the peer has a reference point for each micro-batch, where we have one for the step.
        pairs = list(zip(ours.steps, peer.steps, strict=True))[: 1 if self.stage == "kto" else None]
        losses = {f"loss {own['step']}": (own["loss"], theirs["loss"]) for own, theirs in pairs}
        return losses | {"gradient norm 1": (ours.steps[0]["grad_norm"], peer.steps[0]["grad_norm"])}

    def agree(self, figures: dict[str, tuple[float, float]]) -> bool:
        tolerance = TOLERANCE[self.precision]
        return all(math.isclose(*pair, rel_tol=tolerance, abs_tol=tolerance) for pair in figures.values())

    def _timed(self, command: list[Any], variables: dict[str, str], profile: bool) -> Run:
        folder = Path(tempfile.mkdtemp(dir=self.work.folder))
        log, operations, result = folder / "log", folder / "operations.json", folder / "result.json"
        command = [sys.executable, *[profiled.__file__, operations] * profile, *command, result]
        # `rlhf` asks for huge pages by itself. The peer gains from them too.
        environment = os.environ | {"THP_MEM_ALLOC_ENABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"} | variables
        with log.open("w") as output:
            process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RunFailed(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-5000:]}")
        found = json.loads(result.read_text())
        if any(step.get("skipped") for step in found["steps"]):
            raise RunFailed(f"A step of {self.stage} had nothing to learn, so its time is not that of a whole step.")
        seconds = [step["seconds"] for step in found["steps"][self.work.warm_up :]]
        summary = profiled.summary(operations, sum(seconds), len(seconds)) if profile else ""
        peak = found["gpu_bytes"] or usage.ru_maxrss * 1024
        return Run(found["steps"], statistics.fmean(seconds), peak / 1e9, summary, found.get("rollout"))
