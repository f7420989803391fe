"""The settings of mixture-of-experts fine-tuning."""

from typing import Any, ClassVar

from pydantic import Field

from kfp_rlhf.trainer.config.supervised import SftSettings


class MoeSettings(SftSettings):
    """Fine-tune a mixture-of-experts model. A dense model is first turned into one."""

    stage: ClassVar[str] = "moe"
    version: ClassVar[int] = 2

    num_experts: int | None = Field(None, ge=2)
    """Experts to copy a dense model's MLP into. By default 4. A mixture of experts keeps its own number."""
    top_k: int | None = Field(None, ge=1)
    """Experts that each token visits. By default 2, or a mixture of experts' own number."""
    router_aux_loss_factor: float = Field(0.01, ge=0)
    """The weight of the balance loss."""
    router_z_loss_factor: float = Field(1e-4, ge=0)
    """The weight of the z-loss on the routers' logits."""
    z_loss_factor: float = Field(1e-4, ge=0)
    """The weight of the z-loss on the output logits."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each target's probability that is spread over the vocabulary."""
    capacity_factor: float | None = Field(None, gt=0)
    """For OpenMoE in one process: drop tokens as the original did, which trained at 1.25. Unset, none is dropped."""

    def fingerprinted(self) -> dict[str, Any]:
        # Which tokens are dropped depends on how a step is cut into passes.
        passes = {"micro_batch_tokens": self.micro_batch_tokens} if self.capacity_factor else {}
        return super().fingerprinted() | passes
