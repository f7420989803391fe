import bz2
import gzip
import io
import json
import lzma
import tarfile

import pyarrow as pa
import pytest

from kfp_rlhf.trainer.data.records import Broken
from kfp_rlhf.trainer.errors import InputError
from tests import saving
from tests.saving import parquet

ROWS = [
    {"prompt": "Name a café; then stop, please", "completion": ' "Müller" costs 3 € '},
    {"prompt": "Two lines", "completion": "one\n\ntwo"},
    {"prompt": "007", "completion": "NA"},
    {"prompt": "null", "completion": "1e5"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "completion")):
    return saving.table([header, *(row.values() for row in ROWS)], delimiter)


SAVED = {
    "plain.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\n \n").rstrip(),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "indented-objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "other-case.jsonl": JSONL.replace('"prompt"', '" Prompt"'),
    "json-with-no-suffix": JSONL,
    "plain.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "plain.tsv": table("\t"),
    "other-case.csv": table(header=(" PROMPT ", " Completion")),
    "title.csv": "[Draft] Support replies, March\n\n" + table(";"),
    "padded-title.csv": "Export,\nBy,Ann\n,\n" + table(),
    "blank-rows.csv": table().replace("007", "\n,\n007") + ",\n",
    "joined.csv": table().replace("007", "prompt,completion\n007"),
    "separator-line.csv": "sep=;\n" + table(";"),
    "with-index.csv": saving.table([["", *ROWS[0]], *([number, *row.values()] for number, row in enumerate(ROWS))]),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "table-with-no-suffix": table(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_laid_out(read, name):
    assert [entry.fields for entry in read(name, SAVED[name])] == ROWS


@pytest.mark.parametrize("name", ["plain.jsonl", "plain.csv"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_windows_encodings_and_line_ends_give_the_same_rows(read, name, encoding):
    assert [entry.fields for entry in read(name, SAVED[name].replace("\n", "\r\n").encode(encoding))] == ROWS


TURKISH = "İskelenin yanındaki ışıklardan sağa dönün."  # noqa: RUF001
CZECH = "Obchod je přímo u řeky. Děkujeme za návštěvu."


@pytest.mark.parametrize("ascii_rows", [0, 220])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TURKISH, "cp1254"),
        (TURKISH, "iso8859-9"),
        (CZECH, "cp1250"),
        (CZECH, "iso8859-2"),
        ("Привет", "cp1251"),
        ("你好世界", "gbk"),
        ("Πού είναι το κατάστημα", "cp1253"),
        ("café ", "cp1252"),
        ("Où est la crème brûlée ? À côté du café.", "cp1252"),
        ("Où est la crème brûlée ? À côté du café.", "mac-roman"),
        (CZECH, "utf-8"),
        ("你好世界" * 500, "utf-16-le"),
    ],
    ids=lambda value: value[:10],
)
def test_a_code_page_is_found_however_late_its_first_letter_comes(read, text, encoding, ascii_rows):
    prompts = ["Plain words. " * 400] * ascii_rows + [text]
    entries = read("a.csv", "\n".join(["prompt", *prompts]).encode(encoding))
    assert [entry.fields["prompt"] for entry in entries] == prompts


def test_utf16_with_a_byte_order_mark_needs_no_ascii_at_its_start(read):
    [entry] = read("a.csv", "客服对话记录三月上旬导出\n\nprompt\n你好\n".encode("utf-16"))
    assert entry.fields == {"prompt": "你好"}


@pytest.mark.parametrize(
    "text", ["~{ab~}", "\x1b$B!!\x1b(B", "+AGEAYg-", "<meta charset=koi8-r> é", "OTTO grüßt", "ID3 é", "Two words\0"]
)
def test_utf8_that_looks_like_another_encoding_or_format_stays_as_it_is(read, text):
    [entry] = read("a.csv", f"prompt\n{text}\n")
    assert (entry.fields, entry.format) == ({"prompt": text}, "table")


COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
CONTENTS = {".jsonl": JSONL.encode(), ".tsv": table("\t").encode("utf-16"), ".parquet": parquet(ROWS)}
CONTENTS[".xlsx"] = saving.WRITERS[".xlsx"](ROWS)


