import gzip
import json
import tracemalloc

import pytest

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.errors import InputError
from tests import saving


def nested(levels):
    """A row with this many levels, its own included."""
    return {"prompt": "a", "notes": json.loads("[" * (levels - 1) + "1" + "]" * (levels - 1))}


@pytest.mark.parametrize("suffix", saving.WRITERS)
def test_a_row_past_the_size_limit_is_refused_by_its_place(read, monkeypatch, suffix):
    monkeypatch.setattr(limits, "ROW_SIZE", 10_000)
    write = saving.WRITERS[suffix]
    assert len(read(f"a{suffix}", write([{"prompt": "x" * 9_900}] * 3))) == 3
    with pytest.raises(InputError, match=r"(line|row) [23]: the row is longer than the limit of 10,000"):
        read(f"a{suffix}", write([{"prompt": "a"}, {"prompt": "x" * 10_001}]))


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", b'{"prompt": "'), ("a.csv", b'prompt\n"'), ("b.csv", b"")])
def test_a_row_that_never_ends_is_refused_before_it_is_all_in_memory(read, monkeypatch, name, start):
    monkeypatch.setattr(limits, "ROW_SIZE", 1 << 18)
    content = gzip.compress(start) + gzip.compress(b"x" * (1 << 20)) * 64
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"line [12]: the row is longer than the limit"):
            read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_nesting_is_allowed_up_to_the_limit(read):
    assert read("a.jsonl", json.dumps(nested(64)))[0].fields["prompt"] == "a"
    for content in (json.dumps(nested(65)), '{"prompt": ' + "[" * 1_000_000, "[" * 1_000_000):
        with pytest.raises(InputError, match="line 1: the row is nested too deeply: the limit is 64"):
            read("a.jsonl", content)


def test_parquet_is_held_to_the_limit_on_nesting(read, monkeypatch):
    monkeypatch.setattr(limits, "NESTING", 8)
    assert len(read("a.parquet", saving.parquet([nested(8)]))) == 1
    with pytest.raises(InputError, match="nested too deeply"):
        read("a.parquet", saving.parquet([nested(9)]))


@pytest.mark.slow
def test_a_gzip_that_unpacks_to_ten_gigabytes_is_refused_near_its_start(read):
    with pytest.raises(InputError, match=r"a\.jsonl\.gz unpacks to more than the limit: 256 MiB and 500 times"):
        read("a.jsonl.gz", gzip.compress(b" " * 10**7) * 1000)


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_formats_with_their_own_compression_are_held_to_the_limit(read, monkeypatch, suffix):
    monkeypatch.setattr(limits, "UNPACKED_SIZE", 1 << 20)
    monkeypatch.setattr(limits, "UNPACKED_RATIO", 2)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read(f"a{suffix}", saving.WRITERS[suffix]([{"prompt": "x" * 30_000 + str(n)} for n in range(100)]))


def test_a_workbook_too_large_for_memory_is_refused_with_the_remedy(read, monkeypatch):
    monkeypatch.setattr(limits, "WORKBOOK_SIZE", 1000)
    with pytest.raises(InputError, match="Save it as CSV"):
        read("a.xlsx", saving.workbook(Data=[["prompt"], ["a"]]))


def test_each_pair_of_a_ranking_counts_against_the_limit_on_rows(source, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROWS", 20)
    row = {"prompt": "a", "ranked": list("bcdef")}
    assert len(saving.outcomes(source(row, row), "preferences")) == 20
    with pytest.raises(InputError, match="more rows than the limit"):
        saving.outcomes(source(row, row, row), "preferences")
