"""OpenMoE as it was published: a checkpoint with random weights, and a forward pass in NumPy that shares no code."""

import json
import math
import string

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import T5Tokenizer

from tests.tiny import WORDS

PIECES = [
    "<pad>",
    "</s>",
    "<unk>",
    "▁",
    *(f"▁{word}" for word in WORDS),
    *string.ascii_letters,
    *string.digits,
    *":<>/",
]
# As in the 8b model, the width is no multiple of the heads, which a Llama's config refuses.
V, D, F, LAYERS, H, HEAD, E, INTERVAL = len(PIECES) + 3, 16, 24, 4, 3, 8, 8, 2
CONFIG = {
    "architectures": ["OpenMoeForCausalLM"],
    "model_type": "llama",
    "vocab_size": V,
    "hidden_size": D,
    "intermediate_size": F,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": H,
    "head_dim": HEAD,
    "num_experts": E,
    "moe_layer_interval": INTERVAL,
    "hidden_act": "swiglu",
    "topk": 2,
    "capacity_factor_train": 1.25,
    "capacity_factor_eval": 2.0,
    "min_capacity": 4,
    "drop_tks": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def _weights():
    shapes = {"model.embed_tokens.weight": (V, D), "lm_head.weight": (V, D), "model.norm.weight": (D,)}
    for index in range(LAYERS):
        layer = {f"self_attn.{name}_proj.weight": (H * HEAD, D) for name in "qkv"}
        layer |= {"self_attn.o_proj.weight": (D, H * HEAD)}
        layer |= {"input_layernorm.weight": (D,), "post_attention_layernorm.weight": (D,)}
        mlp = "mlp"
        if (index + 1) % INTERVAL == 0:
            mlp = "extra_mlp"
            layer |= {"mlp.gate_weight": (E, D), "pre_extra_mlp_layernorm.weight": (D,)}
            layer |= {"mlp.experts.wi_gate": (E, D, 2 * F), "mlp.experts.wi_up": (E, D, F), "mlp.experts.wo": (E, F, D)}
        layer |= {f"{mlp}.gate_proj.weight": (2 * F, D), f"{mlp}.up_proj.weight": (F, D)}
        layer |= {f"{mlp}.down_proj.weight": (D, F)}
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    draw = torch.Generator().manual_seed(0)
    return {name: (len(shape) == 1) + 0.2 * torch.randn(shape, generator=draw) for name, shape in shapes.items()}


WEIGHTS = _weights()


def write_tokenizer(folder):
    """umT5's kind: Unigram, with <pad> at 0 and a </s> after every text."""
    T5Tokenizer(vocab=[(piece, -1.0) for piece in PIECES], extra_ids=0).save_pretrained(folder)


def write(folder, pickled=False, shards=1, tokenizer=True, **config):
    folder.mkdir(parents=True, exist_ok=True)
    values = {name: value for name, value in (CONFIG | config).items() if value is not None}
    (folder / "config.json").write_text(json.dumps(values))
    (folder / "generation_config.json").write_text(
        json.dumps({"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0})
    )
    stem, suffix, save = ("pytorch_model", "bin", torch.save) if pickled else ("model", "safetensors", save_file)
    files = (
        [f"{stem}-{n:05}-of-{shards:05}.{suffix}" for n in range(1, shards + 1)] if shards > 1 else [f"{stem}.{suffix}"]
    )
    places = {name: files[index % shards] for index, name in enumerate(WEIGHTS)}
    for file in files:
        save({name: WEIGHTS[name] for name in WEIGHTS if places[name] == file}, folder / file)
    if shards > 1:
        (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    if tokenizer:
        write_tokenizer(folder)
    return folder


def logits(rows, weights=WEIGHTS, capacity_factor=None):
    """In float64, for rows of one length. [B, S] -> [B, S, V]"""
    weights = {name: weight.double().numpy() for name, weight in weights.items()}
    x = weights["model.embed_tokens.weight"][np.asarray(rows)]
    for index in range(LAYERS):
        w = {name.removeprefix(f"model.layers.{index}.").removesuffix(".weight"): v for name, v in weights.items()}
        x = x + _attention(_norm(x, w["input_layernorm"]), w)
        mlp, normed = "mlp", _norm(x, w["post_attention_layernorm"])
        if "mlp.gate_weight" in w:
            x = x + _mixture(normed.reshape(-1, D), w, capacity_factor).reshape(x.shape)
            mlp, normed = "extra_mlp", _norm(x, w["pre_extra_mlp_layernorm"])
        x = x + _ffn(normed, *(w[f"{mlp}.{name}_proj"].T for name in ("gate", "up", "down")))
    return torch.tensor(_norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T).float()


def mean_loss(examples, weights=WEIGHTS, capacity_factor=None):
    nats = []
    for example in examples:
        table = logits([example.ids], weights, capacity_factor)[0].log_softmax(-1)
        nats += [-table[place - 1, id_].item() for place, id_ in enumerate(example.ids) if example.mask[place]]
    return np.mean(nats)


def _norm(x, weight):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight


def _softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def _ffn(x, gate, up, down):
    a, b = (x @ gate)[..., :F], (x @ gate)[..., F:]
    return (a * b / (1 + np.exp(-b)) * (x @ up)) @ down


def _attention(x, w):
    size, length, _ = x.shape
    q, k, v = ((x @ w[f"self_attn.{name}_proj"].T).reshape(size, length, H, HEAD) for name in "qkv")
    turn = np.exp(1j * np.arange(length)[:, None, None] * 10000.0 ** (-2 * np.arange(HEAD // 2) / HEAD))
    q, k = ((u[..., : HEAD // 2] + 1j * u[..., HEAD // 2 :]) * turn for u in (q, k))
    scores = np.where(np.tri(length), np.einsum("bshj,bthj->bhst", q, k.conj()).real, -np.inf)
    return np.einsum("bhst,bthj->bshj", _softmax(scores), v).reshape(size, length, -1) @ w["self_attn.o_proj"].T


def _mixture(x, w, capacity_factor):
    room = [math.inf] * E
    if capacity_factor:
        room = [max(4, 2 * math.ceil(int(2 * capacity_factor * len(x) / E) / 2))] * E
    p, output = _softmax(x @ w["mlp.gate_weight"].T), np.zeros_like(x)
    for choice in (0, 1):
        for token in range(len(x)):
            expert = np.argsort(-p[token], kind="stable")[choice]
            if room[expert]:
                room[expert] -= 1
                matrices = (w[f"mlp.experts.{name}"][expert] for name in ("wi_gate", "wi_up", "wo"))
                output[token] += p[token, expert] * _ffn(x[token], *matrices)
    return output
