"""OpenMoE, which transformers lacks. Importing this package makes it known to transformers' Auto classes.

It follows one reading of ColossalAI 0.3.6's source, as does the NumPy pass that the tests compare it with, so a mistake
in that reading would be in both. It differs from the original on purpose in four ways:

- No token is dropped, unless `capacity_factor` is set.
- Cached decoding agrees with a full pass. The original rotates a decoded token's query one position too far.
- `position_ids` and padding masks are obeyed.
- The router has no noise option. The original's is off by default.
"""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

from kfp_rlhf.trainer.models.openmoe.config import OpenMoeConfig
from kfp_rlhf.trainer.models.openmoe.keys import PUBLISHED_KEYS
from kfp_rlhf.trainer.models.openmoe.model import OpenMoeForCausalLM, OpenMoeForSequenceClassification, OpenMoeModel

__all__ = ["OpenMoeConfig", "OpenMoeForCausalLM", "OpenMoeForSequenceClassification", "OpenMoeModel"]

AutoConfig.register(OpenMoeConfig.model_type, OpenMoeConfig)
AutoModel.register(OpenMoeConfig, OpenMoeModel)
AutoModelForCausalLM.register(OpenMoeConfig, OpenMoeForCausalLM)
AutoModelForSequenceClassification.register(OpenMoeConfig, OpenMoeForSequenceClassification)
register_checkpoint_conversion_mapping(OpenMoeConfig.model_type, PUBLISHED_KEYS)
