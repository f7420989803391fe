"""The settings of `rlhf bench`."""

from typing import Any

from pydantic import Field, create_model

from kfp_rlhf.trainer.config.base import Settings, Uri
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings

# OPT's sizes: the width, the MLP's width, the layers and the heads.
OPT_SIZES = {
    "125m": (768, 3072, 12, 12),
    "350m": (1024, 4096, 24, 16),
    "700m": (1280, 5120, 36, 20),
    "1.3b": (2048, 8192, 24, 32),
    "2.7b": (2560, 10240, 32, 32),
    "3.5b": (3072, 12288, 32, 32),
    "5.5b": (3840, 15360, 32, 32),
    "6.7b": (4096, 16384, 32, 32),
    "10b": (5120, 20480, 32, 32),
    "13b": (5120, 20480, 40, 40),
}

_FROM_PPO = (
    *("strategy", "precision", "lora_rank", "gradient_checkpointing", "use_kernels", "offload_inference_models"),
    *("cuda_mem_frac", "micro_batch_tokens", "sampler_batch_size", "ptx_coef"),
)
_fields: dict[str, Any] = {
    name: (field.annotation, field) for name in _FROM_PPO for field in [PpoSettings.model_fields[name]]
}
_AsInPpo: Any = create_model("_AsInPpo", __base__=Settings, **_fields)


class BenchSettings(_AsInPpo):
    """Measure PPO's speed and memory on this machine, with random weights and prompts."""

    model: Uri = "125m"
    """The actor's shape: any model, or OPT's 125m, 350m, 700m, 1.3b, 2.7b, 3.5b, 5.5b, 6.7b, 10b or 13b."""
    critic_model: Uri | None = None
    """The shape of the critic and of the reward model. By default the actor's."""
    prompt_length: int = Field(256, ge=1)
    """Tokens in a prompt."""
    max_new_tokens: int = Field(256, ge=1)
    """Tokens in a reply."""
    rollout_size: int = Field(8, ge=1)
    """Prompts in an iteration."""
    batch_size: int = Field(8, ge=1)
    """Replies in a minibatch, over all processes."""
    ppo_epochs: int = Field(1, ge=1)
    """Passes over each rollout."""
    steps: int = Field(2, ge=1)
    """Iterations to measure, after one that warms up."""
    nproc: int = Field(1, ge=1)
    """Processes."""

    def for_ppo(self) -> dict[str, Any]:
        """The settings of the run that is measured. It reads no input, and writes no output."""
        given = self.model_dump(exclude={"critic_model", "prompt_length", "steps", "nproc"})
        unused = dict.fromkeys(("model", "reward_model", "data", "output"), "-")
        return given | unused | {"max_length": self.prompt_length + self.max_new_tokens + 1}
