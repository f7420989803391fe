"""Stands in for the scheduler and a node. A pod's command runs as a process of this machine, in no container.

It serves logs as a kubelet does, so the launcher reads them through the real API server.
"""

import contextlib
import http.server
import os
import re
import signal
import ssl
import subprocess
import sys
import threading
from base64 import b64decode
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from tests.cluster.client import ApiError
from tests.fork_server import READ_AT_IMPORT
from tests.s3_server import free_ports

# Of the tests' environment, a pod gets only what keeps it away from clouds and from the user's own settings,
# and what the fork server must share with it.
_GUARDS = (
    *("AWS_EC2_METADATA_DISABLED", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_DEFAULT_REGION"),
    *("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS"),
)


def now():
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def expand(text, variables):
    """As Kubernetes does: `$$` becomes `$`, and `$(NAME)` its value, if it has one."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: "$" if m[0] == "$$" else variables.get(m[1], m[0]), text)


def environment_of(pod, admin):
    variables = {}
    for entry in pod["spec"]["containers"][0].get("env", []):
        match entry.get("valueFrom"):
            case {"secretKeyRef": reference}:
                data = (admin.get("Secret", reference["name"]) or {}).get("data", {})
                if reference["key"] in data:
                    variables[entry["name"]] = b64decode(data[reference["key"]]).decode()
                elif not reference.get("optional"):
                    raise LookupError(f"couldn't find key {reference['key']} in Secret {reference['name']}")
            case {"fieldRef": {"fieldPath": path}}:
                variables[entry["name"]] = pod["metadata"]["labels"][
                    re.fullmatch(r"metadata.labels\['(.+)'\]", path)[1]
                ]
            case _:
                variables[entry["name"]] = expand(entry.get("value", ""), variables)
    return variables


class Pod:
    """A pod on the node. A test may play its fate through these methods, in place of a process."""

    def __init__(self, kubelet, manifest):
        self.kubelet, self.admin, self.manifest = kubelet, kubelet.admin, manifest
        self.name, self.container = manifest["metadata"]["name"], manifest["spec"]["containers"][0]
        self.folder = kubelet.folder / manifest["metadata"]["uid"]
        self.folder.mkdir(parents=True)
        self.lines = []  # Each with its time.
        self.process = self.reader = None
        self.bound = self.ended = self.terminating = False
        self.lingers = False  # When set, the pod stays after its deletion, as one does that is slow to stop.

    @property
    def environment(self):
        return environment_of(self.manifest, self.admin)

    @property
    def command(self):
        variables = self.environment
        return [expand(word, variables) for word in (*self.container["command"], *self.container.get("args", []))]

    @property
    def log(self):
        return "".join(f"{text}\n" for _, text in self.lines)

    def start(self):
        self._report("Running", {"running": {"startedAt": now()}})
        return self

    def print(self, *lines):
        self.lines.extend((datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z"), line) for line in lines)

    def exit(self, code, message="", reason=None):
        reason = reason or ("Error" if code else "Completed")
        state = {"terminated": {"exitCode": code, "reason": reason, "message": message, "finishedAt": now()}}
        if code and self.manifest["spec"]["restartPolicy"] == "OnFailure" and not self.terminating:
            self._report("Running", {"waiting": {"reason": "CrashLoopBackOff"}}, lastState=state, restartCount=1)
        else:
            self._report("Failed" if code else "Succeeded", state)
        self.ended = True

    def wait(self, reason, message):
        self._report("Pending", {"waiting": {"reason": reason, "message": message}})

    def unschedulable(self, message):
        self._set(
            conditions=[{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}]
        )

    def preempt(self):
        why = {"reason": "PreemptionByScheduler", "message": "preempting to accommodate a higher priority pod"}
        self._set(conditions=[{"type": "DisruptionTarget", "status": "True", **why}])
        self.admin.delete("Pod", self.name)

    def run(self):
        """Start the real command. Its termination message and the first node's address are moved to this machine."""
        try:
            variables, command = self.environment, self.command
        except LookupError as error:
            return self.wait("CreateContainerConfigError", str(error))
        message_file = self.folder / "termination-log"
        message_file.touch()
        moved = {self.container["terminationMessagePath"]: str(message_file)}
        variables = {name: moved.get(value, value) for name, value in variables.items()}
        variables |= {
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": self.kubelet.port_of(variables["PET_MASTER_ADDR"]),
        }
        image = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "RLHF_CACHE": str(self.folder / "cache"),
        }
        inherited = {name: text for name, text in os.environ.items() if name.startswith(_GUARDS + READ_AT_IMPORT)}
        self.start()
        self.process = subprocess.Popen(
            [sys.executable, *command[1:]] if command[0] == "python" else command,
            env=image | inherited | variables,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self.reader = threading.Thread(target=lambda: [self.print(line.rstrip("\n")) for line in self.process.stdout])
        self.reader.start()
        return None

    def step(self, deleted):
        if deleted and not self.terminating:
            self.terminating = True
            if self.process:
                self.process.terminate()
        if self.process and not self.ended and (code := self.process.poll()) is not None:
            self.reader.join(5)
            message = (self.folder / "termination-log").read_bytes()[-4096:].decode(errors="replace")
            self.ended = True
            self.exit(code if code >= 0 else 128 - code, message)
        if deleted and (self.ended or not self.process) and not self.lingers:
            self.admin.delete("Pod", self.name, gracePeriodSeconds=0, preconditions={"uid": self.folder.name})

    def stop(self):
        if self.process:
            self.process.terminate()  # torchrun passes it on to its workers.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
            self.process.send_signal(signal.SIGKILL)
            self.reader.join(5)
            self.process.stdout.close()

    def _report(self, phase, state, **more):
        if not self.bound:
            binding = {"metadata": {"name": self.name}, "target": {"name": self.kubelet.node}}
            self.admin.call("POST", self.admin.path("Pod", self.name, "binding"), json=binding)
            self.bound = True
        self._set(phase=phase, containerStatuses=[self._status(self.container, state) | more])

    def _status(self, container, state):
        return {"name": container["name"], "image": container["image"], "ready": False, "state": state}

    def _set(self, **status):
        self.admin.patch("Pod", self.name, {"metadata": {"uid": self.folder.name}, "status": status}, "status")


class Kubelet:
    def __init__(self, admin, folder):
        self.admin, self.folder, self.node = admin, folder, admin.namespace
        self.pods = {}  # Every pod that there has been, by UID.
        self.runs_commands = True  # Otherwise a pod stays Pending until the test moves it.
        self._ports = {}

    def port_of(self, master):
        return self._ports.setdefault(master, str(free_ports(1)[0]))

    def step(self):
        present = {pod["metadata"]["uid"]: pod for pod in self.admin.list("Pod") if _is_a_jobs(pod)}
        for uid, manifest in present.items():
            if uid not in self.pods:
                self.pods[uid] = Pod(self, manifest)
                if self.runs_commands:
                    self.pods[uid].run()
        for uid, pod in self.pods.items():
            if uid in present or not pod.terminating:
                with contextlib.suppress(ApiError):  # It went in the meantime.
                    pod.step(deleted=uid not in present or "deletionTimestamp" in present[uid]["metadata"])

    @contextlib.contextmanager
    def serving(self):
        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Logs)
        server.kubelet = self
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.admin.certificate, self.admin.certificate.with_suffix(".key"))
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
        }
        self.admin.create({"kind": "Node", "metadata": {"name": self.node}, "status": status})
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()
            for pod in self.pods.values():
                pod.stop()


def _is_a_jobs(pod):
    return any(owner["kind"].endswith("Job") for owner in pod["metadata"].get("ownerReferences", []))


class _Logs(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        """/containerLogs/NAMESPACE/POD/CONTAINER"""
        url = urlsplit(self.path)
        options, name = dict(parse_qsl(url.query)), url.path.split("/")[3]
        pod = [pod for pod in list(self.server.kubelet.pods.values()) if pod.name == name][-1]
        lines = [line for line in pod.lines if line[0][:19] >= options.get("sinceTime", "")[:19]]
        lines = lines[-int(options.get("tailLines", 0)) :]
        body = "".join(
            f"{time} {text}\n" if options.get("timestamps") else f"{text}\n" for time, text in lines
        ).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
