"""The tensors of a checkpoint that transformers does not load, such as a head for multi-token prediction."""

import re
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from kfp_rlhf.trainer.models.files import ModelFiles

# Constants that earlier releases of transformers saved, and that every reader computes.
_COMPUTED = re.compile(r"\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids)$")


def leftover_tensors(model: PreTrainedModel, folder: Path) -> dict[str, Tensor]:
    """What the folder has beside the model's own tensors. Servers use some of them, so an export keeps them."""
    files = [folder / name for name in ModelFiles.in_folder(folder).weights() if not name.endswith(".json")]
    stored = {name: file for file in files for name in load_state_dict(file, map_location="meta")}

    def bare(name: str) -> str:
        return name.removeprefix(f"{model.base_model_prefix}.")

    shapes = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    own = {*map(bare, shapes), *map(bare, revert_weight_conversion(model, dict(shapes)))}
    names = [name for name in stored if bare(name) not in own and not _COMPUTED.search(name)]
    untied = {name: like for name, like in shapes.items() if name not in model.all_tied_weights_keys}
    if not set(map(bare, revert_weight_conversion(model, untied))) <= set(map(bare, stored)):
        # The files have another layout than the export will, so only what the class says it skips is sure to be spare.
        skipped = model._keys_to_ignore_on_load_unexpected or ()
        names = [name for name in names if any(re.search(pattern, name) for pattern in skipped)]
    contents = {file: load_state_dict(file) for file in {stored[name] for name in names}}
    return {name: contents[stored[name]][name] for name in names}
