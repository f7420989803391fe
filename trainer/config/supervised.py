"""The settings of SFT and of the reward model."""

from typing import ClassVar, Literal

from pydantic import Field

from kfp_rlhf.trainer.config.common import SupervisedSettings


class SftSettings(SupervisedSettings):
    """Fine-tune a causal model on conversations."""

    stage: ClassVar[str] = "sft"

    train_on: Literal["all", "last"] = "all"
    """Which assistant turns are in the loss."""

    def kinds(self) -> tuple[str, ...]:
        return ("instructions",)


class RewardSettings(SupervisedSettings):
    """Train a reward model on preferences, and measure it on held-out pairs."""

    stage: ClassVar[str] = "reward"

    loss_fn: Literal["log_sig", "log_exp"] = "log_sig"
    """The pairwise loss: -log sigmoid(margin), or log(1 + exp(-margin)), which is the same function."""
    freeze_layer_ratio: float = Field(0.0, ge=0, le=1)
    """Freeze the bottom int(layers x ratio) blocks, and the embeddings below them."""
    eval_interval: int = Field(100, ge=0)
    """Steps between measurements on the held-out pairs; 0 measures only at the end."""

    def kinds(self) -> tuple[str, ...]:
        return ("preferences",)
