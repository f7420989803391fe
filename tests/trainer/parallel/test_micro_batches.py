import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kfp_rlhf.trainer.models.language import LanguageModel
from tests.stages import opened, strategy


@pytest.fixture(scope="module")
def networks(tiny_model):
    return {architecture: LanguageModel.load(opened(tiny_model(architecture))) for architecture in ("llama", "bloom")}


def grouped(network, lengths, tokens):
    return strategy(micro_batch_tokens=tokens).micro_batches(network, [range(length) for length in lengths])


@pytest.mark.parametrize(
    ("architecture", "expected"), [("llama", [[8, 2], [7, 3], [6, 4]]), ("bloom", [[8], [7], [6, 4], [3, 2]])]
)
def test_short_samples_fill_the_gaps_unless_they_would_be_padded(networks, architecture, expected):
    lengths = [2, 7, 4, 8, 3, 6]
    assert [[lengths[i] for i in group] for group in grouped(networks[architecture], lengths, 10)] == expected


@settings(derandomize=True, deadline=None, database=None)
@given(lengths=st.lists(st.integers(1, 30), max_size=200), architecture=st.sampled_from(["llama", "bloom"]))
def test_each_sample_is_in_one_group_and_only_a_lone_one_exceeds_the_limit(networks, lengths, architecture):
    groups = grouped(networks[architecture], lengths, 20)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    assert all(len(group) == 1 or sum(lengths[index] for index in group) <= 20 for group in groups)
