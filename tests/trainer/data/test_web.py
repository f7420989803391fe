"""Downloads from a server on this machine that misbehaves."""

import contextlib
import gzip
import itertools
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time

import pytest

from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.web import download
from kfp_rlhf.trainer.errors import InputError, RlhfError

BODY = b"".join(b'{"prompt": "Question %d"}\n' % number for number in range(100))
OK = b"HTTP/1.1 200 OK\r\n"
WHOLE = OK + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY
UNSIZED, GZIPPED = OK + b"\r\n", OK + b"Content-Encoding: gzip\r\n"
REDIRECT = b"HTTP/1.1 302 Found\r\nLocation: /b\r\nConnection: close\r\n\r\n"


def chunked(head, body, end=b"0\r\n\r\n"):
    return head + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n" % (len(body), body) + end


def silence(connection):
    connection.recv(1)


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def endless(start, piece, pause=0):
    def answer(connection):
        connection.sendall(start)
        while True:
            connection.sendall(piece)
            time.sleep(pause)

    return answer


@pytest.fixture
def serve(monkeypatch):
    """Gives the address of a server that has these answers in turn, and then repeats the last."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def serve(*answers, scheme="http"):
        turns = itertools.chain(answers, itertools.repeat(answers[-1]))

        def handle(connection, *_):
            answer = next(turns)
            serve.requests += 1
            with contextlib.suppress(OSError):
                connection.recv(1 << 16)
                answer(connection) if callable(answer) else connection.sendall(answer)

        server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), handle))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return f"{scheme}://127.0.0.1:{server.server_address[1]}/a?code=secret"

    serve.requests = 0
    with contextlib.ExitStack() as stack:
        yield serve


OUTAGES = {
    "cut short": WHOLE[:-26],
    "cut between chunks": chunked(OK, BODY[:26], end=b""),
    "cut with no length": UNSIZED + BODY[:26],
    "cut in its headers": OK + b"Content-Ty",
    "gzip cut short": chunked(GZIPPED, gzip.compress(BODY)[:-30]),
    "a part": b"HTTP/1.1 206 Partial Content\r\nContent-Length: 26\r\n\r\n" + BODY[:26],
    "busy": b"HTTP/1.1 503 Busy\r\n\r\n",
    "closed": b"",
    "reset": reset,
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_that_passes_gives_the_whole_file(serve, tmp_path, monkeypatch, outage):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "30")
    assert download(serve(OUTAGES[outage], WHOLE), tmp_path / "a").read_bytes() == BODY


@pytest.mark.parametrize(
    "answer",
    [UNSIZED + BODY, chunked(OK, BODY), chunked(GZIPPED, gzip.compress(BODY))],
    ids=["no length", "chunks", "gzip"],
)
def test_a_body_is_the_same_however_it_is_sent(serve, tmp_path, answer):
    assert download(serve(answer), tmp_path / "a").read_bytes() == BODY


@pytest.mark.parametrize("answer", [b"", reset], ids=["closed", "reset"])
def test_a_connection_that_breaks_while_tls_starts_is_an_outage(serve, tmp_path, answer):
    with pytest.raises(RlhfError, match="the connection failed") as failure:
        download(serve(answer, scheme="https"), tmp_path / "a")
    assert failure.value.exit_code == 1


def test_a_server_that_does_not_speak_tls_is_bad_input(serve, tmp_path):
    with pytest.raises(InputError, match="no trusted TLS connection"):
        download(serve(WHOLE, scheme="https"), tmp_path / "a")


STALLS = {
    "silent": silence,
    "a trickle of headers": endless(OK + b"Note: ", b"x", 0.1),
    "a trickle of data": endless(OK + b"Content-Length: 999999\r\n\r\n", b"x", 0.1),
}


@pytest.mark.parametrize("stall", STALLS)
@pytest.mark.slow
def test_one_stalled_request_uses_up_the_time_allowed_for_an_outage(serve, tmp_path, monkeypatch, stall):
    monkeypatch.setenv("RLHF_OUTAGE_SECONDS", "1")
    with pytest.raises(RlhfError, match=r"slower than the limit of 1,024|Timeout") as failure:
        download(serve(STALLS[stall]), tmp_path / "a")
    assert (failure.value.exit_code, serve.requests) == (1, 1)
    assert "secret" not in str(failure.value)


def test_a_download_with_no_end_stops_at_the_limit(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "DOWNLOAD_SIZE", 1 << 20)
    with pytest.raises(InputError, match="larger than the limit"):
        download(serve(endless(UNSIZED, BODY)), tmp_path / "a")
    assert (tmp_path / "a").stat().st_size <= 1 << 20


@pytest.mark.parametrize("status", [b"204 No Content", b"304 Not Modified", b"302 Found"])
def test_an_answer_that_is_not_the_file_is_refused(serve, tmp_path, status):
    with pytest.raises(InputError, match=status.decode()):
        download(serve(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status), tmp_path / "a")


CAPPED = """
import pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from kfp_rlhf.trainer import InputError
from kfp_rlhf.trainer.data.web import download
try:
    print(download(sys.argv[1], pathlib.Path(sys.argv[2])).stat().st_size, "bytes")
except InputError as error:
    print(error)
"""
LIMITS = {
    "size": ([OK + b"Content-Length: %d\r\n\r\n" % ((16 << 30) + 1)], "larger than the limit of 16 GiB"),
    "unpacked": ([chunked(GZIPPED, gzip.compress(b" " * 10**6) * 10_000)], "unpacks to more than the limit"),
    "31 redirects": ([REDIRECT] * 31 + [WHOLE], "redirects more often than the limit of 30"),
    "30 redirects": ([REDIRECT] * 30 + [WHOLE], f"{len(BODY)} bytes"),
    "a redirect with no end": ([endless(REDIRECT, BODY * 100), WHOLE], f"{len(BODY)} bytes"),
}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux caps memory.")
@pytest.mark.parametrize("case", LIMITS)
def test_a_download_keeps_to_its_limits_under_caps_on_memory_disk_and_time(serve, tmp_path, case):
    answers, expected = LIMITS[case]
    command = [sys.executable, "-c", CAPPED, serve(*answers), tmp_path / "a"]
    assert expected in subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
