import pytest

from kfp_rlhf.trainer.errors import InputError
from tests.stages import loose_settings

ON_RAY = {"placement": "ray", "num_actor_nodes": 3, "num_gpus_per_node": 2, "strategy": "fsdp"}


def test_each_group_has_its_own_size_and_strategy():
    groups = loose_settings(**ON_RAY, num_reward_nodes=2, initial_strategy="ddp").ray_groups()
    sizes = {role: (shape.size, shape.strategy) for role, shape in groups.items()}
    assert sizes == {"actor": (6, "fsdp"), "critic": (2, "fsdp"), "reference": (2, "ddp"), "reward_model": (4, "fsdp")}
    assert "reference" not in loose_settings(**ON_RAY, num_initial_nodes=0, lora_rank=2).ray_groups()
    assert loose_settings().ray_groups() == {}


def test_where_the_roles_live_is_not_in_the_fingerprint():
    elsewhere = loose_settings(**ON_RAY, ray_address="head:6379", num_critic_nodes=2, critic_strategy="ddp")
    assert elsewhere.fingerprinted() == loose_settings().fingerprinted()


@pytest.mark.parametrize(("values", "lr"), [({}, 1e-5), ({"lora_rank": 2}, 1e-4), ({"lora_rank": 2, "lr": 1e-5}, 1e-5)])
def test_an_adapter_has_a_higher_learning_rate_by_default(values, lr):
    assert loose_settings(**values).fingerprinted()["lr"] == lr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_actor_nodes": 2}, "num_actor_nodes applies only on Ray"),
        ({"ray_address": "auto"}, "ray_address applies only on Ray"),
        (ON_RAY | {"num_initial_nodes": 0}, "only with lora_rank"),
        (ON_RAY | {"critic_strategy": "naive"}, "the critic group has 2"),
        (ON_RAY | {"reward_strategy": "colossalai_gemini"}, "Gemini computes only in bf16 or fp16"),
        (ON_RAY | {"critic_strategy": "colossalai_gemini", "precision": "bf16", "use_kernels": True}, "each operation"),
        *((ON_RAY | {"ray_address": bad}, "HOST:PORT") for bad in ("ray://head:10001", "head", "head:99999", "")),
    ],
)
def test_groups_that_make_no_sense_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        loose_settings(**values)
