"""Adding tokens to a model."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kfp_rlhf.trainer.log import log

_PAD = "<|pad|>"


def add_tokens(tokenizer: PreTrainedTokenizerBase, entries: Iterable[str]) -> dict[int, list[int]]:
    """Add each `TOKEN=TEXT`. Returns, for each new id, the ids of the text that its embedding starts from."""
    new = {}
    for token, _, text in (entry.partition("=") for entry in entries):
        if token in tokenizer.get_vocab():
            log.info(f"The model has the token {token} already, and keeps its embedding.")
            continue
        origin = tokenizer(text, add_special_tokens=False).input_ids
        # A token that the template writes marks turns, so data may not. Any other is there for data to use.
        tokenizer.add_tokens([token], special_tokens=token in str(tokenizer.chat_template))
        new[tokenizer.convert_tokens_to_ids(token)] = origin
    return new


@torch.no_grad()
def initialise_embeddings(model: PreTrainedModel, new_tokens: Mapping[int, Sequence[int]]) -> None:
    if new_tokens:
        _make_room(model, max(new_tokens))
    for table in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for id_, origin in new_tokens.items():
            table.weight[id_] = table.weight[list(origin)].mean(0)


def trainable_tokens(model: PreTrainedModel, tokens: Iterable[int]) -> list[int]:
    """Those of the tokens whose rows an adapter can train."""
    if model.get_output_embeddings() is None:  # Its own code may read the embeddings directly for the logits.
        return []
    return [token for token in tokens if token < len(model.get_input_embeddings().weight)]


def ensure_distinct_pad(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int]) -> bool:
    """Transformers reads a decoder's score at the last token that is not the pad token. Ours is the stop token.

    Returns whether the pad token is new to the model, which then has a row for it that the caller must fill.
    """
    lacking = tokenizer.pad_token_id is None or tokenizer.pad_token_id in stop_ids
    if lacking:
        tokenizer.add_special_tokens({"pad_token": _PAD})
    # A tokenizer's class may bring a pad token that the model has no embedding for.
    grown = _make_room(model, tokenizer.pad_token_id)
    model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
    return lacking or grown


def _make_room(model: PreTrainedModel, token: int) -> bool:
    """Returns whether the embeddings had to grow to hold the token."""
    if token < model.get_input_embeddings().weight.shape[0]:
        return False
    model.resize_token_embeddings(token + 1, mean_resizing=False)
    return True
