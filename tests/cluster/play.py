"""Starts real launchers against pods that run nothing, so that a test can play each pod's fate."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future

from kfp_rlhf.components.launch import Request, launch
from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.runtime.console import log_to_console
from kfp_rlhf.trainer.runtime.job import Job
from tests.cluster.client import eventually

SFT = {"model": "builtin://tiny-llama", "data": "builtin://smoke/instructions.jsonl"}


def launch_stage(stage, values):
    request = Request.parse(stage, values, "test")
    return launch(Job.plan(request.settings), request.launch)


def failure(exit_code, message):
    """A termination message, as the trainer writes it."""
    return json.dumps({"exit_code": exit_code, "message": message}) + "\n"


class Play:
    def __init__(self, cluster, folder):
        cluster.kubelet.runs_commands = False
        self.cluster, self.folder = cluster, folder
        volume = {"mountPath": str(folder), "persistentVolumeClaim": {"claimName": "work"}}
        self.values = SFT | {"output": str(folder / "out"), "launcher": "pytorchjob", "volumes": [volume]}
        self._futures, self._processes = [], []

    def launch(self, **values):
        """A future of what `launch` gives."""
        future = Future()

        def work():
            try:
                future.set_result(launch_stage("sft", self.values | values))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        self._futures.append(future)
        return future

    def launch_process(self, environment=(), **values):
        command = [sys.executable, "-m", "tests.cluster.play", json.dumps(self.values | values)]
        process = subprocess.Popen(command, env=os.environ | dict(environment), stderr=subprocess.PIPE, text=True)
        self._processes.append(process)
        return process

    def pods(self, job=1, count=1):
        """The pods of the test's first or later job, the leader first, once they are there."""

        def find():
            uids = [each["metadata"]["uid"] for each in self.cluster.jobs[job - 1 : job]]
            pods = [pod for pod in self.cluster.pods if pod.manifest["metadata"]["ownerReferences"][0]["uid"] in uids]
            pods = sorted((pod for pod in pods if not pod.terminating), key=lambda pod: pod.name)
            return pods if len(pods) == count else None

        return eventually(find, f"{count} pods of job {job}")

    def running(self, job=1, count=1):
        return [pod.start() for pod in self.pods(job, count)]

    def succeed(self, pods, **metrics):
        """Publish an artifact where the leader's command says, and end every pod well."""
        *_, stage, settings = pods[0].command
        folder = pods[0].folder / "artifact"
        folder.mkdir()
        Job.plan(STAGES[stage].parse(json.loads(settings), "pod")).output.publish(
            folder, {"by": pods[0].name} | metrics
        )
        for pod in reversed(pods):
            pod.exit(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.communicate()
        eventually(self._end_launchers, "the launchers to end")

    def _end_launchers(self):
        for job in self.cluster.live_jobs() if not all(future.done() for future in self._futures) else []:
            self.cluster.admin.delete(job["kind"], job["metadata"]["name"])
        return all(future.done() for future in self._futures)


if __name__ == "__main__":
    # Python started in the background of a shell ignores SIGINT, which one in a terminal does not.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    log_to_console()
    launch_stage("sft", json.loads(sys.argv[1]))
