"""One process is the measure for several, and for any size of micro-batch."""

import pytest

from kfp_rlhf.trainer.store.artifact import Artifact
from tests import ranks, tiny
from tests.stages import assert_same_weights, figures, run

ARCHITECTURES = ["gpt2", "llama"]
KINDS = ["sft", "sft-lora", "reward", "reward-lora", "ppo", "ppo-lora", "evaluate"]
NAMES = [f"{kind} {architecture}" for kind in KINDS for architecture in ARCHITECTURES]
NAMES += ["moe llama", "moe-lora llama", "moe idle", "sft bloom", "reward bert", "reward-few llama"]


@pytest.fixture(scope="module")
def cases(tiny_model, reward_model, idle_expert_model, tmp_path_factory):
    """Nine rows in steps of four leave one row for the last step, so that some rank has none."""
    folder = tmp_path_factory.mktemp("data")

    def prepared(name, heldout):
        talks, pairs = tiny.conversations(9 + heldout, seed=1), tiny.pairs(9 + heldout, seed=2)
        prompts = [{"prompt": row["messages"][:-1]} for row in talks]
        rows = {"instructions": talks, "preferences": pairs, "prompts": prompts}
        parts = {kind: each[:9] for kind, each in rows.items()} | {f"heldout_{k}": v[9:] for k, v in rows.items()}
        return run("prepare", folder / name, **{k: tiny.write_rows(folder / k, v) for k, v in parts.items()}).uri

    data = {"many": prepared("many", 5), "few": prepared("few", 1)}

    def case(name):
        kind, architecture = name.split()
        stage, _, variant = kind.partition("-")
        model = idle_expert_model if architecture == "idle" else tiny_model(architecture)
        values = {"model": model, "data": data["few" if variant == "few" else "many"]}
        if stage == "evaluate":
            return stage, values | {
                "baseline": tiny_model("opt"),
                "judge": reward_model(model).uri,
                "max_new_tokens": 6,
            }
        values |= {"batch_size": 4, "lr": 1e-3, "max_grad_norm": 0.02, "lora_rank": 2 if variant == "lora" else 0}
        if stage == "ppo":
            values |= {"reward_model": reward_model(model).uri, "rollout_size": 4, "batch_size": 3, "ptx_coef": 0.1}
            values |= {"max_new_tokens": 6, "kl_target": 1.0, "kl_horizon": 8}
        return stage, values

    return {name: case(name) for name in NAMES}


@pytest.fixture(scope="module")
def alone(cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return {name: run(stage, folder / name, **values) for name, (stage, values) in cases.items()}


@pytest.fixture(scope="module", params=[2, 3])
def together(request, cases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    # With three ranks, tiny micro-batches give the ranks different numbers of passes.
    extra = {"micro_batch_tokens": 50} if request.param == 3 else {}
    return folder, ranks.launch(folder, request.param, {name: (s, v | extra) for name, (s, v) in cases.items()})


def assert_same_result(one, other):
    assert one.manifest.fingerprint == other.manifest.fingerprint
    assert figures(one.metrics) == pytest.approx(figures(other.metrics), abs=1e-4)
    rows = "samples.jsonl" if one.manifest.stage == "evaluate" else "steps.jsonl"
    assert figures(one.rows(rows)) == pytest.approx(figures(other.rows(rows)), abs=1e-4)
    if one.files("model/"):
        assert one.rows(rows)[0]["grad_norm"] > 0.02  # So that clipping binds.
        assert_same_weights(one, other, tolerance=1e-4)


@pytest.mark.invariant(number=8)
@pytest.mark.invariant(number=17)
@pytest.mark.parametrize("name", NAMES)
def test_the_micro_batch_size_changes_nothing(cases, alone, tmp_path, name):
    stage, values = cases[name]
    assert_same_result(run(stage, tmp_path / "out", micro_batch_tokens=1, **values), alone[name])


@pytest.mark.slow
@pytest.mark.invariant(number=8)
@pytest.mark.invariant(number=17)
@pytest.mark.invariant(number=25)
@pytest.mark.invariant(number=29)
@pytest.mark.invariant(number=34)
@pytest.mark.parametrize("name", NAMES)
def test_the_number_of_processes_changes_nothing(alone, together, name):
    assert_same_result(Artifact.open(together[0] / name), alone[name])


@pytest.mark.slow
@pytest.mark.invariant(number=29)
def test_ranks_generate_and_learn_on_disjoint_shards_in_equal_steps(together):
    seen = [rank["ppo llama"] for rank in together[1]]
    prompts = [tuple(prompt) for rank in seen for group in rank["generated"] for prompt in group]
    assert len(prompts) == len(set(prompts)) == 9
    assert all(rank["generated"] for rank in seen)
    assert len({len(rank["learned"]) for rank in seen}) == 1
    first_minibatch = [tuple(ids) for rank in seen for ids in rank["learned"][0]]
    assert len(first_minibatch) == len(set(first_minibatch)) == 3
