"""OpenMoE, which transformers lacks. Importing this package makes it known to transformers' Auto classes."""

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
