"""A stand-in for Argo's controller."""

import base64
import os
import re
import subprocess
import sys
from pathlib import Path

from kfp_rlhf.pipelines.backends.argo_step import INPUTS, OUTPUTS
from tests.compiled import argo_template


class Controller:
    """Runs a workflow's tasks as Argo documents it: `depends`, `when`, raw artifacts, and output parameters."""

    def __init__(self, workflow, folder, cluster=None):
        self.cluster, self.workflow, self.spec, self.folder = cluster, workflow, workflow["spec"], folder
        self.scope = {
            f"workflow.parameters.{each['name']}": each["value"] for each in self.spec["arguments"]["parameters"]
        }
        self.scope |= {"workflow.uid": workflow["metadata"]["uid"], "workflow.name": workflow["metadata"]["name"]}
        self.succeeded = []

    def run(self):
        for name in (self.spec["entrypoint"], self.spec["onExit"]):
            for task in argo_template(self.spec, name)["dag"]["tasks"]:
                ready = all(
                    each in self.succeeded for each in re.findall(r"([\w-]+)\.Succeeded", task.get("depends", ""))
                )
                if ready and all(a == b for a, b in re.findall(r"(\S+) == (\S+)", self.fill(task.get("when", "")))):
                    self.run_task(task)
        return self.scope["tasks.finish.outputs.parameters.Output"]

    def fill(self, text, **more):
        """Twice, as a value passes through Argo's substitution more than once."""
        for _ in range(2):
            text = re.sub(r"\{\{([\w.-]+)\}\}", lambda match: (self.scope | more).get(match[1], match[0]), text)
        return text

    def run_task(self, task):
        template, folder = argo_template(self.spec, task["template"]), self.folder / task["name"]
        inputs = {
            f"inputs.parameters.{each['name']}": self.fill(each["value"]) for each in task["arguments"]["parameters"]
        }

        def in_pod(path):
            return Path(f"{folder}{path}")

        for artifact in template["inputs"]["artifacts"]:
            in_pod(artifact["path"]).parent.mkdir(parents=True, exist_ok=True)
            in_pod(artifact["path"]).write_text(self.fill(artifact["raw"]["data"], **inputs))
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("AWS_ACCESS", "AWS_SECRET", "AWS_ENDPOINT"))
        }
        environment |= self.cluster.step_pod(self.workflow) if self.cluster else {}
        for variable in template["container"]["env"]:
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                stored = self.cluster.admin.get("Secret", secret["name"])["data"]
                if secret["key"] in stored or not secret.get("optional"):
                    environment[variable["name"]] = base64.b64decode(stored[secret["key"]]).decode()
            elif "value" in variable:
                environment[variable["name"]] = variable["value"]
        command = [in_pod(word) if word in (INPUTS, OUTPUTS) else word for word in template["container"]["command"]]
        assert command[0] == "python3"
        if subprocess.run([sys.executable, *command[1:]], env=environment).returncode == 0:
            self.succeeded.append(task["name"])
            for each in template["outputs"]["parameters"]:
                self.scope[f"tasks.{task['name']}.outputs.parameters.{each['name']}"] = in_pod(
                    each["valueFrom"]["path"]
                ).read_text()
