"""Runs a Python program under torch's profiler, and writes each operation as [name, start, end, FLOPs].

    python benchmarks/profiled.py OPERATIONS.json -m MODULE ARGUMENTS
    python benchmarks/profiled.py OPERATIONS.json SCRIPT ARGUMENTS

It needs only torch, so it runs in a peer's environment too.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

KINDS = {
    "products": ("aten::mm", "aten::addmm", "aten::bmm", "aten::addmm_"),
    "attention": tuple(f"aten::_scaled_dot_product_flash_attention_for_cpu{way}" for way in ("", "_backward")),
    "AdamW": ("aten::_fused_adamw_",),
}


def summary(operations: Path, seconds: float, steps: int) -> str:
    """Where a step's time goes on a CPU, over the `seconds` before the last update's end."""
    found = json.loads(operations.read_text())
    last = max(end for name, _, end, _ in found if name in KINDS["AdamW"])
    timed = [(name, end - start, flops) for name, start, end, flops in found if last - seconds <= start < last]
    spent = {kind: sum(took for name, took, _ in timed if name in names) for kind, names in KINDS.items()}
    flops = sum(flops for name, _, flops in timed if name in KINDS["products"])
    parts = spent | {"the rest": seconds - sum(spent.values())}
    shown = ", ".join(f"{kind} {took / steps:.1f} s" for kind, took in parts.items())
    return (
        f"{shown}. The products are {flops / steps / 1e12:.2f} TFLOP, at {flops / spent['products'] / 1e9:.0f} GFLOPS."
    )


def main(operations: str, *command: str) -> None:
    sys.argv = list(command[command[0] == "-m" :])
    run = runpy.run_module if command[0] == "-m" else runpy.run_path
    profile, adamw = torch.autograd.profiler.profile(use_kineto=True, with_flops=True), torch._fused_adamw_

    def first_update(*arguments: Any, **options: Any) -> None:
        """What torch.compile traces under the profiler is fixed to its shapes, so that starts after the first pass."""
        vars(torch)["_fused_adamw_"] = adamw
        adamw(*arguments, **options)
        stack.enter_context(profile)

    vars(torch)["_fused_adamw_"] = first_update
    with contextlib.ExitStack() as stack, contextlib.suppress(SystemExit):
        run(sys.argv[0], run_name="__main__")
    assert profile.kineto_results
    events = profile.kineto_results.events()
    Path(operations).write_text(
        json.dumps([[e.name(), e.start_ns() / 1e9, e.end_ns() / 1e9, e.flops()] for e in events])
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
