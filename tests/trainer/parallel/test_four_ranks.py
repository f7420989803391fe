"""What four ranks read to resume, and what they give the leader as whole weights. One launch covers all the cases."""

import pytest
import torch
from safetensors.torch import load_file

from kfp_rlhf.trainer.store.artifact import Artifact
from tests import oracle, ranks, state_ranks
from tests.meddling import meddling
from tests.stages import assert_same_result, assert_same_within_rounding, model_of, run

pytestmark = pytest.mark.slow

DENSE, PPO, MIXTURE = "sft-decayed gpt2", "ppo gpt2", "moe mixtral"
FSDP, DDP, ZERO = {"strategy": "fsdp"}, {"strategy": "ddp"}, {"strategy": "colossalai_zero2"}
REPLICAS = {"plugin": "ep_zero", "extra_dp_size": 2, "zero_stage": 0}  # Two ranks hold each expert, and all the rest.
HYBRID = {"plugin": "hybrid", "pp_size": 2}
# Each stops after its second step. The checkpoint of "alone" is from one process.
SAVED = {"fsdp": (DENSE, FSDP), "ppo": (PPO, FSDP), "hybrid": (MIXTURE, HYBRID), "alone": (DENSE, None)}
RESUMED = {
    "fsdp to fsdp": FSDP,
    "fsdp to ddp": DDP,
    "fsdp to zero": ZERO,
    "alone to fsdp": FSDP,
    "hybrid to replicas": REPLICAS,
}
OLD = {"whole_file_checksums": True}
NEWEST, OLDER = "step-00000002", "step-00000001"
# The checkpoints that a case starts from, what is done to them, and the steps that must then run.
DAMAGED = {
    "a block": ("fsdp", {"flipped": [f"{NEWEST}/model/rank-2.safetensors"]}, [2, 3]),
    "a head": ("fsdp", {"renamed": [f"{NEWEST}/model/rank-1.safetensors"]}, [2, 3]),
    "a block of format 1": ("fsdp", {"flipped": [f"{NEWEST}/model/rank-2.safetensors"], **OLD}, [2, 3]),
    "a head of format 1": ("fsdp", {"renamed": [f"{NEWEST}/model/rank-1.safetensors"], **OLD}, [2, 3]),
    "both critics": ("ppo", {"flipped": [f"{step}/critic/rank-3.safetensors" for step in (NEWEST, OLDER)]}, [1, 2, 3]),
}
PEEKED = [
    ("sft-lora-tokens gpt2", FSDP),
    ("sft-lora llama", ZERO),
    ("sft-lora llama", DDP),
    ("sft-bf16 gpt2", {"strategy": "colossalai_gemini"}),
    ("moe-lora mixtral", HYBRID | {"load_balance": True, "load_balance_interval": 1}),
]


@pytest.fixture(scope="module")
def launched(case, tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("four"), {}

    def add(key, name, where, start=(), **watch):
        stage, values = case(name)
        cases[key] = (stage, values | where | {"save_interval": 1}, dict(start), watch)

    for key, (name, where) in SAVED.items():
        if where:
            add(key, name, where, stop_before=3)
    stage, values = case(DENSE)
    with meddling(stop_before=3), pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_ranks.state_files, "BLOCK_BYTES", state_ranks.BLOCK_BYTES)
        run(stage, folder / "alone", save_interval=1, **values)
    for key, where in RESUMED.items():
        add(key, SAVED[key.split()[0]][0], where, {"copy_of": key.split()[0]})
    add("format 1", DENSE, FSDP, {"copy_of": "fsdp", **OLD})
    add("slow", DENSE, FSDP, {"copy_of": "fsdp"}, slow_rank=2)
    add("poisoned", DENSE, FSDP, poisoned_rank=3)
    for key, (saved, damage, _) in DAMAGED.items():
        add(key, *SAVED[saved], {"copy_of": saved, **damage})
    for number, (name, where) in enumerate(PEEKED):
        add(f"peeked {number}", name, where, peek=True)
    return folder, ranks.launch(folder, 4, cases, program=state_ranks.__name__)


