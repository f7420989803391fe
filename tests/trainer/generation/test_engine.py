"""What every rollout engine does."""

import pytest
import torch

from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.generation.engine import start_engine
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.stages.sft import cross_entropy
from tests import oracle
from tests.stages import loose_settings, opened

PROMPT, TAUGHT = [5, 9, 11], [20, 21, 22]


@pytest.mark.usefixtures("vllm_stand_in")
@pytest.mark.parametrize("lora_rank", [0, 8])
@pytest.mark.parametrize("name", [None, "vllm"])
def test_it_samples_from_the_new_weights_while_training_goes_on(tiny_model, name, lora_rank):
    settings = loose_settings(rollout_engine=name, max_new_tokens=3, temperature=0.1, lora_rank=lora_rank)
    pretrained, strategy, plain = (
        opened(tiny_model("llama")),
        strategy_for(settings),
        oracle.causal(tiny_model("llama")),
    )
    engine_for, model = start_engine(pretrained, settings, strategy), LanguageModel.load(pretrained)
    torch.manual_seed(0)
    model.make_trainable(settings)
    learner, engine = strategy.learner(model, settings), engine_for(model, [])
    examples, replies = [Example.of(PROMPT, TAUGHT)], []

    for _ in range(2):
        engine.update_weights(learner.weights_on_every_rank())
        replies += engine.sample([PROMPT], (0,))
        plain.load_state_dict(dict(learner.whole_weights()))
        drawn = Example.of(PROMPT, replies[-1].ids)
        expected = oracle.logprobs(plain, drawn.ids, drawn.mask, 0.1).tolist()
        assert (replies[-1].engine_logprobs if name else replies[-1].logprobs) == pytest.approx(expected, abs=1e-3)
        for _ in range(20):
            learner.backward(cross_entropy(examples, strategy.device), examples)
            learner.step(2e-2)
    assert replies[0].ids != TAUGHT == replies[1].ids
