"""Each limit at its real value, in a process whose memory and CPU time are capped."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.xml.constants import SHARED_STRINGS as TEXTS
from openpyxl.xml.constants import SHEET_MAIN_NS

from tests import saving

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Only Linux caps memory.")]

MIB = 1 << 20
CAPPED = f"""
import resource
resource.setrlimit(resource.RLIMIT_AS, ({1536 * MIB},) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""
COMMAND = """
import runpy
runpy.run_module("kfp_rlhf.pipelines", run_name="__main__")
"""
# Does the command's own work for each line of its input. A fork for each saves the time of the imports.
SERVER = f"""
import json, os, pathlib, sys
import chardet
import kfp_rlhf.trainer.data.readers.parquet_rows, kfp_rlhf.trainer.data.readers.sheet_rows
from kfp_rlhf.trainer import InputError
from kfp_rlhf.trainer.data.prepare import prepare_data
from kfp_rlhf.trainer.data.sources import open_source
chardet.detect("é".encode())  # Loads its models.
for line in sys.stdin:
    kind, folder = json.loads(line)
    if not os.fork():
        break
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
else:
    sys.exit()
{CAPPED}
sys.stdout, sys.stderr = open(f"{{folder}}/stdout", "w"), open(f"{{folder}}/stderr", "w")
try:
    print(json.dumps(prepare_data({{kind: [open_source(f"{{folder}}/a")]}}, 0, pathlib.Path(folder, "out"))))
except InputError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
"""
# These reserve address space that they never use.
THRIFTY = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", SERVER], env=os.environ | THRIFTY, text=True, **pipes) as process:
        yield process


@pytest.fixture
def prepare(server, tmp_path):
    def prepare(kind, content, by_command=False):
        path = tmp_path / "a"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if by_command:
            command = [sys.executable, "-c", CAPPED + COMMAND, "prepare", f"--{kind}", path, "--output", f"{path}.out"]
            return subprocess.run(command, env=os.environ | THRIFTY, capture_output=True, text=True, check=False)
        print(json.dumps([kind, str(tmp_path)]), file=server.stdin, flush=True)
        code = int(server.stdout.readline())
        return subprocess.CompletedProcess(kind, code, *((tmp_path / f"std{n}").read_text() for n in ("out", "err")))

    return prepare


def repeated(compress, start, piece, times):
    """A compressed file that is made without ever being unpacked."""
    return compress(start) + compress(piece) * times


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def parquet(columns, groups=1, **options):
    sink, table = io.BytesIO(), pa.table(columns)
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_statistics=False, **options) as writer:
        for _ in range(groups):
            writer.write_table(table)
    return sink.getvalue()


def same(text, times):
    return pa.DictionaryArray.from_arrays(np.zeros(times, np.int8), [text])


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def workbook(rows="", after="", text="b", start=""):
    """A header and a row, and then this XML. `text` is the one that `SHARED` cells stand for."""
    sink = io.BytesIO()
    plain = zipfile.ZipFile(io.BytesIO(saving.workbook(Data=[["prompt"], ["a"]])))
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in plain.namelist():
            part = plain.read(name).decode()
            if "sheet1" in name:
                part = start + part.replace("</sheetData>", f"{rows}</sheetData>{after}")
            archive.writestr(name, part.replace("</Types>", f'<Override PartName="/s" ContentType="{TEXTS}"/></Types>'))
        archive.writestr("s", f'<sst xmlns="{SHEET_MAIN_NS}"><si><t>{text}</t></si></sst>')
    return sink.getvalue()


def large_workbook():
    """Its directory declares a large part, so that the test need not compress one."""
    sink = io.BytesIO(workbook())
    with zipfile.ZipFile(sink, "a") as archive:
        archive.writestr("padding", bytes(MIB))
        archive.getinfo("padding").file_size = 1024 * MIB
    return sink.getvalue()


SHARED = '<c t="s"><v>0</v></c>'


