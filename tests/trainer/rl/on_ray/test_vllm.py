import os

import pytest

from tests.stages import VLLM_STAND_IN, assert_same_result, curve, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("vllm_stand_in")]


@pytest.mark.invariant(number=38)
def test_vllm_runs_in_the_actors_workers_with_the_colocated_result(ppo, colocated, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(VLLM_STAND_IN), prepend=os.pathsep)
    values = {"rollout_engine": "vllm", "lora_rank": 2}
    groups = {"placement": "ray", "num_actor_nodes": 2, "num_initial_nodes": 0, "strategy": "fsdp"}
    apart = run("ppo", tmp_path / "out", **ppo, **values, **groups)
    assert max(curve(apart, "engine_gap_max")) < 1e-4
    assert_same_result(apart, colocated(**values))
