"""OpenAI-compatible endpoints on the loopback interface: a stand-in that a test steers, and llama.cpp's real server."""

import contextlib
import json
import os
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import requests

from tests.s3_server import find_program, free_ports

MODEL = "referee"
TRICKLE = object()


def says(verdict):
    return json.dumps({"reason": "So it is.", "verdict": verdict})


def prefers_good(material):
    a, b = ("good" in material[reply] for reply in ("reply_A", "reply_B"))
    return says("A=B" if a == b else "A>B" if a else "B>A")


class StandIn(ThreadingHTTPServer):
    """`answer` gets what is to be judged. It gives the content, or (status, headers, body), or TRICKLE."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.answers_the_probe, self.key = prefers_good, False, None
        self.bodies, self.headers, self.ended = [], [], threading.Event()
        self.settings = {"judge": self.url, "judge_model": MODEL}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.ended.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {}, json.dumps({"data": [{"id": MODEL}, {"id": "other"}]}))

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.headers.append(dict(self.headers))
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            return self.send(401, {}, f"Wrong key: {self.headers['Authorization']}")
        if self.path != "/v1/chat/completions" or body["model"] not in (MODEL, "other"):
            return self.send(404, {}, "Not found")
        material = json.loads(body["messages"][-1]["content"])
        is_probe = material["reply_A"] == "It is 4."
        server.bodies += [body] * (not is_probe)
        answer = says("A>B") if is_probe and not server.answers_the_probe else server.answer(material)
        if isinstance(answer, str):
            choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
            answer = 200, {}, json.dumps({"model": body["model"], "choices": [choice]})
        if answer is not TRICKLE:
            return self.send(*answer)
        with contextlib.suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 999999\r\n\r\n")
            while not server.ended.wait(0.02):
                self.wfile.write(b" ")
        return None

    def send(self, status, headers, body):
        with contextlib.suppress(OSError):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body.encode())}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def endpoint(monkeypatch):
    monkeypatch.setattr("kfp_rlhf.trainer.rewards.endpoint._BACK_OFF", lambda _: 0)
    with contextlib.closing(StandIn()) as server:
        yield server


@contextlib.contextmanager
def llama_cpp(folder, key, context):
    """Serves a model that writes the shortest answer which a grammar allows, and of the verdicts the first."""
    program, [port] = find_program("llama-server"), free_ports(1)
    _write_gguf(folder / "judge.gguf")
    options = {"model": folder / "judge.gguf", "alias": MODEL, "host": "127.0.0.1", "port": port, "api-key": key}
    options |= {"ctx-size": context, "parallel": 1, "threads": 1, "chat-template": "chatml"}
    command = [program, "--offline", *(str(word) for name, value in options.items() for word in (f"--{name}", value))]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env={"HOME": str(folder), "PATH": os.defpath})
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 60
        while not _is_up(address):
            assert process.poll() is None, (folder / "log").read_text()[-2000:]
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield address
    finally:
        process.kill()
        process.wait()


def _is_up(address):
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{address}/health", timeout=10).ok


def _write_gguf(path):
    """A Llama over bytes, whose blocks add nothing and whose logits never change."""
    import gguf

    controls = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    tokens, width = [*controls, *(f"<0x{byte:02X}>" for byte in range(256))], 32
    head = np.zeros((len(tokens), width), np.float32)
    for rank, character in enumerate('>A,:{}"', start=1):
        head[len(controls) + ord(character)] = rank / width
    head[controls.index("<|im_end|>")] = head[controls.index("</s>")] = 0.5 / width

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 4, *[gguf.TokenType.BYTE] * 256])
    tensors = {"token_embd": np.ones_like(head), "output": head}
    tensors |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(width, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = np.zeros((width, width), np.float32)
    for name, values in tensors.items():
        writer.add_tensor(f"{name}.weight", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