def chat(turns):
    return [{"role": ("assistant", "user")[(turns - left) % 2], "content": "a"} for left in range(1, turns + 1)]


def ranking(replies, prompt="a"):
    return json.dumps({"prompt": prompt, "ranked": [f"r{number}" for number in range(replies)]})


def votes(prompts, size):
    rows = ({"prompt": f"{n // 64}" + "x" * size, "response": f"r{n}", "score": n % 2} for n in range(64 * prompts))
    return zstd(lines(rows))


def in_a_cell(column, cell):
    return gzip.compress(saving.table([["prompt", column], ["a", cell]]).encode())


def wide(columns):
    return {"prompt": "a"} | {f"c{number}": "" for number in range(columns - 1)}


ROWS, COLUMNS = "more rows than the limit: 1,000,000 and 4", "more columns than the limit of 16,384"
SIZE, VALUES = "longer than the limit of 16,777,216", "more values than the limit of 1,000,000"
TURNS, UNPACKED = "line 1: .*more turns than the limit of 10,000", "unpacks to more than the limit: 256 MiB and"
MEMORY = "row 1: decoding a row takes more memory than the limit: 512 MiB and 20 times"
REPEATED = "repeat more text than the limit: 256 MiB and 2,000 times"
# Each has the kind to read it as, a function that makes the file, and what the refusal says.
PAST = {
    "parquet of one row many times": ("prompts", lambda: parquet({"prompt": same("a", MIB)}, 50), ROWS),
    "parquet that is large, with many rows": (
        "prompts",
        lambda: parquet(pa.table({"prompt": pa.nulls(MIB)}, metadata={"padding": "x" * 30 * MIB}), 96),
        "more rows than the limit: .* up to 100,000,000",
    ),
    "parquet of one text many times": (
        "prompts",
        lambda: parquet({"prompt": same("x" * 15 * MIB, 1000)}, store_schema=False),
        UNPACKED,
    ),
    "parquet with a list of one text": (
        "preferences",
        lambda: parquet({"ranked": one_list(same("x" * MIB, 10_000))}, store_schema=False),
        MEMORY,
    ),
    "parquet with a list of categories": (
        "preferences",
        lambda: parquet({"ranked": one_list(same("x" * MIB, 10_000))}),
        MEMORY,
    ),
    "parquet with a long list": ("prompts", lambda: parquet({"prompt": one_list(pa.nulls(10_000_000))}), VALUES),
    "parquet with many columns": ("prompts", lambda: parquet({name: [""] for name in wide(16_385)}), COLUMNS),
    "gzip of blank lines": ("prompts", lambda: repeated(gzip.compress, b"prompt\n", b"\n" * MIB, 200), ROWS),
    "gzip of one row many times": ("prompts", lambda: gzip.compress(b'{"prompt":"a"}\n' * 3 * MIB), ROWS),
    "bzip2 of spaces": ("prompts", lambda: repeated(bz2.compress, b"[", b" " * MIB, 10_000), UNPACKED),
    "xz of spaces": ("prompts", lambda: repeated(lzma.compress, b"[", b" " * 8 * MIB, 1000), UNPACKED),
    "zstd of spaces": ("prompts", lambda: repeated(zstd, b"[", b" " * MIB, 10_000), UNPACKED),
    "csv with long lines": ("prompts", lambda: repeated(zstd, b'prompt\n"', b"x" * 15 * MIB + b"\n", 16), SIZE),
    "csv with a long row": ("prompts", lambda: "prompt\n" + "x" * (16 * MIB + 1), SIZE),
    "csv with a wide header": ("prompts", lambda: "prompt" + "," * 15 * MIB + "\na", COLUMNS),
    "csv with a wide row": ("prompts", lambda: "prompt,id\na" + "," * 16_384, COLUMNS),
    "csv with a JSON list": ("preferences", lambda: in_a_cell("ranked", f"[{'[],' * 5_000_000}1]"), VALUES),
    "csv with a Python list": ("preferences", lambda: in_a_cell("ranked", str(["a"] * 900_000)), "limit of 250,000"),
    "csv with a NumPy list": (
        "preferences",
        lambda: in_a_cell("ranked", f"[{'1 ' * 7_000_000}]"),
        "line 2: .*limit of 250,000",
    ),
    "csv with a list behind a triple quote": (
        "preferences",
        lambda: in_a_cell("ranked", f"['''a'b''' {'+1' * 7_000_000} '''a'b''']"),
        "malformed_replies",
    ),
    "json with many values": ("prompts", lambda: f'{{"prompt":"a","b":[{"{}," * 5_000_000}1]}}', VALUES),
    "json with many keys": ("prompts", lambda: json.dumps(wide(16_385)), COLUMNS),
    "json nested deeply": ("prompts", lambda: '{"prompt":"a","b":' + "[" * 64 + "]" * 64 + "}", "limit is 64 levels"),
    "many turns": ("instructions", lambda: json.dumps({"messages": chat(10_001)}), TURNS),
    "many turns of a transcript": (
        "prompts",
        lambda: json.dumps({"prompt": "\n\nHuman:\n\nAssistant:" * 600_000}),
        TURNS,
    ),
    "many replies": ("preferences", lambda: ranking(65), "too_many_replies"),
    "a long prompt in many pairs": ("preferences", lambda: ranking(64, "x" * MIB), "line 1: .*pairs.* 1,073,741,824"),
    "a long prompt in many scored rows": ("preferences", lambda: votes(1, 800_000), "line 2: .*pairs.* 1,073,741,824"),
    "many long prompts in scored rows": ("preferences", lambda: votes(4, 200_000), REPEATED),
    "many long prompts in rankings": ("preferences", lambda: zstd(ranking(64, "x" * 200_000).encode() * 50), REPEATED),
    "many long instructions with instances": (
        "instructions",
        lambda: zstd(lines([{"instruction": "x" * 200_000, "instances": [{"output": "b"}] * 1000}] * 50)),
        REPEATED,
    ),
    "many columns in many instances": (
        "instructions",
        lambda: json.dumps(wide(10_000) | {"instances": [{"output": "b"}] * 100_000}),
        "line 1: .*instances.* 1,073,741,824",
    ),
    "workbook with a wide row": ("prompts", lambda: workbook(f"<row>{'<c/>' * 10_000_000}</row>"), COLUMNS),
    "workbook with a cell of many parts": (
        "prompts",
        lambda: workbook(f"<row><c><is>{'<r/>' * 10_000_000}</is></c></row>"),
        "a row has more XML elements than the limit of 250,000",
    ),
    "workbook with one text in every column": (
        "prompts",
        lambda: workbook(f"<row>{SHARED * 16_000}</row>", text="_x000D_" + "x" * MIB),
        SIZE,
    ),
    "workbook with one text in every row": (
        "prompts",
        lambda: workbook(f"<row>{SHARED}</row>" * 100_000, text="x" * 4 * MIB),
        UNPACKED,
    ),
    "workbook with many rows": ("prompts", lambda: workbook('<row r="3"/>' * 2_000_000), "limit of 1,048,576"),
    "workbook with many merged cells": (
        "prompts",
        lambda: workbook(after="<mergeCells>" + '<mergeCell ref="B1:B2"/>' * 3_000_000 + "</mergeCells>"),
        "outside the rows are more than the limit: 250,000",
    ),
    "workbook with a long tag": ("prompts", lambda: workbook(f"<row a='{'x' * 50 * MIB}'/>"), "limit of 1,048,576"),
    "workbook with large parts": ("prompts", large_workbook, "limit of 1024 MiB"),
    "workbook with entities": ("prompts", lambda: workbook(start='<!DOCTYPE a [<!ENTITY b "c">]>'), "XML entity"),
}
BY_COMMAND = ("parquet with a list of one text", "csv with a NumPy list", "workbook with a wide row")


