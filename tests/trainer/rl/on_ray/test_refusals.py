"""What is refused before any worker starts, or by a worker before it loads any weights."""

import shutil
import sys
from dataclasses import replace

import pytest

from kfp_rlhf.components.launch import Request
from kfp_rlhf.trainer.config.on_policy import require_capacity
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.rl.on_ray.worker import Assignment
from kfp_rlhf.trainer.rl.ppo_models import PpoModels
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store.location import locate
from tests import tiny
from tests.stages import loose_settings, settings_of


def test_without_ray_the_command_says_how_to_install_it(rlhf, ppo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    inputs = [part for name in ("model", "reward_model", "data") for part in (f"--{name}", ppo[name])]
    ended = rlhf("ppo", *inputs, "--output", tmp_path / "out", "--placement", "ray")
    assert ended.code == 2
    assert "pip install 'ray>=" in ended.err


def test_a_node_of_a_group_must_fit_on_one_machine():
    groups = loose_settings(placement="ray", num_gpus_per_node=2).ray_groups()
    require_capacity(groups, "GPU", [4, 2, 3, 0])
    with pytest.raises(InputError, match=r"lacks 2 of the 8 GPUs .* in sets of 2 .* have 3 \+ 3 \+ 3\."):
        require_capacity(groups, "GPU", [3, 3, 3])


def test_a_job_that_cannot_hold_the_groups_is_refused_before_it_asks_for_pods():
    def request(**values):
        job = {"launcher": "pytorchjob", "placement": "ray", "nodes": 2, "strategy": "naive"}
        return Request.parse("ppo", dict.fromkeys(["model", "reward_model", "data", "output"], "-") | job | values, "")

    assert request(gpus=2).launch.nodes == 2
    with pytest.raises(InputError, match="lacks 2 of the 4 GPUs"):
        request(gpus=1)
    with pytest.raises(InputError, match="Set nodes to 1"):
        request(ray_address="head:6379")


@pytest.fixture
def assignments(ppo, tmp_path):
    """What the driver sends, for a policy and a chat template that the test may then take away."""
    shutil.copytree(ppo["model"], tmp_path / "policy")
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    own = {"model": tmp_path / "policy", "chat_template": tmp_path / "chat.jinja", "output": tmp_path / "out"}
    job = Job.plan(settings_of("ppo", **ppo | own, placement="ray"))
    with job.output.claimed():
        specs = PpoModels.open(job).role_specs(job.settings)
        return {role: Assignment.of(role, specs, job) for role in specs}


def test_a_worker_needs_no_file_of_the_chat_template_and_only_the_policy_takes_it(assignments, tmp_path):
    template = (tmp_path / "chat.jinja").read_text()
    (tmp_path / "chat.jinja").unlink()
    takers = [role for role, assignment in assignments.items() if assignment.open().tokenizer.chat_template == template]
    assert takers == ["actor", "reference"]


def test_a_worker_runs_a_models_own_code_only_if_the_driver_does(assignments):
    trusting = replace(
        assignments["actor"], settings=assignments["actor"].settings.model_copy(update={"trust_remote_code": True})
    )
    assert (assignments["actor"].open()._trusted, trusting.open()._trusted) == (False, True)


def test_a_worker_refuses_an_output_or_a_model_that_is_not_the_drivers(assignments, tmp_path):
    with pytest.raises(InputError, match=r"worker of the critic group.* cannot see the output"):
        replace(assignments["critic"], output=locate(str(tmp_path / "another disk"))).open()
    tiny.build(tmp_path / "policy", "llama", num_hidden_layers=1)
    with pytest.raises(InputError, match="finds another model"):
        assignments["reference"].open()
    shutil.rmtree(tmp_path / "policy")
    with pytest.raises(InputError, match=r"worker of the actor group.* a volume they share"):
        assignments["actor"].open()
