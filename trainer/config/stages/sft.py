"""Fine-tune a causal model on conversations."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from kfp_rlhf.trainer.config.common import SupervisedSettings
from kfp_rlhf.trainer.config.declaration import Metrics, Phase, with_cuts
from kfp_rlhf.trainer.config.kinds import INSTRUCTIONS


class SftSettings(SupervisedSettings):
    stage = "sft"
    function = "kfp_rlhf.trainer.stages.sft:sft"
    phase = Phase.SFT
    version = 2
    curves = {"loss": "SFT loss"}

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
        return (INSTRUCTIONS,)

    @classmethod
    def headline(cls, metrics: Metrics) -> str:
        if metrics["heldout_loss"] is None:
            return with_cuts(f"{metrics['steps']} steps; nothing held out", metrics)
        before, after = metrics["heldout_loss_before"], metrics["heldout_loss"]
        return with_cuts(f"held-out loss {before:.3f} -> {after:.3f}", metrics)
