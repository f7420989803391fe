import bz2
import collections
import datetime
import json
import os
import subprocess
import sys

import pytest

from kfp_rlhf.trainer.data import listing
from kfp_rlhf.trainer.data.clean import read_rows
from kfp_rlhf.trainer.data.listing import list_files
from kfp_rlhf.trainer.data.snapshot import freeze, open_sources
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.location import in_parallel, locate
from kfp_rlhf.trainer.store.s3 import server
from tests.proxy import refusal

FILES = ["a.jsonl", "b.csv.gz", "odd[1].jsonl", "week/1/c.jsonl", "week/d.jsonl"]


def uris(address):
    return [file.uri for file in list_files(str(address))]


def prompts(sources):
    return [row.record["prompt"][0]["content"] for row in read_rows(sources, "prompts")]


def line(prompt):
    return json.dumps({"prompt": prompt}).encode() + b"\n"


@pytest.fixture
def inbox(place):
    for name in [*FILES, "README.md", "_SUCCESS", ".hidden/e.jsonl"]:
        locate(place).write(f"inbox/{name}", b'{"prompt": "%s"}\n' % name.encode())
    return f"{place}/inbox"


def test_a_folder_a_prefix_or_a_glob_stands_for_its_data_files(inbox, capfd):
    cases = {
        "": FILES,
        "/": FILES,
        "/a.jsonl": ["a.jsonl"],
        "/odd[1].jsonl": ["odd[1].jsonl"],
        "/*.jsonl": ["a.jsonl", "odd[1].jsonl"],
        "/[ab].*": ["a.jsonl", "b.csv.gz"],
        "/week/**/?.jsonl": ["week/1/c.jsonl", "week/d.jsonl"],
        "/*/*/*": ["week/1/c.jsonl"],
        "/*": ["a.jsonl", "b.csv.gz", "odd[1].jsonl"],
        "/.h*/*": [".hidden/e.jsonl"],
    }
    found = {ending: [uri.removeprefix(f"{inbox}/") for uri in uris(inbox + ending)] for ending in cases}
    assert found == cases
    assert "not data: README.md, _SUCCESS, .hidden" in capfd.readouterr().err


def test_an_address_that_gives_no_data_says_so(inbox, place):
    with pytest.raises(InputError, match=r"No file matches .*/\*\.tsv"):
        list_files(f"{inbox}/*.tsv")
    locate(place).write("notes/a.md", b"")
    with pytest.raises(InputError, match=r"holds no data file, only a\.md"):
        list_files(f"{place}/notes")
    locate(place).write("inbox/out/manifest.json", b"{}")
    with pytest.raises(InputError, match="holds an artifact"):
        list_files(inbox)


def test_a_snapshot_keeps_the_bytes_and_the_names_whatever_happens_to_the_files(inbox, place):
    root = locate(place)
    root.write("inbox/week/test.jsonl", line("held out"))
    before = open_sources([f"{inbox}/week", "builtin://smoke/preferences.jsonl"])
    snapshot = freeze(before, root / "copies", root / "run", "prompts")
    root.write("inbox/week/d.jsonl", b'{"prompt": "changed"}\n')
    root.write("inbox/week/new.jsonl", b'{"prompt": "new"}\n')

    after = open_sources([snapshot])
    assert after == before
    assert [source.is_test_split for source in after] == [False, False, True, False]
    [row] = read_rows(after[1], "prompts")
    assert (row.place, row.record["prompt"][0]["content"]) == ("d.jsonl, line 1", "week/d.jsonl")

    root.write(f"copies/{after[0].content[7:71]}", b"torn")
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
    assert uris(f"{tmp_path}/inbox") == uris(f"{tmp_path}/inbox/*/*.jsonl") == expected


def test_a_file_that_only_has_a_snapshots_ending_is_refused(tmp_path):
    (tmp_path / "a.snapshot").write_text("prompt\nhello")
    with pytest.raises(InputError, match="no run's snapshot at"):
        open_sources([str(tmp_path / "a.snapshot")])


