"""A model from its config.json alone, with weights that have shapes and no values."""

import json
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from kfp_rlhf.trainer.config.mixtures import is_published_openmoe
from kfp_rlhf.trainer.errors import InputError, first_line
from kfp_rlhf.trainer.models.files import CONFIG
from kfp_rlhf.trainer.models.grouped import experts_options
from kfp_rlhf.trainer.models.openmoe.published import adopted_config
from kfp_rlhf.trainer.models.pretrained import needs_code
from kfp_rlhf.trainer.models.source import BUILT_IN, ModelSource
from kfp_rlhf.trainer.store import scratch_folder


def config_of(source: ModelSource) -> PreTrainedConfig:
    if source.uri in BUILT_IN:
        return AutoConfig.from_pretrained(source.fetch())
    if is_published_openmoe(values := source.config()):
        return adopted_config(values)
    if values.get("auto_map") and values.get("model_type") not in CONFIG_MAPPING:
        raise needs_code(source.uri)
    # Transformers decodes some values, such as a Mamba layer's infinite limit, only as it reads a file.
    file = scratch_folder() / CONFIG
    file.write_text(json.dumps({k: v for k, v in values.items() if k != "configuration_files"}))
    try:
        return AutoConfig.from_pretrained(file.parent, trust_remote_code=False)
    except Exception as error:  # Each architecture has its own ways of refusing.
        raise InputError(f"Transformers cannot read the config.json of {source.uri}: {first_line(error)}.") from None


def skeleton(auto_class: Any, config: PreTrainedConfig) -> PreTrainedModel:
    try:
        with torch.device("meta"):
            model: PreTrainedModel = auto_class.from_config(config, **experts_options(config))
    except ValueError as error:
        raise InputError(f"A {config.model_type} model cannot take this role: {first_line(error)}.") from None
    return model
