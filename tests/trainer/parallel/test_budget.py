import pytest
import torch

from kfp_rlhf.trainer.config.strategies import Sharding
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.models.attention import PACKED_MODEL_TYPES
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.parallel import budget
from tests import tiny
from tests.stages import loose_settings, opened, settings_of, strategy


def placed(folder, **values):
    engine, model = strategy(**values), LanguageModel.load(opened(folder))
    model.make_trainable(loose_settings(**values))
    engine.learner(model, loose_settings(**values))
    return engine, model


def kept_bytes(model, sequences):
    """What autograd keeps of a pass through the body, over sequences of 32 tokens."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    batch = pack([Example.of([first] * 32, []) for first in range(sequences)])
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor), model.autocast():
        states = model.hidden(batch)
    assert states.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("values", [{}, {"precision": "bf16"}, {"lora_rank": 2}], ids=str)
@pytest.mark.parametrize("architecture", sorted(PACKED_MODEL_TYPES))
def test_the_estimate_bounds_what_autograd_keeps_for_a_token(tiny_model, architecture, values):
    _, model = placed(tiny_model(architecture), **values)
    kept = (kept_bytes(model, 4) - kept_bytes(model, 2)) / 64
    depth = model.model.config.num_hidden_layers  # The estimate has one block more, for the backward pass.
    assert kept <= budget.activation_bytes(model) * depth / (depth + 1) <= 3 * kept


def test_the_estimate_counts_each_expert_that_a_token_of_gemma_4_visits(tmp_path):
    experts = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 8, "moe_intermediate_size": 128}
    _, model = placed(tiny.build(tmp_path, "gemma4_text", **experts))
    kept = (kept_bytes(model, 4) - kept_bytes(model, 2)) / 64
    assert kept <= budget.activation_bytes(model) <= 3 * kept


@pytest.mark.parametrize(
    ("sharding", "bytes_a_weight"), [(Sharding.NOTHING, 6), (Sharding.GRADIENTS, 3), (Sharding.WEIGHTS, 1)]
)
def test_room_is_kept_for_a_ranks_share_of_the_gradients_and_for_rounded_copies(tiny_model, sharding, bytes_a_weight):
    engine, model = placed(tiny_model("llama"), precision="bf16")
    assert budget.gradient_bytes(model, sharding, ranks=4) == bytes_a_weight * model.model.num_parameters()
    frozen = engine.frozen(LanguageModel.load(opened(tiny_model("llama")))).requires_grad_()  # As Gemini's are.
    assert budget.gradient_bytes(frozen, sharding, ranks=4) == 0


def test_room_is_kept_for_weights_that_come_to_the_device_only_to_run(tiny_model):
    model = strategy(offload_inference_models=True).frozen(LanguageModel.load(opened(tiny_model("llama"))))
    assert budget.passing_bytes(model, Sharding.NOTHING) == 4 * model.model.num_parameters()
    assert budget.passing_bytes(model, Sharding.WEIGHTS) == 8 * model.model.num_parameters()  # It has two blocks.


def test_the_default_pass_grows_with_the_free_memory_between_its_limits(tiny_model, monkeypatch):
    def tokens(room, **values):
        engine, model = placed(tiny_model("llama"), **values)
        monkeypatch.setattr(budget, "_HOST_BYTES", room * budget.activation_bytes(model) / budget._ACTIVATION_SHARE)
        return engine.micro_batch_tokens(model)

    assert [tokens(room) for room in (1, 1100, 1600, 10**6)] == [512, 1024, 1536, 2048]
    assert tokens(1, micro_batch_tokens=5000) == 5000


def test_the_device_does_not_size_a_padded_pass_or_one_that_drops_tokens(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "_HOST_BYTES", 0)
    for folder in tiny_model("bloom"), tiny.build(tmp_path, "openmoe", capacity_factor=1.25):
        engine, model = placed(folder)
        assert engine.micro_batch_tokens(model) == 2048
    values = {"model": "-", "data": "-", "output": "-", "capacity_factor": 1.25}
    assert settings_of("moe", **values).fingerprinted()["micro_batch_tokens"] == 2048
