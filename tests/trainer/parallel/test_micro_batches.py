import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kfp_rlhf.trainer.models.language import LanguageModel
from tests import tiny
from tests.stages import opened, run, strategy


@pytest.fixture(scope="module")
def networks(tiny_model):
    return {architecture: LanguageModel.load(opened(tiny_model(architecture))) for architecture in ("llama", "bloom")}


def grouped(network, lengths, tokens):
    return strategy(micro_batch_tokens=tokens).micro_batches(network, [range(length) for length in lengths])


@pytest.mark.parametrize(
    ("architecture", "expected"), [("llama", [[8, 2], [7, 3], [6, 4]]), ("bloom", [[8], [7], [6], [4, 3], [2]])]
)
def test_short_samples_fill_the_gaps_unless_they_would_be_padded(networks, architecture, expected):
    lengths = [2, 7, 4, 8, 3, 6]
    assert [[lengths[i] for i in group] for group in grouped(networks[architecture], lengths, 10)] == expected


@settings(derandomize=True, deadline=None, database=None)
@given(lengths=st.lists(st.integers(1, 30), max_size=200), architecture=st.sampled_from(["llama", "bloom"]))
def test_each_sample_is_in_one_group_and_only_a_lone_one_exceeds_the_limit(networks, lengths, architecture):
    groups = grouped(networks[architecture], lengths, 20)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in group] for group in groups if len(group) > 1):
        assert (sum(sizes) if architecture == "llama" else len(sizes) * max(sizes)) <= 20


@pytest.mark.parametrize(
    ("stage", "architecture"), [("sft", "bloom"), ("reward", "bloom"), ("reward", "bert"), ("ppo", "bloom")]
)
def test_no_padded_pass_of_a_stage_exceeds_the_limit(stage, architecture, tiny_model, reward_model, tmp_path):
    """It counts what reaches each embedding table, padding and copies of the prompt included."""
    rows = [
        {"prompt": "hello " * n + str(k), "chosen": "good", "rejected": "bad"}
        for k, n in enumerate([30, 20] + [1] * 14)
    ]
    values = {"model": tiny_model(architecture), "data": tiny.write_rows(tmp_path / "pairs.jsonl", rows)}
    if stage == "ppo":
        values |= {"reward_model": reward_model(values["model"]).uri, "max_new_tokens": 3}
    passes = []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        run(stage, tmp_path / "out", **values, max_steps=1, heldout_fraction=0, max_length=48, micro_batch_tokens=100)
    assert 50 < max(passes) <= 100
