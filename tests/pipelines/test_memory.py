"""`rlhf check`'s estimate. `benchmarks/memory.py` holds it to measurements."""

import re

import pytest
from transformers import LlamaConfig

from tests import tiny

# Llama 2's published sizes.
SEVEN_B, EMBEDDINGS = 6_738_415_616, 32000 * 4096
BODY = SEVEN_B - EMBEDDINGS


@pytest.fixture
def check(rlhf, tmp_path):
    """Checks a recipe for a 7B model, of which only the config.json is real."""
    model = tmp_path / "model"
    LlamaConfig().save_pretrained(model)
    tiny.byte_tokenizer().save_pretrained(model)
    (model / "model.safetensors").touch()

    def run(*overrides):
        settings = [
            f"model={model}",
            "moe=false",
            "cluster.gpus=8",
            "reward.precision=auto",
            "ppo.precision=auto",
            *overrides,
        ]
        ended = rlhf("check", "smoke", "--root", tmp_path / "root", *(f"--set={each}" for each in settings))
        assert ended.code == 0, ended.err
        return ended.out

    return run


def estimate(report, stage, role):
    line = re.search(rf"^{stage} keeps .*", report, re.MULTILINE)[0]
    found = re.search(rf" {role} ([\d.]+) ([MG])B", line)
    return found and float(found[1]) * {"M": 1e6, "G": 1e9}[found[2]]


def test_each_role_is_estimated_under_its_strategy(check):
    report = check("sft.strategy=ddp", "reward.strategy=colossalai_zero2", "ppo.strategy=fsdp", "cluster.nodes=2")
    assert estimate(report, "sft", "model") == pytest.approx(16 * SEVEN_B, rel=0.01)
    assert estimate(report, "reward", "model") == pytest.approx((2 + 14 / 16) * BODY, rel=0.01)
    assert estimate(report, "ppo", "actor") == pytest.approx(SEVEN_B, rel=0.01)
    assert estimate(report, "ppo", "critic") == pytest.approx(BODY, rel=0.01)
    assert estimate(report, "ppo", "reference") == pytest.approx((2 * SEVEN_B + 4 * EMBEDDINGS) / 16, rel=0.01)
    assert "Warning" not in report


def test_with_lora_the_reference_takes_nothing(check):
    report = check("ppo.lora_rank=8")
    adapter = 32 * 8 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    assert estimate(report, "ppo", "actor") == pytest.approx(2 * SEVEN_B + 4 * EMBEDDINGS + 16 * adapter, rel=0.01)
    assert estimate(report, "ppo", "reference") is None


def test_on_ray_each_group_has_its_own_size_and_must_fit_alone(check):
    sizes = ("ppo.placement=ray", "ppo.strategy=fsdp", "ppo.num_gpus_per_node=2", "ppo.num_actor_nodes=2")
    report = check(*sizes, "cluster.nodes=2", "cluster.gpu_memory=60G")
    assert estimate(report, "ppo", "actor") == pytest.approx(16 * SEVEN_B / 4, rel=0.01)
    assert estimate(report, "ppo", "critic") == pytest.approx(16 * BODY / 2, rel=0.01)
    assert "ppo cannot fit" not in report


def test_on_ray_a_pod_must_hold_all_of_its_workers(check):
    report = check("ppo.placement=ray", "ppo.num_actor_nodes=2", "cluster.gpus=0", "cluster.memory=300G")
    workers = sum(estimate(report, "ppo", role) for role in ("actor", "actor", "critic", "reference", "reward_model"))
    needed = re.search(r"ppo cannot fit. It needs ([\d.]+) GB in a pod", report)
    assert float(needed[1]) * 1e9 == pytest.approx(workers, rel=0.01)


def test_experts_are_counted_after_upcycling_and_spread_by_the_plugin(check):
    report = check("moe={num_experts: 8, plugin: ep, zero_stage: 0}")
    mlps = 32 * 3 * 4096 * 11008
    assert estimate(report, "moe", "model") == pytest.approx(16 * (SEVEN_B - mlps + 8 * mlps / 8), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        (["cluster.gpu_memory=80G"], "It needs 107.8 GB of a GPU and has 80.0 GB"),
        (["cluster.gpu_memory=80G", "sft.strategy=fsdp"], None),
        (["cluster.gpu_memory=80G", "sft.strategy=fsdp", "sft.cuda_mem_frac=0.1"], "It needs 13.5 GB of a GPU"),
        (["cluster.memory=64Gi", "sft.strategy=fsdp_cpu"], "It needs 107.8 GB in a pod, and memory is 64Gi"),
    ],
)
def test_a_stage_that_cannot_fit_gets_a_warning(check, overrides, warning):
    found = re.search(r"Warning: sft cannot fit\. (.*)", check(*overrides))
    assert found[1].startswith(warning) if warning else not found


def test_a_recipe_for_this_machine_is_held_to_its_memory(rlhf, tmp_path):
    model = tiny.build(tmp_path / "model", "llama")
    LlamaConfig(hidden_size=2**17, num_attention_heads=128).save_pretrained(model)
    assert "and this machine has" in rlhf("check", "smoke", "--root", tmp_path / "root", f"--set=model={model}").out


def test_a_model_with_its_own_code_passes_with_no_estimate(check, tmp_path):
    (tmp_path / "model/config.json").write_text('{"model_type": "unheard_of", "auto_map": {"AutoConfig": "own.Own"}}')
    (tmp_path / "model/own.py").write_text("raise SystemExit")
    report = check(*(f"{stage}.trust_remote_code=true" for stage in ("sft", "reward", "ppo", "evaluate")))
    assert "The memory of sft is not estimated" in report


def test_a_4_bit_base_takes_half_a_byte_for_each_weight_of_a_projection(check):
    report = check("sft.lora_rank=1", "sft.load_in_4bit=true")
    projections, adapter = SEVEN_B - 2 * EMBEDDINGS, 32 * (4 * 2 * 4096 + 3 * (4096 + 11008))
    expected = (1 / 2 + 1 / 64) * projections + 4 * 2 * EMBEDDINGS + 16 * adapter
    assert estimate(report, "sft", "model") == pytest.approx(expected, rel=0.02)
