"""Writing a model as a plain Hugging Face folder, one tensor at a time.

The names and shapes on disk are worked out first, on the meta device. So every shard's header is known before its
weights arrive, and each tensor goes straight to its place in a file.
"""

import copy
import itertools
import json
import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from kfp_rlhf.trainer.errors import RlhfError
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.tensor_file import TensorHeader, bytes_of, head_for
from kfp_rlhf.trainer.models.weights import Weights
from kfp_rlhf.trainer.store.folder import Folder
from kfp_rlhf.trainer.store.scratch import scratch_folder

SHARD_BYTES = 5 * 10**9


class Export:
    """The skeleton's configuration is the one that is written. The network itself stays as it is."""

    def __init__(self, network: Network, weights: Weights | None) -> None:
        """Without `weights`, the network must be whole in this process."""
        self.skeleton = _skeleton(network.model)
        self.shapes = {name: tensor.like for name, tensor in network.plain.items()}
        self.weights = network.whole_weights() if weights is None else weights

    def copy_embedding(self, origin: int, token: int) -> None:
        """Give a token the embedding of another. So do any rows by which the skeleton's table has grown."""
        table = self.skeleton.get_input_embeddings().weight
        names = {name for name, weight in self.skeleton.named_parameters(remove_duplicate=False) if weight is table}

        def changed(name: str, values: Tensor) -> tuple[str, Tensor]:
            if name in names:
                values = torch.cat([values, values[origin].expand(len(table) - len(values), -1)])
                values[token] = values[origin]
            return name, values

        self.shapes |= {name: table.data for name in names if name in self.shapes}
        self.weights = itertools.starmap(changed, self.weights)

    def write(self, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
        """Weights stay in fp32: a short run's updates are smaller than bf16 can hold."""
        unsaved = self.skeleton._keys_to_ignore_on_save or ()
        shapes = {name: like for name, like in self.shapes.items() if name not in unsaved}
        stored = revert_weight_conversion(self.skeleton, dict(shapes))
        shards = _shards(stored)
        try:
            _write_shards(shards, _as_stored(self.skeleton, shapes, stored, self.weights), folder)
        except BaseException:
            Folder(folder).delete(list(shards))
            raise
        if len(shards) > 1:
            _write_index(shards, self.skeleton.num_parameters(), folder)
        # Saving removes the shards that it finds, so the configurations and any code of the model are saved elsewhere.
        self.skeleton.save_pretrained(small := scratch_folder(), state_dict={})
        shutil.copytree(small, folder, ignore=shutil.ignore_patterns(f"{SAFE_WEIGHTS_NAME}*"), dirs_exist_ok=True)
        tokenizer.save_pretrained(folder)


def export_policy(network: Network, pretrained: Pretrained, folder: Path, weights: Weights | None) -> None:
    """Transformers' `generate` will stop where training taught the model to."""
    export = Export(network, weights)
    model = export.skeleton
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # Published models have contradictory sampling options, which transformers refuses to save.
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.eos_token_id = list(pretrained.renderer.stop_ids)
    export.write(pretrained.tokenizer, folder)


def _skeleton(model: PreTrainedModel) -> PreTrainedModel:
    """The same model with no values, no adapter and no engine."""
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config)).float()
    skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
    if model.can_generate():
        skeleton.generation_config = copy.deepcopy(model.generation_config)
    return skeleton


def _as_stored(
    skeleton: PreTrainedModel, shapes: Mapping[str, Tensor], stored: Mapping[str, Tensor], weights: Weights
) -> Weights:
    """Undo what transformers converted as it loaded, such as the fusing of experts.

    A renaming can depend on the other names, so new names come from `stored`, which is the whole model's conversion.
    """
    renamed = {like: name for name, like in stored.items()}
    conversions = skeleton._weight_conversions
    if conversions is None:
        conversions = get_model_conversion_mapping(skeleton, add_legacy=False)
    converters = [each.reverse_transform() for each in reversed(conversions) if isinstance(each, WeightConverter)]
    # Tensors with one target are converted together: q, k and v, for one, where the file has them fused.
    targets = {name: rename_source_key(name, [], converters)[0] for name, like in shapes.items() if like not in renamed}
    sizes = Counter(targets.values())
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, values in weights:
        # The extremes are NaN if any value is, and finding them takes no memory.
        if values.is_floating_point() and values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            raise RlhfError(f"Training left {name} not finite, so no model was published. Lower lr.")
        if name in targets:
            waiting[targets[name]][name] = values
            if len(waiting[targets[name]]) == sizes[targets[name]]:
                yield from revert_weight_conversion(skeleton, waiting.pop(targets[name])).items()
        elif name in shapes:
            yield renamed[shapes[name]], values
        del values  # Or it would stay while the next one is gathered.


def _shards(stored: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The tensors of each file. One that is larger than a shard gets a file of its own."""
    shards: list[dict[str, Tensor]] = []
    room = 0
    for name, like in stored.items():
        if not shards or like.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = like
        room -= like.nbytes
    if len(shards) == 1:
        return {SAFE_WEIGHTS_NAME: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _write_shards(shards: Mapping[str, Mapping[str, Tensor]], weights: Weights, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    unwritten: dict[str, tuple[str, int, Tensor | None]] = {}
    for file, shard in shards.items():
        (folder / file).write_bytes(head := head_for(shard, {"format": "pt"}))
        unwritten |= {name: (file, span.start, shard[name]) for name, span in TensorHeader.parse(head).spans.items()}
    for name, values in weights:
        file, start, like = unwritten.pop(name, ("", 0, None))
        if like is None or (values.shape, values.dtype) != (like.shape, like.dtype):
            raise RuntimeError(f"{name}, {values.dtype} of {list(values.shape)}, has no place in the export.")
        with (folder / file).open("r+b") as opened:
            opened.seek(start)
            opened.write(bytes_of(values.contiguous()))
        del values
    if unwritten:
        raise RuntimeError(f"The export got no values for {min(unwritten)}.")


def _write_index(shards: Mapping[str, Mapping[str, Tensor]], parameters: int, folder: Path) -> None:
    size = sum(like.nbytes for shard in shards.values() for like in shard.values())
    index = {
        "metadata": {"total_parameters": parameters, "total_size": size},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
