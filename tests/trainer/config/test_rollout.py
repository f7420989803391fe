import pytest

from kfp_rlhf.trainer.errors import InputError
from tests.stages import loose_settings, settings_of


def test_the_engine_and_the_cap_are_in_the_fingerprint_only_when_set_and_its_memory_never_is():
    evaluation = settings_of("evaluate", model="-", baseline="-", judge="-", data="-", output="-")
    new = {"rollout_engine", "max_importance_ratio", "vllm_gpu_memory_utilization"}
    assert new & {*loose_settings().fingerprinted(), *evaluation.fingerprinted()} == set()
    counted = {"rollout_engine": "vllm", "max_importance_ratio": 3}
    with_vllm = loose_settings(**counted, vllm_gpu_memory_utilization=0.5)
    assert with_vllm.fingerprinted() == loose_settings().fingerprinted() | counted


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_importance_ratio": 3}, "max_importance_ratio applies only to vLLM"),
        ({"vllm_gpu_memory_utilization": 0.5}, "vllm_gpu_memory_utilization applies only to vLLM"),
        ({"rollout_engine": "vllm", "max_importance_ratio": 0.5}, "greater than or equal to 1"),
        ({"rollout_engine": "vllm", "temperature": 0.005}, "temperatures from 0.01 to 2"),
        ({"rollout_engine": "vllm", "temperature": 2.5}, "temperatures from 0.01 to 2"),
    ],
)
def test_what_vllm_would_ignore_or_change_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        loose_settings(**values)
