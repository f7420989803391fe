"""A stage's memory by role. Each role's model is set up as the stage would, but with weights that have no values."""

from collections.abc import Callable

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel, AutoModelForCausalLM, PreTrainedConfig

from kfp_rlhf.trainer.config import MoeSettings, PpoSettings, RewardSettings
from kfp_rlhf.trainer.config.common import TrainSettings
from kfp_rlhf.trainer.config.mesh import plan_mesh, shape_of
from kfp_rlhf.trainer.config.mixtures import UPCYCLED
from kfp_rlhf.trainer.config.strategies import STRATEGIES
from kfp_rlhf.trainer.memory import Memory, mesh_memory, state_memory
from kfp_rlhf.trainer.models.census import config_of, count, skeleton
from kfp_rlhf.trainer.models.experts import mixture_config, plan_routing
from kfp_rlhf.trainer.models.grouped import experts_in
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel.strategy import compute_dtype

# An input's address -> the model that it descends from, and any `moe` stage on the way.
Origin = Callable[[str], tuple[ModelSource, MoeSettings | None]]


def memory_by_role(
    settings: TrainSettings, origin: Origin, processes: int, per_node: int, on_gpus: bool
) -> dict[str, Memory]:
    auto_is_half = settings.precision == "auto" and on_gpus
    half = auto_is_half or compute_dtype(settings.precision, torch.device("cpu")) != torch.float32
    networks = _networks(settings, origin)
    if isinstance(settings, MoeSettings) and settings.chosen_plugin:
        model = networks["model"]
        mesh = plan_mesh(settings, processes, per_node, shape_of(model.model.config.to_dict(), settings))
        experts = {weight for module in experts_in(model) for weight in module.parameters()}
        parts = count(model, among=experts), count(model, among=set(model.parameters()) - experts)
        return {"model": mesh_memory(*parts, mesh, settings.zero_stage, half)}

    groups = settings.groups() if isinstance(settings, PpoSettings) else {}
    offload = isinstance(settings, PpoSettings) and settings.offload_inference_models
    places = {role: (group.strategy, group.size) for role, group in groups.items()}
    return {
        role: state_memory(count(network), STRATEGIES[strategy], ranks, half, offload)
        for role, network in networks.items()
        for strategy, ranks in [places.get(role, (settings.strategy, processes))]
    }


def _networks(settings: TrainSettings, origin: Origin) -> dict[str, Network]:
    def trained(auto_class: object, config: PreTrainedConfig) -> Network:
        network = Network(skeleton(auto_class, config))
        with torch.device("meta"):
            network.make_trainable(settings)
        return network

    def frozen(auto_class: object, config: PreTrainedConfig) -> Network:
        return Network(skeleton(auto_class, config)).requires_grad_(False)

    source, moe = origin(settings.model)
    config = _config(source, settings if isinstance(settings, MoeSettings) else moe)
    if isinstance(settings, RewardSettings):
        network = trained(AutoModel, config)
        network.freeze_bottom(settings.freeze_layer_ratio, embeddings=not settings.added_tokens)
        return {"model": network}
    if not isinstance(settings, PpoSettings):
        return {"model": trained(AutoModelForCausalLM, config)}

    reward = _config(*origin(settings.reward_model))
    # The stage compares the tokenizers. Their sizes tell nearly as much.
    reads_the_policy = type(reward) not in MODEL_FOR_MASKED_LM_MAPPING and reward.vocab_size >= config.vocab_size
    critic = reward if reads_the_policy else config
    if settings.critic_model:
        critic = _config(*origin(settings.critic_model))
    has_reference = not settings.lora_rank or "reference" in settings.groups()
    return {
        "actor": trained(AutoModelForCausalLM, config),
        "critic": trained(AutoModel, critic),
        **({"reference": frozen(AutoModelForCausalLM, config)} if has_reference else {}),
        "reward_model": frozen(AutoModel, reward),
    }


def _config(source: ModelSource, moe: MoeSettings | None) -> PreTrainedConfig:
    config = config_of(source)
    if moe is None:
        return config
    routing = plan_routing(config, moe.num_experts, moe.top_k)
    return mixture_config(config, routing) if config.model_type in UPCYCLED else config
