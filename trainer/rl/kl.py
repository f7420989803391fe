"""The weight of the KL penalty."""

from dataclasses import dataclass
from typing import Any


@dataclass
class KlController:
    """Fixed without a target. With one, the proportional controller of Ziegler et al. (2019)."""

    coef: float
    target: float | None
    horizon: int

    def update(self, kl: float, replies: int) -> None:
        if self.target is not None:
            error = min(max(kl / self.target - 1, -0.2), 0.2)
            self.coef *= 1 + error * min(replies / self.horizon, 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {"coef": self.coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.coef = state["coef"]
