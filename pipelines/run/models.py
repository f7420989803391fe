"""The refusals that a stage would raise on reading its models' configurations, found before any stage runs."""

from collections.abc import Iterator, Mapping

from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.run.memory import origins
from kfp_rlhf.trainer.config import ArtifactType, StageSettings, TrainSettings, Use
from kfp_rlhf.trainer.config.strategies import GEMINI, STRATEGIES
from kfp_rlhf.trainer.errors import InputError, prefixed
from kfp_rlhf.trainer.generation.vllm_engine import require_text_model
from kfp_rlhf.trainer.models.language import require_causal_config
from kfp_rlhf.trainer.models.reward import require_scorable
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel.estimate import Origin, input_config, network_of
from kfp_rlhf.trainer.parallel.strategy import require_fit_for_gemini


def check_models(recipe: Recipe, root: str, models: Mapping[str, ModelSource]) -> Iterator[str]:
    origin = origins(recipe, root, models)
    for step, request in recipe.requests(root).items():
        settings, values = request.settings, dict(request.settings)
        names = [name for name in settings.marked(Use.MODEL) if values[name]]
        found = {name: origin(values[name])[0] for name in names}
        sources = {name: source for name, source in found.items() if not source.function and not source.is_endpoint}
        if values.get("trust_remote_code") and any(each.trusting(True).without_code for each in sources.values()):
            yield f"The models of {step} are not checked, for a check runs no model's own code."
        elif sources:
            with prefixed(f"{step} cannot run."):
                configs = {name: input_config(name, settings, origin) for name in sources}
                for name, config in configs.items():
                    _require_fit(settings, name, config, sources[name].uri)
                if isinstance(settings, TrainSettings):
                    _require_trainable(settings, origin)
            yield f"{step} can take its models: {', '.join(f'{n} {c.model_type}' for n, c in configs.items())}."


def _require_fit(settings: StageSettings, name: str, config: PreTrainedConfig, uri: str) -> None:
    """An input that an earlier step makes is known by the model that it descends from."""
    declared, values = settings.inputs()[name], dict(settings)
    if not declared.takes(ArtifactType.REWARD):
        require_causal_config(config, uri)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        if positions and (values.get("max_new_tokens") or 0) >= positions:
            raise InputError(
                f"{uri} takes {positions} tokens, which leaves no room for a prompt. Lower max_new_tokens."
            )
    elif settings.makes is ArtifactType.REWARD:
        require_scorable(config, uri)
    elif declared.also_takes and (type(config) in MODEL_FOR_MASKED_LM_MAPPING or config.is_encoder_decoder):
        raise InputError(f"{name}: {uri} is a {config.model_type} model, and a critic must be a decoder.")
    if name == "model":
        settings.require_architecture(config.model_type)
        if values.get("rollout_engine"):
            require_text_model(config, uri)


def _require_trainable(settings: TrainSettings, origin: Origin) -> None:
    """Sets up each role as the stage would, with weights that have no values."""
    for name, role in settings.roles().items():
        network = network_of(role, settings, origin)
        group = settings.ray_groups().get(name)
        if STRATEGIES[group.strategy if group else settings.strategy].engine == GEMINI:
            require_fit_for_gemini(network)
        if settings.use_kernels or settings.strategy.startswith("fsdp"):
            network.blocks()