@pytest.fixture
def seen(launched):
    return lambda key, what: [rank[key][what] for rank in launched[1]]


@pytest.fixture
def result(launched):
    return lambda key: Artifact.open(launched[0] / key)


def saved_files(launched, key):
    return sorted((launched[0] / key / "checkpoints" / NEWEST).rglob("*.safetensors"))


@pytest.mark.parametrize("key", RESUMED)
def test_the_ranks_read_the_state_about_once_between_them_and_end_as_one_process_does(
    launched, seen, result, alone, key
):
    saved = key.split()[0]
    state = sum(values.nbytes for file in saved_files(launched, saved) for values in load_file(file).values())
    read = [sum(size for _, start, size in reads if start) for reads in seen(key, "reads")]  # Heads start at 0.
    assert state <= sum(read) < 1.05 * state
    assert max(read) < 0.27 * state
    heads = {8 + int.from_bytes(file.read_bytes()[:8], "little") for file in saved_files(launched, saved)}
    assert {size for reads in seen(key, "reads") for _, start, size in reads if not start} <= heads
    assert seen(key, "steps") == [[3]] * 4
    assert_same_result(result(key), alone(SAVED[saved][0]))


def test_under_the_same_layout_a_rank_reads_its_own_file_once_and_no_other(launched, seen):
    for file, reads in zip(saved_files(launched, "fsdp"), seen("fsdp to fsdp", "reads"), strict=True):
        assert {name for name, *_ in reads} == {f"model/{file.name}"}
        assert sum(size for *_, size in reads) == file.stat().st_size


def test_of_format_1_a_rank_takes_only_the_files_that_hold_its_runs(seen, result, alone):
    for rank, reads in enumerate(seen("format 1", "reads")):
        assert {name for name, *_ in reads} == {f"model/rank-{rank}.safetensors"}
    assert seen("format 1", "steps") == [[3]] * 4
    assert_same_result(result("format 1"), alone(DENSE))


def test_no_collective_waits_for_a_slow_rank_to_finish_its_download(launched, seen):
    assert launched[1][2]["slow"]["kept_in_touch"]
    assert seen("slow", "steps") == [[3]] * 4


@pytest.mark.parametrize("key", DAMAGED)
def test_damage_that_one_rank_finds_makes_all_pass_over_the_checkpoint_and_leaves_no_trace(seen, result, alone, key):
    saved, _, steps = DAMAGED[key]
    assert seen(key, "steps") == [steps] * 4
    assert_same_result(result(key), alone(SAVED[saved][0]))


@pytest.mark.parametrize("number", range(len(PEEKED)))
def test_whole_weights_are_the_plain_models_and_taking_them_each_step_changes_nothing(
    launched, seen, result, alone, number
):
    key, name = f"peeked {number}", PEEKED[number][0]
    (assert_same_within_rounding if "bf16" in name else assert_same_result)(result(key), alone(name))
    expected = dict(oracle.causal(model_of(result(key))).named_parameters())
    whole, stored = torch.load(launched[0] / f"{key}.pt"), torch.bfloat16 if "bf16" in name else torch.float32
    assert {values.dtype for values in whole.values()} == {torch.float32}
    torch.testing.assert_close({each: values.to(stored) for each, values in whole.items()}, expected, atol=0, rtol=0)
    assert seen(key, "tensors") == [len(expected), 0, 0, 0]


def test_a_weight_that_is_not_finite_on_one_rank_stops_the_export_and_leaves_no_rank_waiting(launched, seen):
    message = "Training left transformer.wte.weight not finite, so no model was published. Lower lr."
    assert seen("poisoned", "error") == [message, None, None, None]
    assert Artifact.at(str(launched[0] / "poisoned")) is None
