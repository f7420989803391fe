import json
import shutil

import pytest
from torch.testing import assert_close

from kfp_rlhf.trainer.config.mixtures import UPCYCLED
from kfp_rlhf.trainer.data import Example
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.experts import Routing, plan_routing, upcycle
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import oracle, tiny
from tests.stages import opened


@pytest.mark.invariant(number=32)
@pytest.mark.parametrize("architecture", UPCYCLED)
@pytest.mark.parametrize(("routing", "tied"), [(Routing(4, 2), False), (Routing(3, 1), True)])
def test_a_dense_model_turned_into_experts_gives_the_same_logits(tmp_path, architecture, routing, tied):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    dense = tiny.build(tmp_path / "dense", architecture, tie_word_embeddings=tied, rope_parameters=rope)
    upcycle(LanguageModel.load(opened(dense)).model, routing).save_pretrained(tmp_path / "mixture")

    mixture, ids = oracle.causal(tmp_path / "mixture"), list(range(10, 50))
    assert_close(oracle.logits(mixture, ids), oracle.logits(oracle.causal(dense), ids), atol=1e-5, rtol=0)
    assert mixture.config.model_type == UPCYCLED[architecture]
    assert plan_routing(mixture.config, None, None) == routing
    assert (mixture.lm_head.weight is mixture.model.embed_tokens.weight) == tied


_SLIDING = {"use_sliding_window": True, "sliding_window": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.invariant(number=32)
@pytest.mark.parametrize(
    ("architecture", "written"),
    [
        ("llama", {"sliding_window": 4, "router_jitter_noise": 0.5}),  # A Llama ignores both, and a Mixtral would not.
        (
            "llama",
            {"rope_parameters": None, "rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        ),
        ("llama", {"rms_norm_eps": None, "rope_parameters": None, "hidden_act": "gelu"}),  # The defaults differ.
        ("mistral", {"sliding_window": 4}),
        ("qwen2", _SLIDING | {"layer_types": None, "max_window_layers": 1}),
        ("qwen2", _SLIDING | {"layer_types": None, "max_window_layers": 2}),
        ("qwen2", {"rope_parameters": _YARN, "qkv_bias": False, "decoder_sparse_step": 2}),
        ("qwen3", _SLIDING | {"layer_types": None, "max_window_layers": 0}),
        ("qwen3", _SLIDING | {"layer_types": None, "max_window_layers": 2, "mlp_only_layers": [0]}),
    ],
)
def test_the_logits_stay_whatever_the_dense_models_configuration(tiny_model, tmp_path, architecture, written):
    dense = shutil.copytree(tiny_model(architecture), tmp_path / "dense")
    values = json.loads((dense / "config.json").read_text()) | written
    (dense / "config.json").write_text(json.dumps({k: v for k, v in values.items() if written.get(k, 0) is not None}))
    pretrained, ids = opened(dense), list(range(10, 50))
    mixture = LanguageModel(upcycle(LanguageModel.load(pretrained).model, plan_routing(pretrained.config, 4, 2)))
    mixture.export(pretrained, tmp_path / "mixture")

    plain, example = oracle.causal(dense), Example.of(ids[:1], ids[1:])
    assert_close(oracle.logits(oracle.causal(tmp_path / "mixture"), ids), oracle.logits(plain, ids), atol=1e-5, rtol=0)
    assert_close(mixture(pack([example])).logprobs, oracle.logprobs(plain, ids, example.mask), atol=1e-5, rtol=0)
    exported = json.loads((tmp_path / "mixture/config.json").read_text())
    assert all(exported[name] == written[name] for name in written.keys() & {"rope_theta", "rope_scaling"})


def test_a_window_in_some_layers_that_the_mixture_cannot_have_is_refused(tmp_path):
    with pytest.raises(InputError, match="sliding window in only some layers"):
        plan_routing(opened(tiny.build(tmp_path, "qwen3", **tiny.WINDOWED["qwen3"])).config, None, None)


@pytest.mark.parametrize(
    ("architecture", "num_experts", "top_k", "message"),
    [
        ("gpt2", None, None, "A gpt2 model cannot become a mixture of experts"),
        ("llama", 2, 3, r"top_k \(3\) is more than num_experts \(2\)"),
        ("mixtral", 8, None, "with num_experts 4, not 8"),
        ("olmoe", None, 1, "with top_k 2, not 1"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_refused(tiny_model, architecture, num_experts, top_k, message):
    with pytest.raises(InputError, match=message):
        plan_routing(opened(tiny_model(architecture)).config, num_experts, top_k)
