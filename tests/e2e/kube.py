"""The cluster under test, through kubectl, and `rlhf` as a user starts it."""

import json
import os
import subprocess
import sys
import time

import pytest

KUBECONFIG = os.environ.get("E2E_KUBECONFIG")
JOBS = {"pytorchjob": "pytorchjobs.kubeflow.org", "trainjob": "trainjobs.trainer.kubeflow.org"}
PATIENCE = float(os.environ.get("E2E_PATIENCE", 1200))


def until(probe, what):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, f"Waited {PATIENCE:g} s for {what}."
        time.sleep(2)
    return value


class Namespace:
    def __init__(self, name):
        self.name = name
        self.command = ["kubectl", "--kubeconfig", KUBECONFIG, "--namespace", name]

    def kubectl(self, *arguments, text=None):
        done = subprocess.run([*self.command, *map(str, arguments)], input=text, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, thing, *arguments):
        return json.loads(self.kubectl("create", "--filename=-", "--output=json", *arguments, text=json.dumps(thing)))

    def get(self, kind, name):
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "--output=json") or "null")

    def list(self, kind, selector):
        return json.loads(self.kubectl("get", kind, "--selector", selector, "--output=json"))["items"]

    def served(self):
        return self.kubectl("api-resources", "--output=name").split()

    def require(self, resource, what):
        if resource not in self.served():
            pytest.skip(f"the cluster lacks {what}: it has no {resource}")

    def kubeconfig_of(self, account, path):
        config = json.loads(self.kubectl("config", "view", "--minify", "--flatten", "--output=json"))
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", account).strip()}
        config["contexts"][0]["context"]["namespace"] = self.name
        path.write_text(json.dumps(config))
        return path


class Command:
    """`rlhf`, in the background."""

    def __init__(self, folder, arguments, kubeconfig):
        folder.mkdir()
        self.files = folder / "out", folder / "err"
        with self.files[0].open("w") as out, self.files[1].open("w") as err:
            command = [sys.executable, "-m", "kfp_rlhf.pipelines", *map(str, arguments)]
            self.process = subprocess.Popen(
                command, stdout=out, stderr=err, env=os.environ | {"KUBECONFIG": str(kubeconfig)}
            )

    @property
    def err(self):
        return self.files[1].read_text()

    def said(self, pattern):
        """Waits for a compiled pattern in what it says, and gives the match."""

        def find():
            has_ended, found = self.process.poll() is not None, pattern.search(self.err)
            assert found or not has_ended, self.err
            return found

        return until(find, pattern.pattern)

    def wait(self):
        return self.process.wait(3 * PATIENCE)

    def output(self):
        assert self.wait() == 0, self.err
        return self.files[0].read_text()
