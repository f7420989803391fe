import pytest

from kfp_rlhf.trainer.data.clean import read_rows
from kfp_rlhf.trainer.data.listing import list_files
from kfp_rlhf.trainer.data.snapshot import freeze, open_sources
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.location import locate

FILES = ["a.jsonl", "b.csv.gz", "odd[1].jsonl", "week/1/c.jsonl", "week/d.jsonl"]


@pytest.fixture
def inbox(place):
    for name in [*FILES, "README.md", "_SUCCESS", ".hidden/e.jsonl"]:
        locate(place).write(f"inbox/{name}", b'{"prompt": "%s"}\n' % name.encode())
    return f"{place}/inbox"


def test_a_folder_a_prefix_or_a_glob_stands_for_its_data_files(inbox, capsys):
    cases = {
        "": FILES,
        "/": FILES,
        "/a.jsonl": ["a.jsonl"],
        "/odd[1].jsonl": ["odd[1].jsonl"],
        "/*.jsonl": ["a.jsonl", "odd[1].jsonl"],
        "/[ab].*": ["a.jsonl", "b.csv.gz"],
        "/week/**/?.jsonl": ["week/1/c.jsonl", "week/d.jsonl"],
        "/*/*/*": ["week/1/c.jsonl"],
    }
    found = {ending: [uri.removeprefix(f"{inbox}/") for uri in list_files(inbox + ending)] for ending in cases}
    assert found == cases
    assert "such as README.md" in capsys.readouterr().err


def test_an_address_that_gives_no_data_says_so(inbox, place):
    with pytest.raises(InputError, match=r"No file matches .*/\*\.tsv"):
        list_files(f"{inbox}/*.tsv")
    locate(place).write("notes/a.txt", b"")
    with pytest.raises(InputError, match=r"holds no JSONL.* such as a\.txt"):
        list_files(f"{place}/notes")
    locate(place).write("inbox/out/manifest.json", b"{}")
    with pytest.raises(InputError, match="holds an artifact"):
        list_files(inbox)


def test_a_snapshot_keeps_the_bytes_and_the_names_whatever_happens_to_the_files(inbox, place):
    root, uris = locate(place), [f"{inbox}/week", "builtin://smoke/preferences.jsonl"]
    before = open_sources(uris)
    snapshot = freeze(before, root / "copies", root / "run", "prompts")
    root.write("inbox/week/d.jsonl", b'{"prompt": "changed"}\n')
    root.write("inbox/week/new.jsonl", b'{"prompt": "new"}\n')

    after = open_sources([snapshot])
    assert after == before
    [row] = read_rows(after[1], "prompts")
    assert (row.place, row.record["prompt"][0]["content"]) == ("d.jsonl, line 1", "week/d.jsonl")

    root.write(f"copies/{after[0].content[7:]}", b"torn")
    with pytest.raises(InputError, match=r"copy of .*c\.jsonl, is damaged"):
        open_sources([snapshot])[0].files()


def test_a_file_that_changes_while_it_is_frozen_stops_the_run(tmp_path):
    (tmp_path / "a.jsonl").write_text("one")
    sources = open_sources([str(tmp_path / "a.jsonl")])
    (tmp_path / "a.jsonl").write_text("two")
    with pytest.raises(RlhfError, match="changed while it was read"):
        freeze(sources, locate(str(tmp_path / "copies")), locate(str(tmp_path / "run")), "prompts")


def test_a_folder_that_is_linked_in_is_read_and_a_loop_ends(tmp_path):
    for folder in ("inbox/one", "elsewhere"):
        locate(str(tmp_path / folder)).write("a.jsonl", b"")
    (tmp_path / "inbox/two").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "inbox")
    expected = [f"{tmp_path}/inbox/{name}/a.jsonl" for name in ("one", "two")]
    assert list_files(f"{tmp_path}/inbox") == list_files(f"{tmp_path}/inbox/*/*.jsonl") == expected


def test_a_file_that_only_has_a_snapshots_ending_is_refused(tmp_path):
    (tmp_path / "a.snapshot").write_text("prompt\nhello")
    with pytest.raises(InputError, match="no run's snapshot at"):
        open_sources([str(tmp_path / "a.snapshot")])
