"""Of a multimodal model, only the text model trains."""

import re

import pytest

from kfp_rlhf.trainer.models.reward import RewardModel
from tests import families
from tests.stages import loose_settings, opened


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3", "qwen3_5"])
def test_freezing_half_of_the_layers_freezes_the_first_text_block(tmp_path, model_type):
    model = RewardModel.start_from(opened(families.build(tmp_path, model_type)))
    model.make_trainable(loose_settings())
    model.freeze_bottom(0.5, embeddings=True)
    names = [name for name, weight in model.model.named_parameters() if weight.requires_grad]
    assert {re.sub(r"(layers\.\d+)\..*", r"\1", name) for name in names} == {
        "model.language_model.layers.1",
        "model.language_model.norm.weight",
        "score.weight",
    }
