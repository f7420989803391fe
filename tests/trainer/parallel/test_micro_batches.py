import contextlib
import traceback
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kfp_rlhf.trainer.generation.sampler import Sampler
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import tiny
from tests.stages import loose_settings, opened, run, strategy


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


@contextlib.contextmanager
def measured_passes():
    """Gives the sizes that reach an embedding table, padding and copies of the prompt included, by kind of pass."""
    sizes = defaultdict(list)

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            is_sampling = any(frame.f_code.co_name == "_decode" for frame, _ in traceback.walk_stack(None))
            kind = "sampling" if is_sampling else "training" if torch.is_grad_enabled() else "scoring"
            sizes[kind].append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield sizes


@pytest.mark.parametrize(
    ("stage", "architecture", "kinds"),
    [
        ("sft", "bloom", {"training", "scoring"}),
        ("reward", "bloom", {"training", "scoring"}),
        ("reward", "bert", {"training", "scoring"}),
        ("ppo", "bloom", {"training", "scoring", "sampling"}),
        ("evaluate", "bloom", {"scoring", "sampling"}),
    ],
)
def test_no_padded_pass_of_a_stage_exceeds_the_limit(stage, architecture, kinds, tiny_model, reward_model, tmp_path):
    lengths = enumerate([30, 20, *[1] * 14] * 2)
    rows = [{"prompt": "hello " * length + str(row), "chosen": "good", "rejected": "bad"} for row, length in lengths]
    values = {"model": tiny_model(architecture), "data": tiny.write_rows(tmp_path / "pairs.jsonl", rows)}
    if "sampling" in kinds:
        judge = {"reward_model" if stage == "ppo" else "judge": reward_model(values["model"]).uri}
        values |= judge | {"max_new_tokens": 3}
    values |= {"baseline": values["model"]} if stage == "evaluate" else {"max_steps": 1, "heldout_fraction": 0.4}
    with measured_passes() as sizes:
        run(stage, tmp_path / "out", **values, max_length=48, micro_batch_tokens=100)
    assert {kind: 50 < max(each) <= 100 for kind, each in sizes.items()} == dict.fromkeys(kinds, True)


def test_an_architecture_with_no_cache_stays_within_the_limit_as_its_replies_grow(tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ARCHITECTURES, "openai-gpt", {})
    model, values = LanguageModel.load(opened(tiny.build(tmp_path, "openai-gpt"))), {"micro_batch_tokens": 100}
    sampler = Sampler(model, [], loose_settings(max_new_tokens=20), strategy(**values))
    with measured_passes() as sizes:
        sampler.sample([[5, 6, 7, number] for number in range(12)], (0,))
    assert 50 < max(sizes["sampling"]) <= 100
