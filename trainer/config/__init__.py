"""Settings, and the declarations of the stages and of the kinds of data. Nothing in this folder imports torch.

One field gives a setting's flag, its recipe key, its help and its line in the reference page.
"""

from kfp_rlhf.trainer.config.base import ArtifactType, Input, Settings, Use
from kfp_rlhf.trainer.config.declaration import Phase, StageSettings
from kfp_rlhf.trainer.config.kinds import KINDS
from kfp_rlhf.trainer.config.stages import STAGES

__all__ = ["KINDS", "STAGES", "ArtifactType", "Input", "Phase", "Settings", "StageSettings", "Use"]
