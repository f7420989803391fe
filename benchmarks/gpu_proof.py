"""The GPU tests, each stage at about 1B parameters beside TRL, and the sampler beside transformers'.

It needs no network and no downloaded weights. Each part adds its figures to one JSON file.
`make gpu-proof` runs this.

Both sides take the same steps of random rows on a random model, and the first two steps warm up. TRL runs padded, on
torch's own attention. MFU is the arithmetic that the rows need, as `rlhf bench` counts it, over the data sheet's rate.
It fails if a test fails, or if a stage and TRL's trainer disagree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any
from xml.etree import ElementTree

import numpy as np
import sampling
import synthetic
import torch
from contest import Contest, Run, RunFailed
from transformers import AutoModel, AutoModelForCausalLM
from workload import GROUP, Workload

from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.skeleton import skeleton
from kfp_rlhf.trainer.parallel.strategy import compute_dtype
from kfp_rlhf.trainer.tools.bench.flops import Cost, peak_flops

ROOT = Path(__file__).parents[1]

# Each is halved until it fits in memory.
PEER_MICRO_BATCH = {"sft": 16, "reward": 16, "ppo": 16, "moe": 32, "dpo": 8, "kto": 16, "grpo": 16}
PARTS = ["tests", *PEER_MICRO_BATCH, "sampler"]
# Dense bf16 TFLOPS, from NVIDIA's data sheets. MFU is a share of this.
DATA_SHEET = {"NVIDIA H100 80GB HBM3": 989.4, "NVIDIA H200": 989.4, "NVIDIA A100-SXM4-80GB": 312.0}
Figures = dict[str, Any]


class Proof:
    """A part yields its figures as it gets them, so that a failure keeps those before it."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.small = options, options.rehearse
        self.device = torch.device("cpu" if self.small else "cuda")
        self.dtype = compute_dtype("auto", self.device)
        self.name = "the CPU" if self.small else torch.cuda.get_device_name()
        self.peak = options.peak_tflops or DATA_SHEET.get(self.name)
        sizes = {"batch": 4, "max_length": 64, "max_prompt": 16, "new_tokens": 8}
        if not self.small:
            sizes = {"batch": 64, "max_length": 1024, "max_prompt": 192, "new_tokens": 256}
        self.work = Workload(folder, str(folder / "policy"), steps=2 + options.steps, warm_up=2, **sizes)

    def machine(self) -> Figures:
        return {
            "device": self.name,
            "devices": torch.cuda.device_count(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "data_sheet_tflops": self.peak,
            "measured_tflops": peak_flops(self.device, self.dtype) / 1e12,
            "versions": {name: metadata.version(name) for name in ("torch", "transformers")},
        }

    def tests(self) -> Iterator[Figures]:
        """In a rehearsal they are collected, and skip."""
        report = self.work.folder / "tests.xml"
        files = ["tests/trainer", *([] if find_spec("ray") else ["--ignore=tests/trainer/rl/on_ray"])]
        flags = [
            "-m",
            "gpu",
            "-q",
            "--tb=short",
            "-rfE",
            f"--junitxml={report}",
            "--numprocesses=auto",
            "--maxprocesses=12",
            "--dist=loadgroup",
        ]
        code = subprocess.run([sys.executable, "-m", "pytest", *flags, *files], cwd=ROOT).returncode
        suite = ElementTree.parse(report).getroot()[0]
        counts = {name: int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")}
        yield counts | {"holds": code == 0 and (self.small or counts["tests"] > counts["skipped"])}

    def stage(self, stage: str) -> Iterator[Figures]:
        config = self._models(
            *{"moe": ["moe"], "reward": ["sft", "reward"], "ppo": ["sft", "reward"]}.get(stage, ["sft"])
        )
        work = replace(self.work, batch=max(self.work.batch, GROUP)) if stage == "grpo" else self.work
        lengths = work.max_length // 7, work.max_length // 4
        pairs = synthetic.write_pairs(
            work.folder / "pairs.jsonl", 4 * work.steps * work.batch, *lengths, config.vocab_size
        )
        rows = work.write_rows(stage, pairs)
        timed = rows[work.warm_up * len(rows) // work.steps :]
        tokens, flops = (total / (work.steps - work.warm_up) for total in _needed(stage, config, timed, work))

        micro_batch = 2 if self.small else self.options.peer_micro_batch or PEER_MICRO_BATCH[stage]
        precision = "fp32" if self.dtype == torch.float32 else "bf16"
        contest = Contest(stage, work, precision, self.options.peers, micro_batch, self.options.settings)

        def figures(run: Run) -> Figures:
            return {
                "tokens_per_second": tokens / run.seconds,
                "tflops": flops / run.seconds / 1e12,
                "mfu": self.peak and flops / run.seconds / 1e12 / self.peak,
                "peak_gb": run.gigabytes,
                "step_seconds": [step["seconds"] for step in run.steps],
                "losses": [step["value_loss" if stage == "ppo" else "loss"] for step in run.steps],
            }

        ours = contest.ours()
        yield {"ours": figures(ours)}
        peer, micro_batch = _peer_that_fits(contest)
        yield {"trl": figures(peer) | {"micro_batch": micro_batch}, "times_trl": peer.seconds / ours.seconds}
        compared = contest.compared(ours, peer)
        yield {"compared": compared, "holds": contest.agree(compared)}

    def sampler(self) -> Iterator[Figures]:
        """Enough of the vocabulary ends a reply for the lengths to be geometric, about a sixth of the most allowed."""
        vocabulary, random = self._models("sft").vocab_size, np.random.default_rng(0)
        at_once, most = self.work.batch, 2 * self.work.new_tokens
        prompts = [synthetic.random_ids(random, self.work.max_prompt // 2, vocabulary) for _ in range(4 * at_once)]
        stop_ids = range(vocabulary - 6 * vocabulary // most, vocabulary)
        task, means = sampling.Task(self.work.model, prompts, stop_ids, at_once, most), []
        for side in sampling.SIDES:
            figures = sampling.measure(task, [side])
            means.append(figures[side]["mean_length"])
            yield figures
        yield {"holds": all(abs(mean / fmean(means) - 1) < 0.3 for mean in means)}

    def _models(self, *stages: str) -> Any:
        """Write the models that these stages start from. Returns the first one's configuration."""
        for stage in stages:
            if not (folder := Path(self.work.start(stage))).exists():
                synthetic.write_model(folder, stage, self.small)
        torch.cuda.empty_cache()
        return self.work.opened(stages[0]).config


def _peer_that_fits(contest: Contest) -> tuple[Run, int]:
    try:
        return contest.peer(), contest.peer_micro_batch
    except RunFailed as error:
        if "out of memory" not in str(error) or contest.peer_micro_batch == 1:
            raise
    return _peer_that_fits(replace(contest, peer_micro_batch=contest.peer_micro_batch // 2))


def _needed(stage: str, config: Any, rows: list[dict[str, list[int]]], work: Workload) -> tuple[int, float]:
    """The tokens and the arithmetic that these rows need. Both sides are credited with the same."""
    policy, body = Cost.of(LanguageModel(skeleton(AutoModelForCausalLM, config))), skeleton(AutoModel, config)
    scorer = Cost.of(Network(body))
    if stage == "reward":  # A pair's prompt counts once.
        both = [Example.of(ids, []) for row in rows for ids in row.values()]
        alike = (takewhile(lambda ids: ids[0] == ids[1], zip(*row.values(), strict=False)) for row in rows)
        prompts = [Example.of([id_ for id_, _ in columns], []) for columns in alike]
        tokens = sum(map(len, both)) - sum(map(len, prompts))
        return tokens, scorer.learning(both, lora=False) - scorer.learning(prompts, lora=False)
    if stage == "ppo":  # Random weights all but never stop. Each model makes a pass, and two of them then learn.
        examples = [Example.of(row["input_ids"], [0] * work.new_tokens) for row in rows]
        flops = sum(2 * cost.forward(examples) + cost.learning(examples, lora=False) for cost in (policy, scorer))
        return sum(map(len, examples)), flops
    if stage in ("dpo", "kto", "grpo"):
        return _needed_by_groups(stage, policy, rows, work)
    examples = [Example(row["input_ids"], list(map(bool, row["completion_mask"]))) for row in rows]
    return sum(map(len, examples)), policy.learning(examples, lora=False)


def _needed_by_groups(stage: str, policy: Cost, rows: list[dict[str, list[int]]], work: Workload) -> tuple[int, float]:
    """A prompt counts once, however many replies it has."""
    if stage == "grpo":
        groups = [(row["input_ids"], [[0] * work.new_tokens] * GROUP) for row in rows]
    else:
        sides = ("chosen_ids", "rejected_ids") if stage == "dpo" else ("completion_ids",)
        groups = [(row["prompt_ids"], [row[side] for side in sides]) for row in rows]
    whole = [Example.of(prompt, reply) for prompt, replies in groups for reply in replies]
    repeated = [Example.of(prompt, []) for prompt, replies in groups for _ in replies[1:]]
    # The reference makes a pass. GRPO also writes the replies, and in KTO both models score the mismatched ones.
    passes = {"dpo": 1, "grpo": 2, "kto": 3}[stage]
    more, less = (passes * policy.forward(each) + policy.learning(each, lora=False) for each in (whole, repeated))
    return sum(map(len, whole)) - sum(map(len, repeated)), more - less


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--output", type=Path, default=Path("gpu-proof.json"), help="Its other parts are kept.")
    parser.add_argument("--rehearse", action="store_true", help="Run on the CPU, with tiny models.")
    parser.add_argument("--steps", type=int, default=5, help="Timed steps in a run, after two that warm up.")
    parser.add_argument("--peak-tflops", type=float, help=f"For MFU, on another GPU than {', '.join(DATA_SHEET)}.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Ours, as JSON, in the place of the defaults.")
    parser.add_argument("--peer-micro-batch", type=int, help="To look for a better one.")
    parser.add_argument("--peers", type=Path, default=Path(".bench"), help="The folder of TRL's releases.")
    options = parser.parse_args()
    os.environ |= {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {})
    if not options.rehearse and not torch.cuda.is_available():
        sys.exit("There is no GPU. With --rehearse, the same parts run on the CPU with tiny models.")

    results = json.loads(options.output.read_text()) if options.output.exists() else {}

    def save(part: str, figures: Figures) -> None:
        results[part] |= figures
        options.output.write_text(json.dumps(results, indent=2) + "\n")
        print(part, json.dumps(figures), flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        proof = Proof(options, Path(scratch))
        machine = proof.machine()
        for part in options.parts:
            started, results[part] = time.monotonic(), {"holds": False, "machine": machine}
            try:
                for figures in proof.stage(part) if part in PEER_MICRO_BATCH else getattr(proof, part)():
                    save(part, figures | {"seconds": time.monotonic() - started})
            except Exception:  # The other parts can still run.
                save(part, {"error": traceback.format_exc()})
    if failed := [part for part in options.parts if not results[part]["holds"]]:
        sys.exit(f"These parts failed: {', '.join(failed)}. Their figures are in {options.output}.")


if __name__ == "__main__":
    main()
