import pytest
from torch.testing import assert_close

from kfp_rlhf.trainer.config.mixtures import UPCYCLED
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
