"""Writing a model as a plain Hugging Face folder, one tensor at a time.

The names and shapes on disk are worked out first, on the meta device. So every shard's header is known before its
weights arrive, and each tensor goes straight to its place in a file.
"""

import copy
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.models.network import Network
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.small_files import write_small_files
from kfp_rlhf.trainer.models.tensor_file import TensorHeader, bytes_of, head_for
from kfp_rlhf.trainer.models.weights import Weights
from kfp_rlhf.trainer.store.folder import Folder

SHARD_BYTES = 5 * 10**9
_SHARDS = "model{suffix}.safetensors"


class Export:
    """The skeleton's configuration is the one that is written. The network itself stays as it is."""

    def __init__(self, network: Network, weights: Weights | None) -> None:
        """Without `weights`, the network must be whole in this process."""
        model = network.model
        with torch.device("meta"):  # The same model with no values, no adapter and no engine.
            self.skeleton = type(model)(copy.deepcopy(model.config)).float()
        self.skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
        if model.can_generate():
            self.skeleton.generation_config = copy.deepcopy(model.generation_config)
        self.dtype, self.stored_type = network.export_dtype, network.stored_type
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

    def write(
        self, base: Pretrained, tokenizer: PreTrainedTokenizerBase, folder: Path, leftovers: Mapping[str, Tensor] = {}
    ) -> None:
        """`leftovers` are tensors of the base's files to write as they are."""
        unsaved = self.skeleton._keys_to_ignore_on_save or ()
        shapes = {name: like.to(self.stored_type(name)) for name, like in self.shapes.items() if name not in unsaved}
        stored = revert_weight_conversion(self.skeleton, dict(shapes))
        weights = _as_stored(self.skeleton, shapes, stored, itertools.starmap(self._rounded, self.weights))
        write_weights({**stored, **leftovers}, itertools.chain(weights, leftovers.items()), self.skeleton, folder)
        write_small_files(self.skeleton, tokenizer, base, self.dtype, folder)

    def _rounded(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        if values.is_floating_point() and values.numel():
            # The extremes are NaN if any value is, and finding them takes no memory.
            extremes = torch.stack(values.aminmax())
            if not extremes.isfinite().all():
                raise RlhfError(f"Training left {name} not finite, so no model was published. Lower lr.")
            if not extremes.to(self.stored_type(name)).isfinite().all():
                raise InputError(f"{name} has values that are too large for fp16. Set export_dtype to bf16 or fp32.")
        return name, values.to(self.stored_type(name))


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
        if name in targets:
            waiting[targets[name]][name] = values
            if len(waiting[targets[name]]) == sizes[targets[name]]:
                yield from revert_weight_conversion(skeleton, waiting.pop(targets[name])).items()
        elif name in shapes:
            yield renamed[shapes[name]], values
        del values  # Or it would stay while the next one is gathered.


def write_weights(shapes: Mapping[str, Tensor], weights: Weights, model: PreTrainedModel, folder: Path) -> None:
    """Writes tensors that have the shapes and types of `shapes`, in shards and with an index if they are large."""
    split = split_state_dict_into_shards_factory(
        dict(shapes), get_storage_size=lambda like: like.nbytes, filename_pattern=_SHARDS, max_shard_size=SHARD_BYTES
    )
    shards = {file: {name: shapes[name] for name in names} for file, names in split.filename_to_tensors.items()}
    try:
        write_shards(shards, weights, folder)
    except BaseException:
        Folder(folder).delete(list(shards))
        raise
    if split.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **split.metadata}
        index = {"metadata": metadata, "weight_map": split.tensor_to_filename}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def write_shards(shards: Mapping[str, Mapping[str, Tensor]], weights: Weights, folder: Path) -> None:
    """`shards` has each file's tensors, of which only the shapes and types are read."""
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
