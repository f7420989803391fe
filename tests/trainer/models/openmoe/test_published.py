import fractions

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.openmoe.published import TOKENIZER_COMMIT
from tests import hub_server, openmoe, oracle, tiny
from tests.stages import opened

hub = hub_server.hub


def assert_loads(name):
    pretrained = opened(name)
    examples = [pretrained.renderer.example(row["messages"]) for row in tiny.conversations(3)]
    model = LanguageModel.load(pretrained)
    assert model.packed
    assert -model(pack(examples)).logprobs.mean().item() == pytest.approx(openmoe.mean_loss(examples), abs=1e-5)


@pytest.mark.parametrize(
    ("pickled", "shards", "model_type"), [(False, 1, None), (False, 3, "llama"), (True, 2, "llama")]
)
def test_a_checkpoint_loads_in_each_form(tmp_path, pickled, shards, model_type):
    assert_loads(openmoe.write(tmp_path, pickled, shards, model_type=model_type))


def test_a_hub_checkpoint_gets_the_tokenizer_of_umt5_at_a_fixed_commit(hub, tmp_path):
    hub.push("hpcai-tech/openmoe-base", openmoe.write(tmp_path / "model", pickled=True, tokenizer=False))
    with pytest.raises(InputError, match=r"Put the tokenizer\.json .* of google/umt5-small beside the weights"):
        opened("hpcai-tech/openmoe-base")
    openmoe.write_tokenizer(tmp_path / "umt5")
    hub.commits[TOKENIZER_COMMIT] = hub.commits[hub.push("google/umt5-small", tmp_path / "umt5")]
    hub.refs["google/umt5-small"] = {TOKENIZER_COMMIT: TOKENIZER_COMMIT}
    hub.fail("umt5.*tokenizer_config", 503, times=1)
    with pytest.raises(RlhfError, match="503") as failure:
        opened("hpcai-tech/openmoe-base")
    assert failure.value.exit_code == 1
    assert_loads("hpcai-tech/openmoe-base")


def test_saving_gives_back_the_published_tensors(adopted, tmp_path):
    oracle.causal(adopted).save_pretrained(tmp_path)
    assert_close(oracle.weights(tmp_path), openmoe.WEIGHTS, atol=0, rtol=0)


def test_a_text_starts_with_the_pad_token_and_a_reply_ends_with_the_end_token(published, tmp_path):
    pretrained, (the, cat) = opened(published, chat_template="plain"), map(openmoe.PIECES.index, ("▁the", "▁cat"))
    example = pretrained.renderer.example(tiny.turns("the", " cat"))
    assert (example.ids, example.mask) == ([0, the, cat, 1], [False, False, True, True])
    assert pretrained.renderer.stop_ids == [1]
    assert opened(published).renderer.example(tiny.turns("<pad> the", "cat </s> cat")).ids.count(0) == 1
    pretrained.tokenizer.save_pretrained(tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path)("the cat").input_ids == [0, the, cat]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_experts": None, "head_dim": None}, "config.json lacks head_dim, num_experts"),
        ({"hidden_size": "16"}, "hidden_size"),
        ({"hidden_act": "gelu"}, "where OpenMoE has 'swiglu'"),
        ({"moe_layer_interval": 0}, "moe_layer_interval must be from 1 to the 4 layers"),
        ({"num_experts": 1}, "num_experts_per_tok must be from 1 to the 1 experts"),
        ({"capacity_factor": 0}, "capacity_factor must be above 0"),
        ({"num_experts": 4}, "no weights of the right shape for model.layers.1.mlp.experts"),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, config, message):
    with pytest.raises(InputError, match=message):
        LanguageModel.load(opened(openmoe.write(tmp_path, **config)))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (openmoe.WEIGHTS | {"rate": fractions.Fraction(1, 3)}, "hold more than tensors"),
        ({name: w for name, w in openmoe.WEIGHTS.items() if "1.mlp.experts.wi_up" not in name}, "layers.1.mlp.experts"),
    ],
)
def test_a_pickle_with_more_or_less_than_the_tensors_is_refused(tmp_path, weights, message):
    torch.save(weights, openmoe.write(tmp_path, pickled=True) / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        LanguageModel.load(opened(tmp_path))
