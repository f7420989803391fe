"""Servers that differ from Amazon's, or are as strict. Each is a real one, behind a proxy that gives it the oddity."""

import base64
import hashlib
import os
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kfp_rlhf.components.release.rollback import rollback
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.registry import Registry
from tests.artifacts import evaluation, folder_with, model, output
from tests.proxy import Proxy, refusal
from tests.s3_server import READER, minio

BIG = os.urandom(17 * 2**20)  # Three parts.
UNMET = refusal(412, "PreconditionFailed")
NOT_IMPLEMENTED = refusal(501, "NotImplemented")


def refuses_quotes(request):
    """As some releases of Ceph's gateway do with a write. This one does it with reads and copies too."""
    etags = (request.headers.get(name, "") for name in ("If-Match", "x-amz-copy-source-if-match"))
    return UNMET if any('"' in etag for etag in etags) else None


def wants_quotes(otherwise):
    return lambda request: None if '"' in request.headers.get("If-Match", '"') else otherwise


def is_part_copy(request):
    return "partNumber" in request.path and "x-amz-copy-source" in request.headers


def carries_bytes(request):
    return request.method == "PUT" and "x-amz-copy-source" not in request.headers


def checksums(request):
    names = map(str.lower, request.headers)
    return {name for name in names if name in ("content-md5", "x-amz-trailer") or name.startswith("x-amz-checksum-")}


def publish_big(root):
    folder = folder_with("model/small", "small")
    (folder / "model" / "big").write_bytes(BIG)
    made = output(root, "sft", "big")
    with made.claimed():
        made.publish(folder, {})
    assert made.location.names() == ["manifest.json", "metrics.json", "model/big", "model/small"]
    assert (made.location.read("model/big") == BIG, made.location.read("model/small")) == (True, b"small")
    return made.location


def promote(root, name):
    return Registry(locate(root)).promote(evaluation(root, model(root, name)), str)


ETAG_RULES = {
    "refuses quotes": refuses_quotes,
    "wants quotes": wants_quotes(UNMET),
    "takes a bare one for a bad request": wants_quotes(refusal(400, "InvalidArgument")),
    "ignores a bare one": wants_quotes({"If-Match"}),
}


@pytest.mark.parametrize("rule", ETAG_RULES)
def test_racing_promotions_have_one_winner_however_the_server_wants_an_etag(proxy, s3, rule):
    proxy.fault = ETAG_RULES[rule]
    assert [promote(s3, name).version for name in ("first", "second")] == [1, 2]
    racers = [(Registry(locate(s3)), evaluation(s3, model(s3, f"racer-{number}"))) for number in range(4)]
    together, met = threading.Barrier(len(racers), timeout=60), threading.Event()

    def all_read_before_any_writes(request):
        fault = ETAG_RULES[rule](request)
        if request.method == "PUT" and request.path.endswith("production.json") and not (fault or met.is_set()):
            together.wait()
            met.set()
        return fault

    proxy.fault = all_read_before_any_writes
    with ThreadPoolExecutor(len(racers)) as pool:
        [winner] = filter(None, pool.map(lambda racer: racer[0].promote(racer[1], str), racers))
    # A write that a later one replaced would not show in the history.
    writes = [each for each in proxy.requests if each.method == "PUT" and each.path.endswith("production.json")]
    assert {"If-Match"} not in map(ETAG_RULES[rule], writes)
    assert (met.is_set(), winner.version, Registry(locate(s3)).production) == (True, 3, winner)
    assert rollback(locate(s3)).entry.artifact.endswith("/second")


def test_a_large_file_is_published_and_fetched_where_quotes_are_refused(proxy, s3):
    proxy.fault = refuses_quotes
    assert (publish_big(s3).local(["model/big"]) / "model/big").read_bytes() == BIG


def test_a_large_file_that_changes_while_it_is_read_is_named(proxy, s3, s3_server):
    locate(s3).write("big", BIG)

    def replace_it(request):
        if not request.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            s3_server.client().put_object(Bucket="tests", Key=f"{locate(s3).prefix}big", Body=BIG[::-1])

    proxy.fault = replace_it
    with pytest.raises(RlhfError, match="big changed while it was read"):
        locate(s3).local(["big"])


NO_PART_COPY = {"501": NOT_IMPLEMENTED, "400": refusal(400, "InvalidArgument"), "an empty part": (200, b"")}


