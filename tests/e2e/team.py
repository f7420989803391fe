"""What one test has to itself: a name, a root, a Secret, and a label on its jobs."""

import contextlib
import itertools
import json
import os
import uuid

from kfp_rlhf.trainer.store.location import locate
from tests.e2e.kube import JOBS, KUBECONFIG, Command, until

_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


class Team(contextlib.ExitStack):
    def __init__(self, namespace, folder):
        super().__init__()
        self.namespace, self.folder, self.name = namespace, folder, f"e2e-{uuid.uuid4().hex[:8]}"
        self.root, self.selector = f"{os.environ['E2E_ROOT'].rstrip('/')}/{self.name}", f"e2e={self.name}"
        self._kinds = ",".join(set(JOBS.values()) & set(namespace.served()))
        self._commands, self._outputs = itertools.count(), set()
        label = {"metadata": {"labels": {"e2e": self.name}}}
        # The settings that put a stage on this cluster.
        self.placement = {"s3_secret": self.name, "patch": label, "pod_patch": label, "env": {"OMP_NUM_THREADS": 1}}
        self.placement |= _given(image="E2E_TRAINER_IMAGE", s3_endpoint="E2E_S3_ENDPOINT")
        self.placement |= json.loads(os.environ.get("E2E_CLUSTER", "{}"))

    def __enter__(self):
        keys = {key: os.environ[key] for key in _KEYS if key in os.environ}
        self.create({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": self.name}, "stringData": keys})
        self.callback(lambda: locate(self.root).delete(list(locate(self.root).names())))
        if self._kinds:
            self.callback(self.namespace.kubectl, "delete", self._kinds, "--selector", self.selector)
        return self

    def create(self, thing):
        made = self.namespace.create(thing)
        self.callback(self.namespace.kubectl, "delete", made["kind"], made["metadata"]["name"], "--ignore-not-found")
        return made

    def rlhf(self, *arguments, kubeconfig=KUBECONFIG):
        command = Command(self.folder / f"command-{next(self._commands)}", arguments, kubeconfig)
        self.callback(command.process.wait)
        self.callback(command.process.kill)
        return command

    def recipe(self, values, **cluster):
        """The arguments that name it and the root."""
        cluster = self.placement | _given(launcher_image="E2E_LAUNCHER_IMAGE") | cluster
        path = self.folder / "recipe.yaml"
        path.write_text(json.dumps(values | {"name": self.name, "cluster": cluster}))
        return [path, "--root", self.root]

    def jobs(self):
        return self.namespace.list(self._kinds, self.selector)

    def pods(self):
        pods = self.namespace.list("pods", self.selector)
        self._outputs |= {pod["metadata"]["labels"].get("kfp-rlhf/output") for pod in pods}
        return pods

    def policies(self):
        """The NetworkPolicies of the jobs whose pods it has seen."""
        found = self.namespace.list("networkpolicies", "kfp-rlhf/output")
        return [each for each in found if each["metadata"]["labels"]["kfp-rlhf/output"] in self._outputs]

    def leaves_nothing(self):
        """Its jobs are gone by now. Their pods may take their grace period."""
        assert [job["metadata"]["name"] for job in self.jobs()] == []
        return until(lambda: not self.pods() and not self.policies(), "the jobs' pods and policies to go")

    def results(self):
        """Of the runs that have ended, the oldest first."""
        runs = locate(self.root) / "runs"
        found = [json.loads(runs.read(name)) for name in runs.names() if name.endswith("/result.json")]
        return sorted(found, key=lambda result: result["at"])


def _given(**variables):
    return {key: os.environ[name] for key, name in variables.items() if os.environ.get(name)}
