"""The settings of the stages that sample replies, and of their rollout engines."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from kfp_rlhf.trainer.config.base import Use
from kfp_rlhf.trainer.config.common import ModelStageSettings, SamplingSettings
from kfp_rlhf.trainer.config.kinds import PROMPTS

# vLLM refuses a higher one, and raises a lower one to 0.01 with only a warning.
VLLM_TEMPERATURES = (0.01, 2.0)


class RolloutSettings(SamplingSettings, ModelStageSettings):
    """A stage that samples replies to prompts."""

    rollout_engine: Literal["vllm"] | None = None
    """`vllm` writes the replies with vLLM, on each process's own GPU. By default the built-in sampler writes them."""
    vllm_gpu_memory_utilization: Annotated[float, Use.PLACEMENT] = Field(0.3, gt=0, lt=1)
    """The share of a GPU's memory for vLLM's copy of the model and its KV cache. It is freed between rollouts."""

    @model_validator(mode="after")
    def _leaves_room_for_a_prompt(self) -> Self:
        if self.max_new_tokens and self.max_length and self.max_new_tokens >= self.max_length:
            raise ValueError(
                f"max_new_tokens ({self.max_new_tokens}) leaves no room for a prompt in max_length "
                f"({self.max_length}). Lower the first, or raise the second"
            )
        return self

    def kinds(self) -> tuple[str, ...]:
        return (PROMPTS,)

    @model_validator(mode="after")
    def _vllm_can_do_it(self) -> Self:
        if self.rollout_engine is None:
            self._refuse_without_vllm("vllm_gpu_memory_utilization")
        elif self.temperature and not VLLM_TEMPERATURES[0] <= self.temperature <= VLLM_TEMPERATURES[1]:
            raise ValueError(
                "vLLM samples only at temperatures from {:g} to {:g}. ".format(*VLLM_TEMPERATURES)
                + "Change temperature, or leave rollout_engine out"
            )
        return self

    def _refuse_without_vllm(self, name: str) -> None:
        if getattr(self, name) != type(self).model_fields[name].default:
            raise ValueError(f"{name} applies only to vLLM. Set rollout_engine to `vllm`, or leave {name} out")

    def extras(self) -> set[str]:
        return super().extras() | ({self.rollout_engine} if self.rollout_engine else set())
