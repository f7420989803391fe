"""Independent values: plain transformers on one sequence at a time, with eager attention and none of our code."""

import itertools

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def causal(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def classifier(folder):
    return AutoModelForSequenceClassification.from_pretrained(folder, attn_implementation="eager").eval()


def logits(model, ids):
    return model(torch.tensor([ids])).logits[0]


def logprobs(model, ids, mask, temperature=1.0):
    """Of the tokens that `mask` marks."""
    table = (logits(model, ids) / temperature).log_softmax(-1)
    return torch.stack([table[place - 1, ids[place]] for place in range(len(ids)) if mask[place]])


def mean_loss(model, examples):
    return -torch.cat([logprobs(model, example.ids, example.mask) for example in examples]).mean()


def score(model, ids):
    return logits(model, ids)[0].item()


def varlen_attention(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, scale, window_size, return_aux=None, **_
):
    """FlashAttention runs only on a GPU. This keeps to what it documents."""
    (before, after), outputs, totals = window_size, [], []
    for queries, keys in zip(itertools.pairwise(query_bounds), itertools.pairwise(key_bounds), strict=True):
        q, k, v = (x[slice(*span)].transpose(0, 1) for x, span in ((query, queries), (key, keys), (value, keys)))
        assert q.shape[1] <= most_queries
        assert k.shape[1] <= most_keys or not q.shape[1]
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        hidden = ((ahead > after) & (after >= 0)) | ((ahead < -before) & (before >= 0))
        scores = (q @ k.mT * (scale or q.shape[2] ** -0.5)).masked_fill(hidden, -torch.inf)
        outputs.append((scores.softmax(-1) @ v).transpose(0, 1))
        totals.append(scores.logsumexp(-1).detach())
    return (torch.cat(outputs), torch.cat(totals, dim=1)) if return_aux else torch.cat(outputs)


def weights(folder):
    return load_file(f"{folder}/model.safetensors")
