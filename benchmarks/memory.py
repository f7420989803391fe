"""Each rank's memory for a model and its optimizer, by strategy, beside what `rlhf check` estimates.

    python benchmarks/memory.py [--ranks 2 4]

It reads the process's resident memory after the second step's backward pass, plus the GPU's where there is one, less
what the process held before the model loaded. `load` is the most memory that was taken while the model loaded.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from kfp_rlhf.trainer.config.stages.sft import SftSettings
from kfp_rlhf.trainer.config.strategies import STRATEGIES
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.models.tiny import build_tiny_llama
from kfp_rlhf.trainer.parallel import World, scoring, strategy_for
from kfp_rlhf.trainer.parallel.memory import count_parameters, state_memory
from kfp_rlhf.trainer.stages.sft import cross_entropy

SHAPE = LlamaConfig(
    vocab_size=4096, hidden_size=512, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=8
)
ROLES = ("trained", "lora", "frozen")
TOLERANCE = 0.25


def resident(field: str = "VmRSS") -> int:
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1]) + (torch.cuda.memory_allocated() if torch.cuda.is_available() else 0)


def settled() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


@contextlib.contextmanager
def watched() -> Iterator[list[int]]:
    """Readings of the process's own memory. The pages of a mapped file are the system's, which all ranks share."""
    readings, done = [resident("RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            readings.append(resident("RssAnon"))

    threading.Thread(target=watch).start()
    try:
        yield readings
    finally:
        done.set()


def measure(folder: Path, name: str, role: str) -> dict[str, float]:
    values = {"strategy": name, "precision": "bf16", "lora_rank": 16 if role == "lora" else 0}
    settings = SftSettings.parse({"model": "-", "data": "-", "output": "-", "micro_batch_tokens": 1, **values}, name)
    strategy, pretrained = strategy_for(settings), Pretrained(ModelSource.find(str(folder)), 16)
    examples = [Example.of([1], [2])] * 2 * strategy.world.size  # Two passes a rank.
    before = settled()
    with watched() as loading:
        model = LanguageModel.load(pretrained)
        if role == "frozen":
            parameters = count_parameters(model.requires_grad_(False))
            strategy.frozen(model)
        else:
            model.make_trainable(settings)
            parameters = count_parameters(model)
            learner = strategy.learner(model, settings)
    if role == "frozen":
        scoring.logprobs(model, examples, strategy)
    else:
        learner.backward(cross_entropy(examples, strategy.device), examples)
        learner.step(settings.lr)
        learner.backward(cross_entropy(examples, strategy.device), examples)
    return {
        "measured": max(strategy.world.gather(settled() - before)),
        "estimated": sum(state_memory(parameters, strategy.spec, strategy.world.size, half=True)),
        "load": max(strategy.world.gather(max(loading) - loading[0])),
    }


def one_rank(folder: Path, names: list[str]) -> None:
    world = World.join()
    for name in names:
        measure(folder / "tiny", name, "lora")  # Brings in the code, which is not the model's memory.
        for role in ROLES:
            figures = measure(folder / "model", name, role)
            if world.is_leader:
                print(json.dumps({"strategy": name, "role": role, "ranks": world.size, **figures}), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--strategies", nargs="+", default=[name for name in STRATEGIES if name != "naive"])
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        one_rank(options.folder, options.strategies)
        return 0

    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("tiny", "model"):
            build_tiny_llama(Path(scratch, name))
        model = AutoModelForCausalLM.from_config(SHAPE, dtype=torch.bfloat16)
        model.save_pretrained(Path(scratch, "model"))
        print(f"{model.num_parameters():,} parameters, stored and computed in bf16. Megabytes in the fullest rank:")
        print(f"{'strategy':22} {'role':8} ranks measured estimated error  load")
        for ranks in options.ranks:
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
            command = [*torchrun, __file__, "--folder", scratch, "--strategies", *options.strategies]
            # With a low threshold, the allocator gives each freed tensor back to the system.
            environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
            lines = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout.splitlines()
            for row in map(json.loads, lines):
                errors.append(row["estimated"] / row["measured"] - 1)
                measured, estimated, load = (row[key] / 1e6 for key in ("measured", "estimated", "load"))
                figures = f"{ranks:5} {measured:8.0f} {estimated:9.0f} {errors[-1]:+5.0%} {load:5.0f}"
                print(f"{row['strategy']:22} {row['role']:8} {figures}", flush=True)
    print(f"The largest error is {max(map(abs, errors)):.0%}.")
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
