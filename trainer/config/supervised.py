"""The settings of SFT and of the reward model."""

from typing import Any, ClassVar, Literal

from pydantic import Field, ValidationInfo, field_validator

from kfp_rlhf.trainer.config.common import SupervisedSettings


class SftSettings(SupervisedSettings):
    """Fine-tune a causal model on conversations."""

    stage: ClassVar[str] = "sft"

    train_on: Literal["all", "last"] = "all"
    """Which assistant turns are in the loss."""
    lora_control_tokens: bool | None = Field(None, validate_default=True)
    """With LoRA, also train the rows of the chat template's control tokens, such as the end of turn. By default on."""

    @field_validator("lora_control_tokens")
    @classmethod
    def _on_under_lora(cls, given: bool | None, info: ValidationInfo) -> bool | None:
        """A base model may never have seen those tokens, and no adapter can tell equal rows apart."""
        return given is not False if info.data.get("lora_rank") else None

    def fingerprinted(self) -> dict[str, Any]:
        values = super().fingerprinted()
        if self.lora_control_tokens is False:  # The same work as with no value.
            del values["lora_control_tokens"]
        return values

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
