"""A tiny model of each current family, and the manual's table of them: `python -m tests.families` rewrites that."""

import copy
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from kfp_rlhf.trainer.config.mixtures import WITHOUT_PLUGINS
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
    moe: str | None = "trains"  # Or the model type of the mixture that it becomes, or None if it is refused.
    own_classifier: bool = True  # Whether transformers has a sequence classifier for it.
    towers: dict | None = None  # The configuration around that of the text model.


_HEAD = {"head_dim": 8}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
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
# The first layer is dense, and a token's experts come from one of two groups.
_ROUTED = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5, **_EXPERTS}
_DEEPSEEK = {"first_k_dense_replace": 1, **_ROUTED}
_QWEN_EXPERTS = {"num_experts": 4, "shared_expert_intermediate_size": 16, **_EXPERTS}
_QWEN_VL = {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}}
_GEMMA_4 = {"global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512} | _HEAD | _WINDOW
_GEMMA_4_VISION = _VISION | _HEAD | {"num_key_value_heads": 2, "position_embedding_size": 16, "patch_size": 4}
_CONVOLUTION = {"layer_types": ["conv", "full_attention"]}
_NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16, **_HEAD}

# A key is a model type, and then a word for the variant where a type has several.
FAMILIES = {
    "llama": Family("Llama 3, SmolLM2, DeepSeek's distils", {}, packed=True, moe="mixtral"),
    "llama4": Family(
        "Llama 4",
        {"intermediate_size_mlp": 64, "num_local_experts": 4, "num_experts_per_tok": 2, **_HEAD},
        own_classifier=False,
        towers={
            "vision_config": _PICTURES
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16, "intermediate_size": 64}
        },
    ),
    "mistral": Family("Mistral", {"sliding_window": 4}, packed=True, moe="mixtral"),
    "mistral3": Family(
        "Mistral Small 3", _HEAD, moe="mixtral", own_classifier=False, towers={"vision_config": _PICTURES | _HEAD}
    ),
    "mixtral": Family("Mixtral", {"num_local_experts": 4}, packed=True),
    "qwen2": Family("Qwen2.5", {"tie_word_embeddings": True}, packed=True, moe="qwen2_moe"),
    "qwen3": Family("Qwen3", _HEAD, packed=True, moe="qwen3_moe"),
    "qwen3_moe": Family("Qwen3 MoE", {"num_experts": 4, **_EXPERTS}, packed=True),
    "qwen3_next": Family("Qwen3-Next", _QWEN_EXPERTS | _DELTA_NET),
    "qwen3_vl": Family("Qwen3-VL", _HEAD | _MROPE, moe="qwen3_vl_moe_text", own_classifier=False, towers=_QWEN_VL),
    "qwen3_5": Family("Qwen3.5", _DELTA_NET, moe="qwen3_5_moe_text", towers={"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": Family(
        "Qwen3.5 MoE", _QWEN_EXPERTS | _DELTA_NET, own_classifier=False, towers={"vision_config": _QWEN_VISION}
    ),
    "gemma3_text": Family("Gemma 3, text only", _HEAD | _WINDOW, packed=True, moe=None),
    "gemma3": Family(
        "Gemma 3", _HEAD | _WINDOW, packed=True, moe=None, towers={"vision_config": _PICTURES, "mm_tokens_per_image": 4}
    ),
    "gemma4": Family(
        "Gemma 4",
        _GEMMA_4,
        packed=True,
        moe="gemma4_text",
        own_classifier=False,
        towers={"vision_config": _GEMMA_4_VISION},
    ),
    "gemma4 moe": Family(
        "Gemma 4 MoE",
        _GEMMA_4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24},
        packed=True,
        own_classifier=False,
        towers={"vision_config": _GEMMA_4_VISION},
    ),
    "gpt_oss": Family("gpt-oss", {"num_local_experts": 4, "num_experts_per_tok": 2, **_HEAD, **_WINDOW}, packed=True),
    "deepseek_v3": Family("DeepSeek V3, Kimi K2", {"num_key_value_heads": 4, **_LATENT, **_DEEPSEEK}),
    "glm4_moe": Family("GLM-4.5", _HEAD | _DEEPSEEK, own_classifier=False),
    "minimax_m2": Family(
        "MiniMax-M2", {"num_local_experts": 4, "num_experts_per_tok": 2, **_HEAD}, own_classifier=False
    ),
    "ernie4_5_moe": Family(
        "ERNIE 4.5", {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24}, own_classifier=False
    ),
    "hunyuan_v1_moe": Family("Hunyuan-A13B", {"num_experts": 4, "moe_topk": [2, 2], **_HEAD}),
    "phi3": Family("Phi-3, Phi-4", {}, packed=True, moe="mixtral"),
    "olmo3": Family("Olmo 3", _WINDOW, packed=True, moe=None),
    "smollm3": Family("SmolLM3", {"no_rope_layer_interval": 2}, packed=True, moe="granitemoe_swa"),
    "granite": Family("Granite 3", {"logits_scaling": 3.0}, packed=True, moe="granitemoe", own_classifier=False),
    "granitemoehybrid": Family(
        "Granite 4",
        {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 24, **_MAMBA},
        own_classifier=False,
    ),
    "lfm2": Family("LFM2", _CONVOLUTION | {"block_multiple_of": 8}, moe="lfm2_moe", own_classifier=False),
    "lfm2_moe": Family(
        "LFM2 MoE", _CONVOLUTION | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1}, own_classifier=False
    ),
    "falcon_h1": Family(
        "Falcon-H1", {"mamba_d_ssm": 32, "mamba_d_head": 8, **_MAMBA, **_HEAD}, moe=None, own_classifier=False
    ),
    "nemotron_h": Family(
        "Nemotron-H", {"hybrid_override_pattern": "M*-", **_NEMOTRON}, moe="nemotron_h", own_classifier=False
    ),
    "nemotron_h moe": Family(
        "Nemotron 3",
        {"hybrid_override_pattern": "M*E", "moe_shared_expert_intermediate_size": 16, **_NEMOTRON, **_ROUTED},
        own_classifier=False,
    ),
}
# The other architectures that the moe stage takes. Only its own tests build them.
RELATIVES = {
    "ernie4_5": Family("", _HEAD, moe="ernie4_5_moe"),
    "flex_olmo": Family("", {"num_experts": 4, "num_experts_per_tok": 2}),
    "glm4_moe_lite": Family("", {"num_key_value_heads": 4, **_LATENT, **_ROUTED}),
    "granitemoe": Family("", {"num_local_experts": 4}),
    "granitemoe_swa": Family("", {"num_local_experts": 4, **_WINDOW}),
    "granitemoehybrid dense": Family(
        "", FAMILIES["granitemoehybrid"].options | {"num_local_experts": 0}, moe="granitemoehybrid"
    ),
    "hunyuan_v1_dense": Family("", _HEAD, moe="hunyuan_v1_moe"),
    "mellum": Family("", {"num_experts": 4, **_EXPERTS, **_HEAD, **_WINDOW}),
    "olmo2": Family("", {}, moe="flex_olmo"),
    "olmoe": Family("", {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": Family("", _QWEN_EXPERTS),
    "qwen3_5_text": Family("", _DELTA_NET, moe="qwen3_5_moe_text"),
    "qwen3_vl_moe": Family("", {"num_experts": 4, **_EXPERTS, **_HEAD, **_MROPE}, towers=_QWEN_VL),
}
ALL = FAMILIES | RELATIVES
MIXTURES = [key for key, family in ALL.items() if family.moe == "trains"]
PACKED_MIXTURES = ("granitemoe", "mixtral", "olmoe", "openmoe", "qwen2_moe", "qwen3_moe")  # `tiny` builds these.
UPCYCLED = [key for key, family in ALL.items() if family.moe not in ("trains", None)]


def type_of(key):
    return key.split()[0]


def auto_class(key):
    return AutoModelForImageTextToText if ALL[key].towers else AutoModelForCausalLM


def build(folder, key, **options):
    if (model_type := type_of(key)) not in CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    family, tokenizer = ALL[key], tiny.byte_tokenizer(chat_template=tiny.CHAT, pad_token="<|unused|>")
    tokenizer.add_tokens(["<|turn|>", "<|end|>"], special_tokens=True)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = _SIZES | ids | {"vocab_size": len(tokenizer) + _SPARE_ROWS} | family.options | options
    values = copy.deepcopy({"text_config": text, **family.towers} if family.towers else text)
    torch.manual_seed(0)
    model = auto_class(key).from_config(AutoConfig.for_model(model_type, **values))
    for name, tensor in model.state_dict().items():
        if is_selection_bias(name) or name.endswith(".gate.weight"):  # Some start at zero, which hides them.
            tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def is_selection_bias(name):
    return name.endswith(("e_score_correction_bias", "expert_bias"))


def load(folder, key):
    return auto_class(key).from_pretrained(folder, attn_implementation="eager").eval()


def table():
    rows = [
        (
            family.name + " †" * (not family.own_classifier),
            "packed" if family.packed else "padded",
            _under_moe(key),
        )
        for key, family in FAMILIES.items()
    ]
    head = [("Family", "Batches", "`moe`"), ["---"] * 3]
    return "".join(f"| {' | '.join(row)} |\n" for row in (*head, *rows))


def _under_moe(key):
    if not (moe := FAMILIES[key].moe):
        return "refused"
    moe = moe.removesuffix("_text")
    words = {"trains": "trains", type_of(key): "gains experts"}.get(moe, f"becomes `{moe}`")
    return words + ", with no plugin" * (type_of(key) in WITHOUT_PLUGINS)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"\| Family \|.*\n(\|.*\n)*", table(), PAGE.read_text()))