@pytest.mark.parametrize("suffix", CONTENTS)
@pytest.mark.parametrize("packing", ["", *COMPRESSORS])
def test_every_format_may_be_compressed_and_is_told_by_its_content(read, suffix, packing):
    content = COMPRESSORS.get(packing, bytes)(CONTENTS[suffix])
    for name in (f"a{suffix}{packing}", "part-00000", f"a{suffix}.1{packing}", f"a{suffix}{packing}.1", "a.log"):
        assert [entry.fields for entry in read(name, content)] == ROWS


def test_a_rotated_table_is_a_table_though_it_starts_as_json_does(read):
    assert [entry.fields for entry in read("a.csv.2.gz", gzip.compress(SAVED["title.csv"].encode()))] == ROWS


@pytest.mark.parametrize("packing", COMPRESSORS)
def test_joined_compressed_files_are_read_to_the_end_or_refused(read, packing):
    one = COMPRESSORS[packing](JSONL.encode())
    assert [entry.fields for entry in read("a", one * 3)] == ROWS * 3
    for second in (one[:-9], b"?" + one[1:]):
        with pytest.raises(InputError, match=r"^a, line \d+: the \w+ file is cut short or damaged"):
            read("a", one + second)


def test_an_archive_of_files_is_not_taken_for_a_table(read):
    sink, member = io.BytesIO(), tarfile.TarInfo("a.csv")
    member.size = len(content := table().encode())
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))
    with pytest.raises(InputError, match="is a tar archive"):
        read("a.tgz", sink.getvalue())


def test_a_space_is_syntax_only_when_it_follows_every_separator(read):
    assert read("a.csv", 'prompt, completion\nHi, "Yes,you"\n')[0].fields["completion"] == "Yes,you"
    assert read("a.csv", 'prompt, completion\nHi, Yes\nHo,"No,you"\n')[0].fields["completion"] == "Yes"
    assert read("a.csv", "prompt,completion\nIt is, Paris\n")[0].fields["completion"] == " Paris"
    assert read("a.csv", "prompt, completion\nIt is, Paris\nHi,Yes\n")[0].fields["completion"] == " Paris"


def test_a_data_row_that_holds_a_column_name_is_not_taken_for_the_header(read):
    entries = read("a.csv", "word,meaning\nlate,not on time\nprompt,on time\nsoon,shortly\n")
    assert [entry.fields["word"] for entry in entries] == ["late", "prompt", "soon"]


@pytest.mark.parametrize("form", ["csv", "jsonl", "json"])
def test_cells_longer_than_any_buffer_are_whole(read, form):
    rows = [{"prompt": f"p{number}", "completion": "é" * 700_000} for number in range(3)]
    content = {
        "csv": "prompt,completion\n" + "".join(",".join(row.values()) + "\n" for row in rows),
        "jsonl": "\n".join(map(json.dumps, rows)),
        "json": json.dumps(rows),
    }
    assert [entry.fields for entry in read(f"a.{form}", content[form])] == rows


def test_a_place_is_the_line_on_which_the_row_starts(read):
    def places(name, content):
        return [entry.place.removeprefix(f"{name}, ") for entry in read(name, content)]

    assert places("a.csv", "Title\n" + table()) == ["line 3", "line 4", "line 7", "line 8"]
    assert places("a.json", json.dumps(ROWS, indent=1)) == ["line 2", "line 6", "line 10", "line 14"]
    assert places("a.parquet", parquet(ROWS[:2])) == ["row 1", "row 2"]


@pytest.mark.parametrize("line", ["Name a café, please", "One; two", "a\tb", "1,5 or 2?"])
def test_in_a_table_of_one_column_no_separator_needs_quotes(read, line):
    entries = read("a.csv", f'prompt\n{line}\n"Two\nlines, quoted"\n')
    assert [entry.fields["prompt"] for entry in entries] == [line, "Two\nlines, quoted"]


def test_rows_may_leave_out_cells_at_their_end_that_are_not_read(read):
    entries = read("a.csv", "prompt,completion,note,by\na,b\nc,d\ne,f,g,h\nh,i\nj,k,l\n")
    assert [entry.fields["completion"] for entry in entries] == list("bdfik")


