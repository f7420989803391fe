"""The time and the peak memory of `rlhf prepare`, on made-up data of each shape and on ten times as much.

Each case runs the real command. The time includes its start, and the memory is that of all its processes together.
The cases in S3 start the SeaweedFS server that `make test` installs, on the loopback interface.
"""

import argparse
import csv
import gzip
import importlib
import itertools
import json
import os
import random
import resource
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.location import locate

GROWTH = 10  # Of the input. Neither the time nor the memory may grow more.
LEAST_RATE = 10_000  # Rows a second, without the start, in these cases:
RATED = ("messages.jsonl", "log.jsonl", "pairs.csv", "transcripts.jsonl.gz")
OPEN_FILES = 1024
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


def logged(question: str, disliked: str, reply: str) -> Row:
    turns = [("user", question, {}), ("assistant", disliked, {"feedback": "down"}), ("user", "Are you sure?", {})]
    turns += [("assistant", reply, {"feedback": "up"}), ("user", "Thanks", {})]
    return {"messages": [{"role": role, "content": content, **more} for role, content, more in turns]}


def pair(question: str, chosen: str, rejected: str) -> Row:
    return {"prompt": question, "chosen": chosen, "rejected": rejected}


def transcripts(question: str, chosen: str, rejected: str) -> Row:
    prompt = f"\n\nHuman: {question}\n\nAssistant: "
    return {"chosen": prompt + chosen, "rejected": prompt + rejected}


def sharegpt(question: str, reply: str, _: str) -> Row:
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": reply}]}


def alpaca(question: str, passage: str, reply: str) -> Row:
    return {"instruction": question, "input": passage, "output": reply}


def verdict(question: str, one: str, other: str) -> Row:
    return {"prompt": question, "response_a": one, "response_b": other, "winner": "b"}


def ranking(question: str, best: str, worst: str) -> Row:
    return {"prompt": question, "ranked": [best, "Maybe.", worst]}


def scored_list(question: str, one: str, other: str) -> Row:
    return {"prompt": question, "responses": [one, other], "scores": [1, 2]}


def each(shape: Callable[..., Row]) -> Callable[[int], Iterator[Row]]:
    return lambda count: itertools.starmap(shape, exchanges(count))


def graded(replies: int | None, column: str = "score") -> Callable[[int], Iterator[Row]]:
    """One reply to a row, far from the others to its prompt. With `replies` None, all rows have one prompt."""

    def rows(count: int) -> Iterator[Row]:
        prompts = count // replies if replies else 1
        for number, (_, reply, _) in enumerate(exchanges(prompts * replies if replies else count)):
            merit, prompt = divmod(number, prompts)
            grade = bool(merit) if column == "label" else merit
            yield {"prompt": f"Question {prompt}?", "response": f"{number} {reply}", column: grade}

    return rows


class Case(NamedTuple):
    kind: str
    rows: Callable[[int], Iterator[Row]]
    kept: Callable[[int], int] = int  # How many records so many rows must give.
    share: float = 1  # Of --rows, for a case that does much more for each row.


