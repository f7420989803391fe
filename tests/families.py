"""A tiny model of each current family, and the manual's table of them: `python -m tests.families` rewrites that."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 256, "initializer_range": 0.1}
_SPARE_ROWS = 7  # As in real models, the tables have more rows than the tokenizer has tokens.


class Family(NamedTuple):
    """What the manual says of it, which the tests hold, and how to build one."""

    name: str
    options: dict
    packed: bool = False
    moe: str | None = None  # "trains", or "becomes one"
    own_classifier: bool = True  # Whether transformers has a sequence classifier for it.
    towers: dict | None = None  # The configuration around that of the text model.


_HEAD = {"head_dim": 8}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16}
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, **_HEAD}
_DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_value_heads": 4}
# As deep as the text model, so that one tower can be taken for the other.
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_PICTURES = {"image_size": 8, "patch_size": 4, **_VISION}
_QWEN_VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"num_position_embeddings": 16, "patch_size": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_ROUTED = {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, **_EXPERTS}

FAMILIES = {
    "llama": Family("Llama 3, SmolLM2, DeepSeek's distils", {}, packed=True, moe="becomes one"),
    "llama4": Family(
        "Llama 4",
        {"intermediate_size_mlp": 64, "num_local_experts": 4, **_HEAD},
        own_classifier=False,
        towers={
            "vision_config": _PICTURES
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16, "intermediate_size": 64}
        },
    ),
    "mistral": Family("Mistral", {"sliding_window": 4}, packed=True, moe="becomes one"),
    "mistral3": Family("Mistral Small 3", _HEAD, own_classifier=False, towers={"vision_config": _PICTURES | _HEAD}),
    "mixtral": Family("Mixtral", {"num_local_experts": 4}, packed=True, moe="trains"),
    "qwen2": Family("Qwen2.5", {"tie_word_embeddings": True}, packed=True, moe="becomes one"),
    "qwen3": Family("Qwen3", _HEAD, packed=True, moe="becomes one"),
    "qwen3_moe": Family("Qwen3 MoE", {"num_experts": 4, **_EXPERTS}, packed=True, moe="trains"),
    "qwen3_next": Family(
        "Qwen3-Next", {"num_experts": 4, "shared_expert_intermediate_size": 16, **_EXPERTS, **_DELTA_NET}
    ),
    "qwen3_vl": Family(
        "Qwen3-VL",
        _HEAD | _MROPE,
        own_classifier=False,
        towers={"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    ),
    "qwen3_5": Family("Qwen3.5", _DELTA_NET, towers={"vision_config": _QWEN_VISION}),
    "gemma3_text": Family("Gemma 3, text only", _HEAD | _WINDOW, packed=True),
    "gemma3": Family("Gemma 3", _HEAD | _WINDOW, towers={"vision_config": _PICTURES, "mm_tokens_per_image": 4}),
    "gemma4": Family(
        "Gemma 4",
        {"global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512, **_HEAD, **_WINDOW},
        own_classifier=False,
        towers={
            "vision_config": _VISION
            | _HEAD
            | {"num_key_value_heads": 2, "position_embedding_size": 16, "patch_size": 4}
        },
    ),
    "gpt_oss": Family("gpt-oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **_HEAD, **_WINDOW}),
    "deepseek_v3": Family("DeepSeek V3, Kimi K2", {"num_key_value_heads": 4, **_LATENT, **_ROUTED}),
    "glm4_moe": Family("GLM-4.5", _HEAD | _ROUTED, own_classifier=False),
    "phi3": Family("Phi-3, Phi-4", {}, packed=True),
    "olmo3": Family("Olmo 3", _WINDOW),
    "smollm3": Family("SmolLM3", {"no_rope_layer_interval": 2}),
    "granite": Family("Granite 3", {"logits_scaling": 3.0}, packed=True, own_classifier=False),
    "granitemoehybrid": Family(
        "Granite 4",
        {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16, **_MAMBA},
        own_classifier=False,
    ),
    "lfm2": Family("LFM2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, own_classifier=False),
    "falcon_h1": Family("Falcon-H1", {"mamba_d_ssm": 32, "mamba_d_head": 8, **_MAMBA, **_HEAD}, own_classifier=False),
    "nemotron_h": Family(
        "Nemotron-H",
        {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8}
        | {"n_groups": 1, "chunk_size": 16, **_HEAD},
        own_classifier=False,
    ),
}


def auto_class(model_type):
    return AutoModelForImageTextToText if FAMILIES[model_type].towers else AutoModelForCausalLM


def build(folder, model_type):
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    family, tokenizer = FAMILIES[model_type], tiny.byte_tokenizer(chat_template=tiny.CHAT, pad_token="<|unused|>")
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = _SIZES | ids | {"vocab_size": len(tokenizer) + _SPARE_ROWS} | family.options
    config = AutoConfig.for_model(model_type, **({"text_config": text, **family.towers} if family.towers else text))
    torch.manual_seed(0)
    auto_class(model_type).from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def load(folder, model_type):
    return auto_class(model_type).from_pretrained(folder, attn_implementation="eager").eval()


def table():
    rows = [
        (
            family.name,
            f"`{model_type}`",
            "packed" if family.packed else "padded",
            "transformers'" if family.own_classifier else "body and `score`",
            family.moe or "refused",
            "kept" if family.towers else "",
        )
        for model_type, family in FAMILIES.items()
    ]
    head = [("Family", "`model_type`", "Batches", "Reward model's class", "`moe`", "Other towers"), ["---"] * 6]
    return "".join(f"| {' | '.join(row)} |\n" for row in (*head, *rows))


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"\| Family \|.*\n(\|.*\n)*", table(), PAGE.read_text()))
