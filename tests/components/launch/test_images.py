"""What can be held of the images and manifests without a container engine. `make check-images` runs the images."""

import json
import runpy
import subprocess
import sys

import pytest
import yaml

from kfp_rlhf.components.launch.settings import STEP_ACCOUNT
from tests.cluster.client import ApiError
from tests.cluster.fixtures import MANIFESTS, ROOT
from tests.s3_server import find_program

LOCK = runpy.run_path(str(ROOT / "images" / "lock.py"))


def test_the_locked_requirements_are_fresh():
    for path, text in LOCK["locks"]().items():
        assert path.read_text() == text, "Run `make generated`."


@pytest.mark.slow
def test_a_step_plans_and_follows_a_job_without_the_packages_that_the_launcher_image_lacks(play):
    code = f"""
import sys
sys.modules.update(dict.fromkeys({sorted(LOCK["TRAINER_ONLY"])}))
import kfp.dsl.executor_main, kfp_rlhf.pipelines.cli, kfp_rlhf.pipelines.run.components
from kfp_rlhf.components.container import run_component
run_component("sft", {play.values["output"]!r}, {json.dumps(play.values)!r})
"""
    with subprocess.Popen([sys.executable, "-c", code]) as step:
        try:
            play.succeed(play.running(), heldout_loss=None, steps=1, seconds=1)
            assert step.wait(60) == 0
        finally:
            step.kill()


@pytest.mark.slow
def test_kustomize_builds_the_account_its_role_and_their_binding():
    built = list(yaml.safe_load_all(subprocess.check_output([find_program("kustomize"), "build", MANIFESTS])))
    assert {(each["kind"], each["metadata"]["name"]) for each in built} == {
        (kind, STEP_ACCOUNT) for kind in ("ServiceAccount", "Role", "RoleBinding")
    }


@pytest.mark.slow
def test_the_role_reads_what_kfp_needs_and_no_other_secret_and_makes_no_pod(cluster):
    step = cluster.client_of(STEP_ACCOUNT)
    for name in ("mlpipeline-minio-artifact", "other"):
        cluster.secret(name, {"key": "value"})
    assert step.call("GET", step.path("Secret", "mlpipeline-minio-artifact"))["data"]
    with pytest.raises(ApiError, match="cannot get resource"):
        step.call("GET", step.path("Secret", "other"))
    with pytest.raises(ApiError, match="cannot create resource"):
        step.create({"kind": "Pod", "metadata": {"name": "any"}})
