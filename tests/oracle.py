"""Independent values: plain transformers on one sequence at a time, with eager attention and none of our code."""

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


def weights(folder):
    return load_file(f"{folder}/model.safetensors")