GOOD = '{"prompt": "a"}\n'
BROKEN_ROWS = {
    "open.jsonl": (GOOD + '\n{"prompt": "b"\n' + GOOD, 3, "not valid JSON: expecting ','"),
    "first.jsonl": ("oops\n" + GOOD * 2, 1, "not valid JSON"),
    "late.jsonl": ((json.dumps({"prompt": "x" * 999}) + "\n") * 3000 + "oops\n", 3001, "not valid JSON"),
    "tail.jsonl": (GOOD + '{"prompt": "b"} c\n' + GOOD, 2, "more text after the row"),
    "key.jsonl": (GOOD + '{"prompt": "a", "prompt": "b"}\n', 2, "'prompt' is given twice"),
    "case.jsonl": (GOOD + '{"prompt": "a", "Prompt": "b"}', 2, "the column 'prompt' is there twice"),
    "text.jsonl": ('"Hello"\n' + GOOD, 1, "a row must be an object"),
    "wide.csv": ("prompt,completion\na,b\nHello, you,Hi\nc,d\n", 3, "the header has 2 cell(s), and this row has 3"),
    "spilled.csv": ("prompt,completion,\nHello, you,Hi\na,b,\n", 2, "the header has 2 cell(s), and this row has 3"),
    "unnamed.csv": ("prompt\n1,Hello\n", 2, "the header has 1 cell(s), and this row has 2"),
}


@pytest.mark.parametrize("name", BROKEN_ROWS)
def test_a_broken_row_is_told_by_its_line_and_leaves_the_others_whole(read, name):
    content, line, fault = BROKEN_ROWS[name]
    entries = read(name, content)
    [broken] = [entry for entry in entries if isinstance(entry.fields, Broken)]
    assert broken.place == f"{name}, line {line}"
    assert fault in broken.fields.fault
    assert len(entries) == len(list(filter(None, content.splitlines()))) - name.endswith(".csv")


BROKEN = {
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": "b', "line 2: .*unterminated string.* cut short"),
    "comment.json": ('// Rows\n[{"prompt": "a"}]', "line 1: this is not valid JSON"),
    "indented.json": ('{\n  "prompt": oops\n}\n', "line 1: this is not valid JSON"),
    "cut.json": ('[{"prompt": "a"},\n{"prompt": "b"}', "line 2: .*ends before its array"),
    "comma.json": ('[{"prompt": "a"}\n{"prompt": "b"}]', "line 2: .*comma is missing"),
    "after.json": ('[{"prompt": "a"}]\n{"prompt": "b"}', "line 2: .*after the end of the array"),
    "column.csv": ("prompt,Prompt\na,b\n", "line 1: the column 'prompt' is there twice"),
    "reordered.csv": ("prompt,completion\na,b\nCompletion,Prompt\nc,d\n", "line 3: the header comes again"),
    "two.csv": ("prompt,answer\na,b\nsystem,prompt,answer\nc,d,e\n", "line 3: this is a header, and so is number 1"),
    "halves.csv": ("prompt,completion,tag\na,b,c\nd,first line\nsecond line,e\n", "line 4: the header has 3 .* has 2"),
    "fenced.csv": ("```csv\nprompt\nHello\n```\n", "is Markdown"),
    "narrow.csv": ("prompt,completion\na,first line\nsecond line\n", "line 3: the header has 2 .* this row has 1"),
    "quote.csv": ('prompt,completion\na,b\nc,"d\ne,f\n', "line 3: a quote is not closed"),
    "quotes.csv": ('prompt,completion\nc,"d\ne,"f"\n', "line 2: a quote is not closed"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-8], "line 5: the gzip file is cut short"),
    "cut.parquet": (parquet(ROWS)[:-20], "is not a whole Parquet file"),
    "mixed.csv": ("prompt\ncafé\n".encode() + "thé\n".encode("cp1252"), "line 3: the text is not valid UTF-8"),
    "late.csv": (("prompt\n" + "café\n" * 20_000).encode() + b"th\xe9\n", "line 20002: the text is not valid UTF-8"),
    "noise.csv": (b"\x89PNG\r\n\x1a\n" + bytes(range(1, 256)), "is not text in a known encoding"),
    "book.xlsx": (b"PK\x03\x04", "not a whole .xlsx workbook"),
    "page.csv": ("<!DOCTYPE html>\n<html>", "is a web page"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_place_and_cause(read, name):
    content, message = BROKEN[name]
    with pytest.raises(InputError, match=f"^{name}.*{message}"):
        read(name, content)
