import collections
import fcntl
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kfp_rlhf.trainer.store import cache
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import digest
from tests.artifacts import model


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE", str(tmp_path / "cache"))


def downloads(proxy):
    keys = (request.path.rpartition("/")[2] for request in proxy.requests if request.method == "GET")
    return collections.Counter(key for key in keys if key in ("weights", "rows.csv"))


def test_the_processes_of_a_machine_download_a_file_once(proxy, s3):
    artifact = model(s3, "one")
    locate(s3).write("rows.csv", b"rows")
    program = f"""
from kfp_rlhf.trainer.store.artifact import Artifact, locate
print((Artifact.open("{artifact.uri}").fetch("model/") / "weights").read_text())
print((locate("{s3}").local(["rows.csv"]) / "rows.csv").read_text())
"""
    proxy.requests.clear()
    ranks = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [rank.communicate()[0] for rank in ranks] == ["one\nrows\n"] * 3
    assert downloads(proxy) == {"weights": 1, "rows.csv": 1}


def test_new_bytes_behind_an_old_key_are_downloaded(s3):
    for content in (b"one", b"two"):
        locate(s3).write("rows.csv", content)
        assert (locate(s3).local(["rows.csv"]) / "rows.csv").read_bytes() == content


def test_a_copy_that_was_damaged_in_the_cache_is_downloaded_again(s3):
    artifact = model(s3, "one")
    (artifact.fetch("model/") / "weights").write_text("two")
    assert (artifact.fetch("model/") / "weights").read_text() == "one"


def test_past_its_limit_the_cache_drops_what_was_unused_for_longest_and_never_what_is_in_use(monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_GB", "0.0000035")

    def write(name, path):
        path.parent.mkdir()
        path.write_bytes(bytes(1000))

    keys = {digest(name): name for name in ("in-use", "first", "second", "third")}

    def use(name, at, then_exit=True):
        folder = cache.filled(digest(name), {"file": 1000}, lambda name, path: path.stat().st_size == 1000, write)
        for file in folder.parent.rglob("*"):
            os.utime(file, (at, at))
        if then_exit:
            cache._held.pop(folder.parent).close()
        return sorted(keys[file.parents[1].name] for file in folder.parents[1].rglob("file"))

    use("in-use", at=1, then_exit=False)
    use("first", at=2)
    assert use("second", at=3) == ["first", "in-use", "second"]
    use("first", at=4)
    assert use("third", at=5) == ["first", "in-use", "third"]


def test_old_files_leave_an_entry_that_every_run_uses_unless_another_process_holds_it(monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_GB", "0")

    def write(name, path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"1")

    def use(*names):
        return cache.filled(digest("all"), dict.fromkeys(names, 1), lambda _, path: path.stat().st_size == 1, write)

    def next_run():
        cache._held.pop(folder.parent).close()
        del cache._asked_for[folder.parent]

    folder = use("old", "kept")
    next_run()
    with (folder.parent / "in-use.lock").open() as other:
        fcntl.flock(other, fcntl.LOCK_SH)
        assert len(list(use("kept", "new").iterdir())) == 3
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert sorted(file.name for file in use("newer").iterdir()) == ["kept", "new", "newer"]


def test_only_our_own_folders_are_swept_from_a_disk_that_has_others(tmp_path):
    theirs = [tmp_path / "cache" / name for name in ("scratch/alice/a", "scratch/kfp-rlhf-notes/b", "downloads/iso/c")]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("the only copy")
    program = """
import os
from kfp_rlhf.trainer.store import cache, scratch
cache.filled(f"{os.getpid():064}", {"a": 0}, lambda *_: False, lambda _, path: (path.parent.mkdir(), path.touch()))
print(scratch.scratch_folder(), flush=True)
os._exit(0)  # As if killed, so that its folder stays.
"""
    environment = os.environ | {"RLHF_CACHE_GB": "0"}
    left = [subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) for _ in range(2)]
    assert [Path(folder.strip()).exists() for folder in left] == [False, True]
    assert [[each.name for each in file.parent.iterdir()] for file in theirs] == [["a"], ["b"], ["c"]]


def test_making_room_spares_what_only_looks_like_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("RLHF_CACHE_GB", "0")
    names = ["sweep.lock", "iso/in-use.lock", "iso/files/a", f"{digest(1)}/in-use.lock", f"{digest(1)}/notes"]
    theirs = [tmp_path / "cache/downloads" / name for name in [*names, f"{digest(2)}/files/a"]]
    ours = tmp_path / "cache/downloads" / digest(3) / "in-use.lock"
    for file in [*theirs, ours]:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("the only copy")
    cache.filled(digest(4), {"a": 0}, lambda *_: False, lambda _, path: (path.parent.mkdir(), path.touch()))
    assert {file.read_text() for file in theirs} == {"the only copy"}
    assert not ours.parent.exists()
