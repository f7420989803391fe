"""The settings of every stage. One field gives the flag, the recipe key, the help and the reference page."""

from kfp_rlhf.trainer.config.base import Settings, StageSettings, Use
from kfp_rlhf.trainer.config.commands import GenerateSettings, InspectSettings, ScoreSettings
from kfp_rlhf.trainer.config.evaluate import EvaluateSettings, RewardGateSettings
from kfp_rlhf.trainer.config.moe import MoeSettings
from kfp_rlhf.trainer.config.ppo import PpoSettings
from kfp_rlhf.trainer.config.prepare import KINDS, PrepareSettings
from kfp_rlhf.trainer.config.supervised import RewardSettings, SftSettings

STAGES: dict[str, type[StageSettings]] = {
    settings.stage: settings
    for settings in (PrepareSettings, SftSettings, RewardSettings, PpoSettings, MoeSettings, EvaluateSettings)
}

__all__ = [
    "KINDS",
    "STAGES",
    "EvaluateSettings",
    "GenerateSettings",
    "InspectSettings",
    "MoeSettings",
    "PpoSettings",
    "PrepareSettings",
    "RewardGateSettings",
    "RewardSettings",
    "ScoreSettings",
    "Settings",
    "SftSettings",
    "StageSettings",
    "Use",
]