@pytest.mark.parametrize("case", PAST)
def test_input_past_a_limit_is_refused_by_name_before_the_memory_is_spent(prepare, case):
    kind, make, refusal = PAST[case]
    done = prepare(kind, make(), by_command=case in BY_COMMAND)
    assert done.returncode == 2, done.stderr[-2000:]
    assert re.search(refusal, " ".join(done.stderr.split())), done.stderr[-2000:]


def logs(count):
    """A long system prompt in every row, as in real logs."""
    system = " ".join(f"Rule {number} is to be kind." for number in range(1200))
    return [{"system": system, "prompt": f"Question {number}?"} for number in range(count)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


# Each has the kind to read it as, a function that makes the file, and the number of records that it gives.
WITHIN = {
    "parquet of logs": ("prompts", lambda: parquet(pa.Table.from_pylist(logs(11_000))), 11_000),
    "zstd of logs": ("prompts", lambda: zstd(lines(logs(11_000))), 11_000),
    "parquet with long rows": ("prompts", lambda: parquet({"prompt": [c * (16 * MIB - 9) for c in "ab"]}), 2),
    "parquet with many values": ("prompts", lambda: parquet({"prompt": ["a"], "b": one_list(pa.nulls(999_990))}), 1),
    "parquet with many columns": ("prompts", lambda: parquet({name: [name] for name in wide(16_384)}), 1),
    "json with many values": ("prompts", lambda: json.dumps({"prompt": "a", "b": [0] * 999_990}), 1),
    "json with a new key in each row": (
        "prompts",
        lambda: lines({"prompt": n, n: 1} for n in range(20_000)),
        20_000,
    ),
    "json with many commas in a text": ("prompts", lambda: json.dumps({"prompt": '[{",' * 3_000_000}), 1),
    "json with broken lines after a long one": (
        "prompts",
        lambda: lines([{"prompt": "x" * 9 * MIB}]) + lines([{"prompt": "a"}] * 4).replace(b"}", b"}\n?", 1) * 20_000,
        2,
    ),
    "json with spaces after a row": (
        "prompts",
        lambda: lines([{"prompt": "a"}] * 9) + b'{"prompt":"a"}' + b" " * 500_000 + b"?\n",
        1,
    ),
    "csv with many columns": (
        "prompts",
        lambda: saving.table(([wide(16_384), wide(16_384).values()] + [[]] * 25_000) * 4),
        1,
    ),
    "csv with a Python list of turns": (
        "instructions",
        lambda: saving.table([["messages"], [str(chat(10_000))]]),
        1,
    ),
    "json with many large rows": (
        "prompts",
        lambda: repeated(gzip.compress, b"", lines([{"prompt": "a", "b": "\U0001f600" + "x" * 15 * MIB}]), 30),
        1,
    ),
    "many replies": ("preferences", lambda: ranking(64), 64 * 63 // 2),
    "many combining marks": ("prompts", lambda: json.dumps({"prompt": "a" + "\u0301\u0323" * 400_000}), 1),
    "a letter that is normalised to 18": (
        "prompts",
        lambda: json.dumps({"prompt": "\ufdfa" * 15 * MIB}, ensure_ascii=False),
        1,
    ),
    "workbook with a cell in the last column of each row": (
        "prompts",
        lambda: workbook("".join(f'<row>{SHARED}<c r="XFD{n}"/></row>' for n in range(3, 20_000))),
        2,
    ),
    "workbook with a blank range merged to the last row": (
        "prompts",
        lambda: workbook('<row r="1048576"/>', '<mergeCells><mergeCell ref="B1:XFD1048576"/></mergeCells>'),
        1,
    ),
}


@pytest.mark.parametrize("case", WITHIN)
def test_input_within_the_limits_is_read_under_the_caps(prepare, case):
    kind, make, count = WITHIN[case]
    done = prepare(kind, make())
    assert done.returncode == 0, done.stderr[-2000:]
    assert json.loads(done.stdout)[kind]["train"] == count