def test_data_is_read_whatever_its_ending_and_only_what_is_plainly_no_data_is_left_out(tmp_path):
    data = ["license.csv", "log.jsonl.1", "part-00000", "readme-feedback.jsonl", "week.jsonl.bz2", "week.txt"]
    others = [".part-00000.crc", "a.jsonl.bak", "a.jsonl~", "dataset_info.json", "load.py"]
    others += ["dataset.yaml", "a.yml", "index.html", "guide.docx"]
    for name in data + others:
        content = f"prompt\n{name}".encode() if name.endswith(".csv") else line(name)
        (tmp_path / name).write_bytes(bz2.compress(content) if name.endswith(".bz2") else content)
    assert prompts(open_sources([str(tmp_path)])) == data


def test_a_log_or_a_note_is_read_only_if_it_holds_json_rows(place):
    data = ["app.log", "app.log.1.bz2", "notes-00000"]
    for name in data:
        locate(place).write(f"in/{name}", bz2.compress(line(name)) if name.endswith(".bz2") else line(name))
    for name in ["LICENSE", "README", "LICENSE-APACHE", "README_zh.txt", "THIRD_PARTY_NOTICES.txt", "export.log"]:
        locate(place).write(f"in/{name}", b"[2026-01-01] Some words.\n")
    assert prompts(open_sources([f"{place}/in"])) == data


@pytest.mark.parametrize("content", [b"ARROW1\0\0", b"What is this?\n", b"Why?,Because.\n", b"One\nTwo\nThree\n"])
def test_a_file_that_may_be_data_and_cannot_be_read_is_an_error(tmp_path, content):
    (tmp_path / "a.jsonl").write_bytes(line("a"))
    (tmp_path / "new").write_bytes(content)
    with pytest.raises(InputError, match=r"^new.* If .*/new is not data"):
        prompts(open_sources([str(tmp_path)]))


def test_a_folder_that_cannot_be_listed_is_an_error_only_where_it_could_hold_a_source(tmp_path, monkeypatch):
    for name in ("a.jsonl", "locked/b.jsonl"):
        locate(str(tmp_path)).write(name, b"")
    scandir = os.scandir

    def refusing(path):  # Permissions do not bind root.
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        assert uris(tmp_path / "*.jsonl") == [f"{tmp_path}/a.jsonl"]
        for address in (tmp_path, tmp_path / "*/*.jsonl"):
            with pytest.raises(InputError, match=r"Cannot list .*locked: Permission denied"):
                list_files(str(address))


def test_keys_that_cannot_be_paths_are_each_read(proxy):
    """Amazon takes all of these keys. The servers that run here do not, so the proxy answers for one."""
    keys = ["in", "in/../up.jsonl", "in/./here.jsonl", "in//a.jsonl", "in/a", "in/a.jsonl", "in/a/b", "in/c/", "/in/d"]

    def serve(request):
        path, _, query = request.path.partition("?")
        if not query:
            key = path.removeprefix("/tests/")
            return (200, line(key)) if key in keys else refusal(404, "NoSuchKey")
        prefix = dict(pair.split("=") for pair in query.split("&"))["prefix"]
        item = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        items = "".join(item.format(key, len(line(key))) for key in sorted(keys) if key.startswith(prefix))
        return 200, f"<ListBucketResult>{items}</ListBucketResult>".encode()

    def add_version(parsed, **_):  # The proxy's own answers have no headers.
        parsed.update(ETag="1", LastModified=datetime.datetime(2026, 1, 1))

    proxy.fault = serve
    server().client.meta.events.register("after-call.s3.HeadObject", add_version)
    cases = {"in": keys[:-1], "in/": keys[1:-1], "in//a.jsonl": keys[3:4], "/in": keys[-1:], "": sorted(keys)}
    cases["in/a*.jsonl"] = ["in//a.jsonl", "in/a.jsonl"]
    cases["in/**/*p.jsonl"] = ["in/../up.jsonl"]
    assert {address: prompts(open_sources([f"s3://tests/{address}"])) for address in cases} == cases


