"""The rate and the peak memory of `rlhf prepare`, on rows that are made up on the spot.

Each case runs the real command. The time includes its start, and the memory is that of all its processes together.
"""

import argparse
import csv
import gzip
import json
import random
import string
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

LEAST_RATE = 10_000  # Rows a second.
MOST_MEMORY = 10**9  # Bytes.

Row = dict[str, Any]


def exchanges(count: int) -> Iterator[tuple[str, ...]]:
    """A distinct question of about 150 characters, and two replies of about 400."""
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(5000)] + ["café,"]
    text = " ".join(draw.choices(words, k=1_000_000))

    def passage(length: int) -> str:
        start = draw.randrange(len(text) - 2 * length)
        return text[start : start + draw.randint(length // 2, 3 * length // 2)]

    return ((f"{number} {passage(150)}?", passage(400), passage(400)) for number in range(count))


def chat(question: str, reply: str, _: str) -> Row:
    turns = {"system": "Be helpful.", "user": question, "assistant": reply}
    return {"messages": [{"role": role, "content": content} for role, content in turns.items()]}


def pair(question: str, chosen: str, rejected: str) -> Row:
    return {"prompt": question, "chosen": chosen, "rejected": rejected}


def transcripts(question: str, chosen: str, rejected: str) -> Row:
    prompt = f"\n\nHuman: {question}\n\nAssistant: "
    return {"chosen": prompt + chosen, "rejected": prompt + rejected}


CASES: dict[str, tuple[str, Callable[..., Row]]] = {
    "messages.jsonl": ("instructions", chat),
    "pairs.csv": ("preferences", pair),
    "transcripts.jsonl.gz": ("preferences", transcripts),
}


def write(path: Path, rows: Iterator[Row]) -> None:
    with gzip.open(path, "wt", 1, "utf-8") if path.suffix == ".gz" else path.open("w", encoding="utf-8") as file:
        if path.suffix == ".csv":
            first = next(rows)
            table = csv.DictWriter(file, list(first), lineterminator="\n")
            table.writeheader()
            table.writerow(first)
            table.writerows(rows)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


class Measured(NamedTuple):
    kept: int
    seconds: float
    memory: int


def measure(kind: str, path: Path) -> Measured:
    command = [sys.executable, "-m", "kfp_rlhf.pipelines", "prepare", f"--{kind}", str(path), "--json"]
    start, memory = time.perf_counter(), 0
    process = psutil.Popen([*command, "--output", str(path.parent / "output")], stdout=subprocess.PIPE)
    while process.poll() is None:
        try:
            memory = max(memory, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.1)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit(f"rlhf prepare failed on {path.name}.")
    counts = json.load(process.stdout)["metrics"][kind]
    return Measured(counts["train"] + counts["heldout"], seconds, memory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()

    lines, missed = ["| File | Rows | MB | Seconds | Rows a second | Peak memory, MB |", "|---" * 6 + "|"], []
    for name in arguments.cases:
        kind, shape = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            write(path, (shape(*texts) for texts in exchanges(arguments.rows)))
            size, (kept, seconds, memory) = path.stat().st_size, measure(kind, path)
        if kept != arguments.rows:
            sys.exit(f"{name} has {arguments.rows:,} good rows, and {kept:,} were kept.")
        figures = (kept, size / 1e6, seconds, kept / seconds, memory / 1e6)
        lines.append(f"| `{name}` | {' | '.join(f'{figure:,.0f}' for figure in figures)} |")
        if kept / seconds < LEAST_RATE or memory > MOST_MEMORY:
            missed.append(name)
    print(*lines, sep="\n")
    if missed:
        sys.exit(f"Under {LEAST_RATE:,} rows a second, or over {MOST_MEMORY / 1e9:g} GB: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