CASES = {
    "messages.jsonl": Case("instructions", each(chat)),
    "log.jsonl": Case("instructions", each(logged)),
    "sharegpt.jsonl": Case("instructions", each(sharegpt)),
    "alpaca.parquet": Case("instructions", each(alpaca)),
    "prompts.jsonl": Case("prompts", each(lambda question, *_: {"prompt": question})),
    "pairs.csv": Case("preferences", each(pair)),
    "transcripts.jsonl.gz": Case("preferences", each(transcripts)),
    "verdicts.xlsx": Case("preferences", each(verdict), share=0.25),
    "rankings.jsonl": Case("preferences", each(ranking), lambda rows: 3 * rows, share=0.5),
    "scored-lists.jsonl": Case("preferences", each(scored_list)),
    "votes.jsonl": Case("preferences", graded(2, "label"), lambda rows: rows // 2),
    "scored-2-replies.jsonl": Case("preferences", graded(2), lambda rows: rows // 2),
    "scored-50-replies.jsonl": Case("preferences", graded(50), lambda rows: rows // 50 * 1225, share=0.05),
    "scored-best-of-4.jsonl": Case("instructions", graded(4), lambda rows: rows // 4),
    "scored-one-prompt.jsonl": Case("instructions", graded(None), lambda rows: 1),
}
IN_S3 = ("s3-prepare", "s3-run")  # `rlhf run` also copies the files into its root, and prepares the copies.


def write(path: Path, rows: Iterator[Row]) -> None:
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(list(rows)), path)
    elif path.suffix == ".xlsx":
        book, first = openpyxl.Workbook(write_only=True), next(rows)
        sheet = book.create_sheet()
        sheet.append(list(first))
        for row in itertools.chain([first], rows):
            sheet.append(list(row.values()))
        book.save(path)
    else:
        write_text(path, rows)


def write_text(path: Path, rows: Iterator[Row]) -> None:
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
    size: int  # Rows, or files.
    seconds: float
    memory: int


def measure(arguments: list[str], folder: Path, size: int) -> tuple[Measured, Any]:
    """Also gives what the command printed. It starts with an empty cache."""
    command = [sys.executable, "-m", "kfp_rlhf.pipelines", *arguments, "--json"]
    environment = os.environ | {"RLHF_CACHE": str(folder / "cache")}
    start, memory = time.perf_counter(), 0
    with (folder / "out").open("w") as out, (folder / "log").open("w") as log:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=out, stderr=log)
    while process.poll() is None:
        try:
            memory = max(memory, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    seconds = time.perf_counter() - start
    if process.returncode:
        sys.exit((folder / "log").read_text())
    return Measured(size, seconds, memory), json.loads((folder / "out").read_text())


def require_kept(name: str, counts: dict[str, int], expected: int) -> None:
    if counts["train"] + counts["heldout"] != expected:
        sys.exit(f"{name} should give {expected:,} records, and gave {counts}.")


def from_a_file(name: str, rows: int) -> Measured:
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, name), case.rows(rows))
        measured, result = measure(["prepare", f"--{case.kind}={name}", "--output=output"], Path(folder), rows)
    require_kept(name, result["metrics"][case.kind], case.kept(rows))
    return measured


def from_a_bucket(names: list[str], files: int) -> dict[str, list[Measured]]:
    """Each file has one row."""
    sys.path.append(str(Path(__file__).parents[1]))
    seaweedfs = importlib.import_module("tests.s3_server").seaweedfs
    results: dict[str, list[Measured]] = {name: [] for name in names}
    for variable in [variable for variable in os.environ if variable.startswith(("AWS_", "RLHF_WEBHOOK"))]:
        del os.environ[variable]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_DEFAULT_REGION="us-east-1")
    with tempfile.TemporaryDirectory() as scratch, seaweedfs(Path(scratch)) as server, ThreadPoolExecutor(8) as pool:
        os.environ.update(server.environment())

        def put(key: str, row: Row) -> None:
            locate("s3://tests").write(key, json.dumps(row).encode())

        for count in (files, GROWTH * files):
            list(pool.map(put, (f"{count}/in/{number}.jsonl" for number in range(count)), each(chat)(count)))
            for name in names:
                folder, home = Path(tempfile.mkdtemp(dir=scratch)), f"s3://tests/{count}"
                if name == "s3-run":
                    (folder / "recipe.yaml").write_text(f"data: {{instructions: {home}/in}}\n")
                    measured, result = measure(["run", "recipe.yaml", f"--root={home}/root"], folder, count)
                    metrics = Artifact.open(result["stages"]["prepare"]["uri"]).metrics
                else:
                    measured, result = measure(["prepare", f"--instructions={home}/in", "--output=data"], folder, count)
                    metrics = result["metrics"]
                require_kept(name, metrics["instructions"], count)
                results[name].append(measured)
    return results


def all_cases(names: list[str], rows: int, files: int) -> Iterator[tuple[str, list[Measured]]]:
    for name in (name for name in names if name in CASES):
        count = max(100, int(rows * CASES[name].share))
        yield name, [from_a_file(name, count), from_a_file(name, GROWTH * count)]
    if remote := [name for name in names if name in IN_S3]:
        yield from from_a_bucket(remote, files).items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="the smaller size")
    parser.add_argument("--files", type=int, default=1_000, help="the smaller size, in S3")
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *IN_S3], default=[*CASES, *IN_S3])
    arguments = parser.parse_args()
    # The commands inherit it. The server, like any Go program, raises its own.
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    print("| Case | Rows or files | Seconds | At ten times | Peak MB | At ten times |", "|---" * 6 + "|", sep="\n")
    faults = []
    for name, (few, many) in all_cases(arguments.cases, arguments.rows, arguments.files):
        seconds, memory = f"{few.seconds:.1f} | {many.seconds:.1f}", f"{few.memory / 1e6:.0f} | {many.memory / 1e6:.0f}"
        print(f"| `{name}` | {few.size:,} | {seconds} | {memory} |", flush=True)
        if many.seconds > GROWTH * few.seconds or many.memory > GROWTH * few.memory:
            faults.append(f"{name} grows faster than its input.")
        if many.memory > MOST_MEMORY:
            faults.append(f"{name} takes over {MOST_MEMORY / 1e9:g} GB.")
        if name in RATED and many.size - few.size < LEAST_RATE * (many.seconds - few.seconds):
            faults.append(f"{name} is under {LEAST_RATE:,} rows a second.")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
