"""Our commands beside TRL's trainers, in turns, on one machine. `make bench` installs the peers and runs this."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import profiled
import torch
import workload

from kfp_rlhf.trainer.parallel.strategy import compute_dtype

# For each stage: the ratio that it must reach in bf16, the peer's environment, and the peer's best micro-batch.
STAGES = {
    "sft": (2.5, "trl-1.20.0", 1),
    "reward": (1.7, "trl-1.20.0", 1),
    "ppo": (3.0, "trl-1.12.0", 2),
    "moe": (2.0, "trl-1.20.0", 2),
}
MICRO_BATCH_TOKENS = {"fp32": 512, "bf16": 1024}
TOLERANCE = {"fp32": 1e-3, "bf16": 0.03}


class Run(NamedTuple):
    rate: float  # Samples a second, after the first step.
    gigabytes: float
    steps: list[dict[str, Any]]
    profile: str


def timed(command: list[Any], folder: Path, steps: Callable[[], list[Any]], profile: bool) -> Run:
    log, operations = folder / "log", folder / "operations.json"
    if profile:
        command = [command[0], profiled.__file__, operations, *command[1:]]
    # `rlhf` asks for huge pages by itself. The peer gains from them too.
    environment = os.environ | {"THP_MEM_ALLOC_ENABLE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read_text()[-3000:]}")
    found = steps()
    seconds = [step["seconds"] for step in found[1:]]
    summary = profiled.summary(operations, sum(seconds), len(seconds)) if profile else ""
    return Run(workload.BATCH / statistics.fmean(seconds), usage.ru_maxrss * 1024 / 1e9, found, summary)


def ours(stage: str, model: Any, folder: Path, options: argparse.Namespace) -> Run:
    output = Path(tempfile.mkdtemp(dir=folder))
    flags: dict[str, Any] = {"model": model, "data": folder / f"{stage}.jsonl", "output": output, "heldout-fraction": 0}
    flags |= {"lr": 1e-5, "lr-schedule": "constant", "warmup-fraction": 0, "save-interval": 0}
    flags |= {
        "precision": options.precision,
        "micro-batch-tokens": options.micro_batch_tokens or MICRO_BATCH_TOKENS[options.precision],
    }
    own: dict[str, dict[str, Any]] = {
        "sft": {"train-on": "last"},
        "moe": {"train-on": "last"},
        "ppo": {"reward-model": folder / "scorer", "rollout-size": workload.BATCH, "ppo-epochs": 1},
    }
    flags |= own.get(stage, {})
    command = [
        sys.executable,
        "-m",
        "kfp_rlhf.pipelines",
        stage,
        *(f"--{name}={value}" for name, value in flags.items()),
    ]
    command += ["--use-kernels"] * options.use_kernels
    return timed(command, folder, lambda: [*map(json.loads, (output / "steps.jsonl").open())], options.profile)


def peer(stage: str, model: Any, folder: Path, options: argparse.Namespace) -> Run:
    _, environment, micro_batch = STAGES[stage]
    command = [
        options.peers / environment / "bin/python",
        Path(__file__).with_name("trl_peer.py"),
        stage,
        folder,
        model,
    ]
    command += ["--precision", options.precision, "--micro-batch", options.peer_micro_batch or micro_batch]
    profile = options.profile and stage != "ppo"  # Under the profiler, the peer's PPO needs over 24 GB.
    return timed(command, folder, lambda: json.loads((folder / "peer.json").read_text())["steps"], profile)


def compared(stage: str, one: Run, other: Run, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """Our figure and the peer's, for what must be equal."""
    if stage == "ppo":
        return workload.rescore(options.model, folder, json.loads((folder / "peer.json").read_text())["rollout"])
    if stage == "moe":  # The peer has no z-losses, which then change the later steps a little.
        return {"loss 1": (one.steps[0]["lm_loss"] + 0.01 * one.steps[0]["aux_loss"], other.steps[0]["loss"])}
    return {
        f"loss {own['step']}": (own["loss"], theirs["loss"]) for own, theirs in zip(one.steps, other.steps, strict=True)
    }


def contest(stage: str, folder: Path, options: argparse.Namespace) -> bool:
    workload.write_rows(options.model, options.data, stage, 1 + options.steps, folder)
    model = {"reward": folder / "scorer", "moe": folder / "mixture"}.get(stage, options.model)
    rounds = [(ours(stage, model, folder, options), peer(stage, model, folder, options)) for _ in range(options.rounds)]
    ratios = [one.rate / other.rate for one, other in rounds]
    ratio, target = statistics.median(ratios), STAGES[stage][0]
    rates = [statistics.median(run.rate for run in side) for side in zip(*rounds, strict=True)]
    peaks = [max(run.gigabytes for run in side) for side in zip(*rounds, strict=True)]
    print(
        f"{stage}: {ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), target {target}x. "
        f"Samples a second: {rates[0]:.3f} against {rates[1]:.3f}. "
        f"Peak GB on the host: {peaks[0]:.2f} against {peaks[1]:.2f}."
    )
    for side, run in zip(("ours", "TRL"), rounds[-1], strict=True):
        if run.profile:
            print(f"    A step of {side}: {run.profile}")
    figures, tolerance = compared(stage, *rounds[-1], folder, options), TOLERANCE[options.precision]
    print(
        "   ", "; ".join(f"{name} {one:.4f} against {other:.4f}" for name, (one, other) in figures.items()), flush=True
    )
    if not all(math.isclose(*pair, rel_tol=tolerance, abs_tol=tolerance) for pair in figures.values()):
        sys.exit("The two sides do not compute the same loss.")
    return ratio >= target and peaks[0] <= peaks[1]


def main() -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    fastest = "fp32" if compute_dtype("auto", device) == torch.float32 else "bf16"
    assets = Path(os.environ.get("RLHF_TEST_ASSETS", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(assets / "data/hh-rlhf-helpful/helpful-base-test.jsonl.gz"))
    parser.add_argument("--precision", choices=TOLERANCE, default=fastest, help="By default bf16 where that is fast.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="Timed steps in a run, after one that warms up.")
    parser.add_argument("--micro-batch-tokens", type=int, help=f"By default {MICRO_BATCH_TOKENS}.")
    parser.add_argument("--use-kernels", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--peer-micro-batch", type=int, help="To look for a better one.")
    parser.add_argument("--profile", action="store_true", help="Say where the time goes. It slows both sides.")
    parser.add_argument("--peers", type=Path, default=Path(".bench"), help="The folder of the peers' environments.")
    options = parser.parse_args()
    print(
        f"{options.model} in {options.precision}, on {device.type} with {torch.get_num_threads()} threads.", flush=True
    )
    with tempfile.TemporaryDirectory() as scratch:
        workload.write_models(options.model, Path(scratch))
        missed = [stage for stage in options.stages if not contest(stage, Path(scratch), options)]
    print(f"Missed the target of speed or memory: {', '.join(missed)}." if missed else "Every target holds.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