@pytest.mark.parametrize("answer", NO_PART_COPY)
def test_a_large_file_is_published_without_upload_part_copy(proxy, s3, s3_server, answer):
    proxy.fault = lambda request: NO_PART_COPY[answer] if is_part_copy(request) else None
    prefix = publish_big(s3).prefix
    assert any(map(is_part_copy, proxy.requests))
    unfinished = s3_server.client().list_multipart_uploads(Bucket="tests").get("Uploads", [])
    assert not [upload for upload in unfinished if prefix in upload["Key"]]


@pytest.mark.parametrize("size", [5, len(BIG)])
def test_a_move_where_the_server_copies_nothing_is_whole_though_its_read_breaks(proxy, s3, monkeypatch, size):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "60")
    locate(s3).write("source", BIG[:size])
    reads = ["cut"]

    def fault(request):
        if "x-amz-copy-source" in request.headers:
            return NOT_IMPLEMENTED
        return reads.pop() if request.method == "GET" and reads else None

    proxy.fault = fault
    locate(s3).move("source", "target")
    locate(s3).move("absent", "target")
    assert (reads, locate(s3).read("target") == BIG[:size]) == ([], True)


def test_a_server_that_can_copy_does_so_even_after_it_was_busy(proxy, s3, monkeypatch):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "60")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    locate(s3).write("source", BIG)
    proxy.requests.clear()
    faults = ["busy"]
    proxy.fault = lambda request: faults.pop() if is_part_copy(request) and faults else None
    locate(s3).move("source", "target")
    assert (faults, any(map(carries_bytes, proxy.requests))) == ([], False)
    assert locate(s3).read("target") == BIG


UNSAFE = {
    "ignores both": (lambda request: {"If-Match", "If-None-Match"}, "ignores If-None-Match"),
    "ignores If-None-Match": (lambda request: {"If-None-Match"}, "ignores If-None-Match"),
    "ignores If-Match": (lambda request: {"If-Match"}, "ignores If-Match"),
    "refuses quotes and ignores the rest": (
        lambda request: refuses_quotes(request) or {"If-Match"},
        "ignores If-Match",
    ),
    "refuses If-Match": (lambda request: UNMET if "If-Match" in request.headers else None, "refuses every If-Match"),
    "refuses If-None-Match": (
        lambda request: UNMET if "If-None-Match" in request.headers else None,
        "refuses every If-None-Match",
    ),
    "lacks If-Match": (lambda request: NOT_IMPLEMENTED if "If-Match" in request.headers else None, "lacks a feature"),
}


@pytest.mark.parametrize("oddity", UNSAFE)
def test_a_check_refuses_a_store_without_conditional_writes(proxy, s3, rlhf, oddity):
    proxy.fault, words = UNSAFE[oddity]
    ended = rlhf("check", "smoke", "--root", s3)
    assert ended.code == 2
    assert all(each in ended.err for each in (s3, words, "conditional writes"))
    assert locate(s3).names() == []


@pytest.mark.parametrize("rule", ETAG_RULES)
def test_a_check_passes_a_store_with_conditional_writes_and_leaves_nothing(proxy, s3, rlhf, rule):
    proxy.fault = ETAG_RULES[rule]
    assert (rlhf("check", "smoke", "--root", s3).code, locate(s3).names()) == (0, [])


def test_a_run_on_a_store_without_conditional_writes_ends_before_its_first_stage(proxy, s3, rlhf):
    proxy.fault, words = UNSAFE["ignores If-Match"]
    ended = rlhf("run", "smoke", "--root", s3)
    assert (ended.code, words in ended.err) == (2, True)
    assert {name.partition("/")[0] for name in locate(s3).names()} <= {"runs"}


@pytest.mark.parametrize("oddity", ["ignores both", "ignores If-Match", "refuses If-Match"])
def test_production_does_not_change_on_a_store_without_conditional_writes(proxy, s3, rlhf, oddity):
    promote(s3, "first")
    promote(s3, "second")
    third = evaluation(s3, model(s3, "third"), baseline=model(s3, "second"))
    before = locate(s3).files()
    proxy.fault, words = UNSAFE[oddity]
    for command in (["promote", "--evaluation", third.uri], ["rollback"]):
        ended = rlhf(*command, "--root", s3)
        assert (ended.code, words in ended.err) == (2, True)
    assert locate(s3).files() == before


def test_keys_that_only_read_are_told_that_they_cannot_write(s3, s3_server, monkeypatch):
    judged = evaluation(s3, model(s3, "first"))
    for name, value in s3_server.environment(READER).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=r"Cannot write .*AccessDenied"):
        Registry(locate(s3)).promote(judged, str)


