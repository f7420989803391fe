"""Our stages beside TRL's trainers, in turns, on a real model and real rows. `make bench` runs this.

The rows are from the `helpful-base` test split of Anthropic's HH data. Both sides start from the same weights, take the
same rows in each step, and use fused AdamW on fp32 weights. Every step but the first is timed, and the figure is the
median ratio over the rounds. It fails unless the losses and the first gradient's norm agree within `TOLERANCE`.

Our side runs the first steps of a long run. TRL runs with huge pages, without gradient checkpointing, and with its
frozen models in the compute type. In single runs it was no faster with larger micro-batches: 2 for `sft`, `reward` and
`dpo`, 4 for `ppo` and `kto`, and 4 and 8 for `grpo`. In DPO and KTO, both sides score with the reference beforehand,
and that counts in a step's time. Our speed-ups were developed on these same rows.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from contest import PEERS, TOLERANCE, Contest
from workload import GROUP, Workload

from kfp_rlhf.trainer.config.stages.grpo import GrpoSettings
from kfp_rlhf.trainer.parallel.strategy import compute_dtype

PEER_MICRO_BATCH = {"sft": 1, "reward": 1, "ppo": 2, "moe": 2, "dpo": 1, "kto": 2, "grpo": 2}  # Its best on a CPU.


def report(contest: Contest, count: int) -> bool:
    """Returns whether both sides compute the same."""
    rounds = [(contest.ours(), contest.peer()) for _ in range(count)]
    ratios, sides = [peer.seconds / ours.seconds for ours, peer in rounds], list(zip(*rounds, strict=True))
    rates = [statistics.median(contest.work.batch / run.seconds for run in side) for side in sides]
    peaks = [max(run.gigabytes for run in side) for side in sides]
    print(
        f"{contest.stage}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}). "
        f"Samples a second: {rates[0]:.3f} against {rates[1]:.3f}. Peak GB: {peaks[0]:.2f} against {peaks[1]:.2f}."
    )
    for side, run in zip(("ours", "TRL"), rounds[-1], strict=True):
        if run.profile:
            print(f"    A step of {side}: {run.profile}")
    figures = contest.compared(*rounds[-1])
    print("   ", "; ".join(f"{name} {a:.4f} against {b:.4f}" for name, (a, b) in figures.items()), flush=True)
    return contest.agree(figures)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    fastest = "fp32" if compute_dtype("auto", device) == torch.float32 else "bf16"
    assets = Path(os.environ.get("RLHF_TEST_ASSETS", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(assets / "data/hh-rlhf-helpful/helpful-base-test.jsonl.gz"))
    parser.add_argument("--precision", choices=TOLERANCE, default=fastest, help="By default bf16 where that is fast.")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="Timed steps in a run, after one that warms up.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Ours, as JSON, in the place of the defaults.")
    prompts = GrpoSettings.model_fields["rollout_size"].default
    parser.add_argument("--grpo-prompts", type=int, default=prompts, help=f"In a step, each with {GROUP} replies.")
    parser.add_argument("--peer-micro-batch", type=int, help="To look for a better one.")
    parser.add_argument("--profile", action="store_true", help="Say where the time goes. It slows both sides.")
    parser.add_argument("--peers", type=Path, default=Path(".bench"), help="The folder of TRL's releases.")
    options = parser.parse_args()
    print(f"{options.model} in {options.precision}, on {device.type} with {torch.get_num_threads()} threads.")
    with tempfile.TemporaryDirectory() as scratch:
        shared = Workload(Path(scratch), options.model, steps=1 + options.steps)
        if {"reward", "ppo", "moe"} & set(options.stages):
            shared.derive_models()
        for stage in options.stages:
            work = replace(shared, batch=GROUP * options.grpo_prompts) if stage == "grpo" else shared
            work.write_rows(stage, options.data)
            micro_batch = options.peer_micro_batch or PEER_MICRO_BATCH[stage]
            contest = Contest(
                stage, work, options.precision, options.peers, micro_batch, options.settings, options.profile
            )
            if not report(contest, options.rounds):
                sys.exit("The two sides do not compute the same.")


if __name__ == "__main__":
    main()
