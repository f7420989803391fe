"""A setting is left out of fingerprints only if a test shows that it leaves the result alone."""

import pytest

from kfp_rlhf.trainer.config import STAGES, Use
from tests import tiny
from tests.stages import assert_same_result, run

IN_ONE_PROCESS = {
    "cuda_mem_frac": 0.5,
    "gradient_checkpointing": True,
    "keep_checkpoint": True,
    "micro_batch_tokens": 24,
    "offload_inference_models": True,
    "sampler_batch_size": 3,
    "save_interval": 1,
    "tensorboard": True,
}
# These need other processes, a compiler or an engine. The tests in each place compare with one plain process.
ELSEWHERE = {
    "parallel/test_strategies.py": "strategy",
    "parallel/experts/test_plugins.py": "plugin ep_size extra_dp_size zero_stage pp_size dp_size microbatch_size "
    "load_balance load_balance_interval comm_overlap hierarchical_alltoall",
    "rl/on_ray": "placement ray_address num_actor_nodes num_critic_nodes num_initial_nodes num_reward_nodes "
    "num_gpus_per_node critic_strategy initial_strategy reward_strategy",
    "models/test_speedups.py": "use_kernels",
    "rewards/test_llm_judge.py": "judge_concurrency judge_key",
}
# The first says only where files go, and the second how large vLLM's cache is. The third counts in a model's content.
BY_DESIGN = {"output", "vllm_gpu_memory_utilization", "trust_remote_code"}
TIME_LIMITS = {"judge_timeout", "judge_deadline", "function_timeout"}  # They decide only whether a result comes.


def test_every_setting_that_is_left_out_is_accounted_for():
    left_out = {name for settings in STAGES.values() for name in settings.marked(Use.PLACEMENT)}
    assert left_out == {*IN_ONE_PROCESS, *" ".join(ELSEWHERE.values()).split(), *BY_DESIGN, *TIME_LIMITS}


@pytest.mark.parametrize("stage", ["sft", "reward", "ppo", "moe", "evaluate"])
def test_those_that_one_process_can_try_leave_each_stages_result_alone(stage, tiny_model, reward_model, tmp_path):
    base = tiny_model("llama")
    judge = {"ppo": {"reward_model": reward_model(base).uri}, "evaluate": {"judge": reward_model(base).uri}}
    values = {"model": base, "data": tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(24))} | judge.get(stage, {})
    usual = {"baseline": tiny_model("gpt2"), "max_steps": 2, "lr": 1e-4, "rollout_size": 8, "max_new_tokens": 6}

    def taken(settings):
        return {name: value for name, value in settings.items() if name in STAGES[stage].model_fields}

    plain = run(stage, tmp_path / "plain", **values, **taken(usual))
    assert_same_result(plain, run(stage, tmp_path / "placed", **values, **taken(usual | IN_ONE_PROCESS)))