@pytest.fixture(scope="module")
def locking_server(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as server:
        rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
        server.client().create_bucket(Bucket="locked", ObjectLockEnabledForBucket=True)
        server.client().put_object_lock_configuration(
            Bucket="locked", ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
        )
        yield server


@pytest.fixture
def locked(locking_server, monkeypatch):
    """A prefix under MinIO's Object Lock, with Amazon's demand for a checksum on top."""
    demand = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put requests with Object Lock parameters"
    proxy = Proxy(locking_server.endpoint)
    proxy.fault = lambda request: (
        refusal(400, "InvalidRequest", demand) if carries_bytes(request) and not checksums(request) else None
    )
    for name, value in {**locking_server.environment(), "AWS_ENDPOINT_URL": proxy.endpoint}.items():
        monkeypatch.setenv(name, value)
    yield f"s3://locked/{uuid.uuid4().hex}"
    proxy.go_away()


@pytest.mark.slow
@pytest.mark.parametrize("setting", [None, "when_supported"])
def test_a_bucket_with_object_lock_takes_artifacts_and_promotions(locked, monkeypatch, setting):
    if setting:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", setting)
    location = publish_big(locked)
    location.delete(location.names())
    publish_big(locked)  # Over the markers of deleted files.
    assert [promote(locked, name).version for name in ("first", "second")] == [1, 2]
    assert rollback(locate(locked)).entry.version == 3


@pytest.mark.slow
def test_a_bucket_with_object_lock_names_the_setting_that_turned_checksums_off(locked, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    (tmp_path / "big").write_bytes(BIG)
    for attempt in (lambda place: place.write("a", b""), lambda place: place.upload("a", tmp_path / "big")):
        with pytest.raises(InputError, match=r"Object Lock.*AWS_REQUEST_CHECKSUM_CALCULATION"):
            attempt(locate(locked))


@pytest.mark.parametrize(
    ("variable", "profile", "sent"),
    [
        (None, None, {"content-md5"}),
        ("", None, {"content-md5"}),
        ("when_supported", None, {"x-amz-checksum-crc32"}),
        (None, "when_supported", {"x-amz-checksum-crc32"}),
        ("WHEN_REQUIRED", "when_supported", set()),
    ],
)
def test_every_write_carries_an_md5_and_no_crc_unless_the_user_chose(
    proxy, s3, monkeypatch, tmp_path, variable, profile, sent
):
    if variable is not None:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", variable)
    if profile:
        (tmp_path / "config").write_text(f"[default]\nrequest_checksum_calculation = {profile}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    proxy.fault = lambda request: NOT_IMPLEMENTED if is_part_copy(request) else None
    publish_big(s3)
    assert {frozenset(checksums(each)) for each in proxy.requests if carries_bytes(each)} == {frozenset(sent)}


def test_the_users_choice_to_validate_reads_is_honoured(proxy, s3, monkeypatch):
    locate(s3).read("a")
    monkeypatch.setenv("AWS_RESPONSE_CHECKSUM_VALIDATION", "when_supported")
    locate(s3).read("a")
    assert [each.headers["x-amz-checksum-mode"] for each in proxy.requests] == [None, "ENABLED"]


def test_a_misspelt_choice_of_checksums_is_refused(s3, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "always")
    with pytest.raises(InputError, match=r"request_checksum_calculation.*always"):
        locate(s3).write("a", b"")


def test_a_write_that_arrived_damaged_is_sent_again(proxy, s3, monkeypatch):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "60")
    faults = [refusal(400, "BadDigest")]
    proxy.fault = lambda request: faults.pop() if faults else None
    locate(s3).write("a", b"whole")
    md5 = base64.b64encode(hashlib.md5(b"whole").digest()).decode()
    assert [each.headers["Content-MD5"] for each in proxy.requests] == [md5, md5]
    assert locate(s3).read("a") == b"whole"


def test_a_directory_bucket_gets_no_md5(proxy):
    session = (
        b"<CreateSessionResult><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
        b"<SessionToken>c</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials></CreateSessionResult>"
    )
    proxy.fault = lambda request: (200, session if request.method == "GET" else b"")
    locate("s3://fast--use1-az4--x-s3/root").write("a", b"")
    assert ["content-md5" in checksums(each) for each in proxy.requests if each.method == "PUT"] == [False]


def test_a_swap_says_whether_it_was_made(place):
    location = locate(place)
    steps = [(None, b"one"), (None, b"two"), (b"one", b"three"), (b"one", b"four")]
    assert [location.swap("file", expected, content) for expected, content in steps] == [True, False, True, False]
    assert location.read("file") == b"three"
