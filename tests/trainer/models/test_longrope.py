"""With LongRoPE, each row gets the frequencies that transformers gives it alone."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from kfp_rlhf.trainer.data import Comparison, Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.generation.sampler import Sampler
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.reward import RewardModel
from tests import oracle, tiny
from tests.stages import loose_settings, opened, strategy

LIMIT = 24
_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
_LENGTH = {"original_max_position_embeddings": LIMIT}
OPTIONS = {"rope_parameters": _ROPE | _LENGTH, "initializer_range": 0.2, **_LENGTH}


def ids(count):
    return list(range(10, 10 + count))


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("phi"), "phi3", **OPTIONS)


@pytest.mark.invariant(number=7)
@pytest.mark.parametrize(("max_length", "lengths"), [(64, (5, LIMIT, LIMIT + 1, 40)), (LIMIT, (5, LIMIT))])
def test_a_long_row_leaves_its_neighbours_alone(phi, max_length, lengths):
    model, examples = LanguageModel.load(opened(phi, max_length)), [Example.of([3], ids(n - 1)) for n in lengths]
    assert model.packed == (max_length <= LIMIT)
    expected = torch.cat([oracle.logprobs(oracle.causal(phi), each.ids, each.mask) for each in examples])
    assert_close(model(pack(examples)).logprobs, expected, atol=1e-5, rtol=0)


@pytest.mark.invariant(number=7)
def test_a_pair_whose_replies_end_on_both_sides_of_the_limit_gets_each_ones_score(tmp_path):
    folder = tiny.build(tmp_path, "phi3", auto_class=AutoModelForSequenceClassification, num_labels=1, **OPTIONS)
    pair = Comparison(ids(20), [ids(2), ids(9)])
    expected = [oracle.score(oracle.classifier(folder), pair.prompt + reply) for reply in pair.replies]
    assert RewardModel.load(opened(folder))(pack([pair])).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.invariant(number=20)
def test_a_reply_that_crosses_the_limit_is_sampled_and_scored_as_each_of_its_prefixes_alone(phi):
    model, plain, prompts = LanguageModel.load(opened(phi)), oracle.causal(phi), [ids(n) for n in (3, 20, 22, 30)]
    replies = Sampler(model, [], loose_settings(max_new_tokens=8), strategy()).sample(prompts, (0,), 0.7)
    expected = [
        (oracle.logits(plain, prompt + reply.ids[:place])[-1] / 0.7).log_softmax(-1)[token].item()
        for prompt, reply in zip(prompts, replies, strict=True)
        for place, token in enumerate(reply.ids)
    ]
    assert [each for reply in replies for each in reply.logprobs] == pytest.approx(expected, abs=1e-4)
    examples = [Example.of(prompt, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
    assert model(pack(examples), temperature=0.7).logprobs.tolist() == pytest.approx(expected, abs=1e-4)