def test_requests_grow_with_the_files_and_open_files_do_not(s3, proxy):
    names = [f"{number:03}" for number in range(80)]
    in_parallel(lambda name: locate(s3).write(f"in/{name}", line(name)), names)
    program = f"""
import resource
from kfp_rlhf.trainer.data.clean import read_rows
from kfp_rlhf.trainer.data.snapshot import freeze, locate, open_sources
from kfp_rlhf.trainer.store import cache
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
make_room, cache._make_room = cache._make_room, lambda *given: (print("swept"), make_room(*given))
snapshot = freeze(open_sources(["{s3}/in"]), locate("{s3}/copies"), locate("{s3}/run"), "prompts")
print(*(row.record["prompt"][0]["content"] for row in read_rows(open_sources([snapshot]), "prompts")))
"""
    proxy.requests.clear()
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["swept"] * 2 + names
    requests = collections.Counter(request.method for request in proxy.requests)
    assert requests["PUT"] == 81
    assert requests["GET"] + requests["HEAD"] <= 2 * 80 + 7


def test_only_a_new_file_under_a_prefix_is_downloaded_and_stored(s3, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path))
    root = locate(s3)

    def downloads(*new):
        for name in new:
            root.write(f"in/{name}", line(name))
        proxy.requests.clear()
        snapshot = freeze(open_sources([f"{s3}/in/"]), root / "copies", root / "run", "prompts")
        assert prompts(open_sources([snapshot])) == sorted((root / "in").names())
        paths = [request.path for request in proxy.requests if request.method == "GET" and "?" not in request.path]
        return [sum(folder in path for path in paths) for folder in ("/in/", "/copies/")]

    assert [downloads("b", "c", "d"), downloads("a"), downloads()] == [[3, 3], [1, 1], [0, 0]]
    assert len(list(tmp_path.glob("downloads/*/files/*"))) == 8


def test_too_many_files_in_a_bucket_are_refused_before_all_are_listed(proxy, monkeypatch):
    def endless(request):
        item = "<Contents><Key>in/{}</Key><Size>1</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
        items = "".join(item.format(f"{len(proxy.requests)}-{number}") for number in range(10))
        more = "<IsTruncated>true</IsTruncated><NextContinuationToken>next</NextContinuationToken>"
        return 200, f"<ListBucketResult>{items}{more}</ListBucketResult>".encode()

    monkeypatch.setattr(listing, "MOST_FILES", 25)
    proxy.fault = endless
    with pytest.raises(InputError, match="more than 25 files in s3://tests/in"):
        open_sources(["s3://tests/in"])
    assert ["continuation-token=next" in request.path for request in proxy.requests] == [False, True, True]


@pytest.mark.slow
def test_a_million_files_are_refused_in_little_memory_and_time(tmp_path):
    for folder in ("files", "links"):
        (tmp_path / folder).mkdir()
    for number in range(1000):
        (tmp_path / f"files/{number}").touch()
        (tmp_path / f"links/{number}").symlink_to(tmp_path / "files")
    program = f"""
import resource
from kfp_rlhf.trainer.data.snapshot import open_sources
resource.setrlimit(resource.RLIMIT_DATA, (200 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
open_sources(["{tmp_path}/links"])
"""
    assert (
        "more than 100,000 files"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_the_limit_on_files_holds_for_a_settings_sources_together(inbox, monkeypatch):
    monkeypatch.setattr(listing, "MOST_FILES", 2)
    assert len(open_sources([f"{inbox}/week"])) == 2
    with pytest.raises(InputError, match="more than 2 files"):
        open_sources([f"{inbox}/week", f"{inbox}/a.jsonl"])
