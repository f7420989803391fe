import json
import shutil

import pytest
import torch

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.generation.sampler import Sampler
from kfp_rlhf.trainer.generation.served import ServedSampling
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import oracle
from tests.stages import loose_settings, opened, strategy


@pytest.fixture
def served_with(tiny_model, tmp_path):
    def copy(**options):
        folder = shutil.copytree(tiny_model("gpt2"), tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(options))
        return opened(folder)

    return copy


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.5},
        {"top_k": 0, "min_p": 0.3, "no_repeat_ngram_size": 1, "suppress_tokens": [9], "min_new_tokens": 3},
    ],
)
def test_each_token_is_drawn_as_generate_would_draw_it(served_with, options):
    policy, prompts = served_with(do_sample=True, **options), [[11, 12, 13], [14]]
    served, stop_ids = ServedSampling.of(policy, None), policy.renderer.stop_ids
    sampler = Sampler(LanguageModel.load(policy), stop_ids, loose_settings(max_new_tokens=5), strategy(), served)
    model = oracle.causal(policy.folder)
    for prompt, reply in zip(prompts, sampler.sample(prompts, (0,)), strict=True):
        for place, token in enumerate(reply.ids):
            ids, least = torch.tensor([prompt + reply.ids[:place]]), int(place < options.get("min_new_tokens", 0))
            asked = {"max_new_tokens": 1, "min_new_tokens": least, "eos_token_id": stop_ids, "output_scores": True}
            [scores] = model.generate(ids, attention_mask=ids >= 0, return_dict_in_generate=True, **asked).scores
            assert reply.logprobs[place] == pytest.approx(scores.log_softmax(-1)[0, token].item(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "temperature", "applied"),
    [
        ({}, None, {"temperature": 0.7}),
        ({"do_sample": True, "top_p": 1.0, "repetition_penalty": 1.0}, None, {"temperature": 1.0}),
        ({"do_sample": False}, None, {"temperature": 0.7, "top_k": 1}),
        ({"do_sample": True, "temperature": 0.3, "top_k": 5}, 0.9, {"temperature": 0.9, "top_k": 5}),
    ],
)
def test_the_models_own_options_apply_but_for_a_temperature_that_is_given(served_with, options, temperature, applied):
    assert ServedSampling.of(served_with(**options), temperature).options == applied


def test_an_option_that_cannot_be_applied_is_named(served_with):
    assert ServedSampling.of(served_with(num_beams=4), None).not_applied == ["num_beams"]


def test_an_option_that_is_not_valid_is_refused(served_with):
    with pytest.raises(InputError, match=r"generation_config\.json of .* is not valid: `top_p`"):
        ServedSampling.of(served_with(top_p=7), None)
