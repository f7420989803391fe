"""Each training stage's time and peak memory for one epoch, on some made-up rows and on ten times as many.

The model is tiny, so that whatever grows with the data stands out.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from prepare import exchanges, pair, write

MOST_GROWTH = 10.0, 1.1  # Of the time, and of the memory.
STAGES = {"sft": [], "reward": [], "ppo": ["--max-new-tokens=4", "--ppo-epochs=1"], "moe": []}


def measure(stage: str, folder: Path) -> tuple[float, float]:
    """The command's seconds, its start included, and its peak megabytes."""
    command = [sys.executable, "-m", "kfp_rlhf.pipelines", stage, "--model=builtin://tiny-llama", *STAGES[stage]]
    command += ["--data=data", f"--output={stage}", "--batch-size=64", "--max-length=64"]
    command += ["--reward-model=reward"] * (stage == "ppo")
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log).pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit((folder / "log").read_text())
    if (rows := json.loads((folder / stage / "metrics.json").read_text())["rows"]["train"])["dropped"]:
        sys.exit(f"{stage} did not train on every row: {rows}.")
    return seconds, usage.ru_maxrss * 1024 / 1e6


def all_stages(rows: int) -> list[tuple[float, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(folder / "pairs.jsonl", (pair(*(text[:24] for text in texts)) for texts in exchanges(rows)))
        prepare = [sys.executable, "-m", "kfp_rlhf.pipelines", "prepare", "--output=data"]
        sources = ["--instructions=pairs.jsonl", "--preferences=pairs.jsonl"]
        subprocess.run([*prepare, *sources], cwd=folder, check=True, capture_output=True)
        return [measure(stage, folder) for stage in STAGES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3000)
    rows = parser.parse_args().rows
    print(f"| Stage | Seconds, {rows:,} rows | {10 * rows:,} | Peak MB, {rows:,} rows | {10 * rows:,} |")
    print("|---" * 5 + "|")
    missed = []
    for stage, few, many in zip(STAGES, all_stages(rows), all_stages(10 * rows), strict=True):
        print(f"| `{stage}` | {few[0]:.0f} | {many[0]:.0f} | {few[1]:.0f} | {many[1]:.0f} |")
        if any(large > most * small for small, large, most in zip(few, many, MOST_GROWTH, strict=True)):
            missed.append(stage)
    if missed:
        sys.exit(f"The time grew more than tenfold, or the memory by more than a tenth: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
