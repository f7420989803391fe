"""Tiny tokenizers, models and data, built on the spot."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "good", "bad", "big", "red", "sun", "is", "hot", "hello"]
_CORPUS = [" ".join(WORDS), "User: Assistant: System: user assistant system", "  the  cat \n\n dog"] * 20

CHAT = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def byte_tokenizer(**options):
    """GPT-2's kind: byte-level merges, one special token, no BOS, no pad token and no template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<|eos|>", "<|unused|>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|eos|>", **options)


def piece_tokenizer(**options):
    """Llama's kind: a leading-space marker, an automatic BOS, and a template whose end of turn is not the end token."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    specials = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>", "<|unused|>"]
    alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    tokenizer.train_from_iterator(
        _CORPUS, trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    options = {"chat_template": CHAT, **options}
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>", **options
    )


def word_tokenizer():
    """BERT's kind: [CLS] and [SEP], and no end token."""
    letters = [chr(code) for code in range(33, 127)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS, *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {token: id_ for id_, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]", cls_token="[CLS]", sep_token="[SEP]"
    )


_DROPOUT = {"attention_dropout": 0.3}  # Every model has dropout, so that a test fails if it is ever on.
_GQA = {"num_key_value_heads": 2, **_DROPOUT}
_EXPERTS = {"num_experts_per_tok": 2, **_GQA}
_QWEN_EXPERTS = {"num_experts": 4, "moe_intermediate_size": 32, **_EXPERTS}
_WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"], **_GQA}
# The last two layers read the keys and values of the first two.
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _WINDOW["layer_types"] * 2}
_GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": _DROPOUT,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.1},
    "llama": _GQA,
    "mistral": {**_GQA, "sliding_window": None},
    "phi3": _GQA,
    "qwen2": _GQA,
    "qwen3": {**_GQA, "head_dim": 16},
    "granite": {**_GQA, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "mixtral": {"num_local_experts": 4, "router_jitter_noise": 0.1, **_EXPERTS},
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 3.0, **_EXPERTS},
    "olmoe": {"num_experts": 4, **_EXPERTS},
    "openmoe": {"num_local_experts": 4, "moe_layer_interval": 2, **_EXPERTS},
    "qwen2_moe": {"shared_expert_intermediate_size": 32, **_QWEN_EXPERTS},
    "qwen3_moe": _QWEN_EXPERTS,
    "gemma3_text": {**_WINDOW, "head_dim": 8},
    "gemma2": {**_WINDOW, "head_dim": 8, "final_logit_softcapping": 1.0, "attn_logit_softcapping": 0.1},
    "gemma4_text": _WINDOW | SHARED_KV | _GEMMA_4 | {"final_logit_softcapping": 1.0},
    "gpt_oss": _WINDOW | _EXPERTS | {"num_local_experts": 4, "head_dim": 8},
    "granitemoe_swa": _WINDOW | _EXPERTS | {"num_local_experts": 4},
    "mellum": _WINDOW | _QWEN_EXPERTS | {"head_dim": 8},
    "cohere2": {**_WINDOW, "logit_scale": 0.5},
    "exaone4": _WINDOW,
    "ministral": {**_WINDOW, "head_dim": 8},
    "olmo3": _WINDOW,
    "smollm3": {**_WINDOW, "use_sliding_window": True, "no_rope_layers": [0, 1]},
    "starcoder2": {**_GQA, "sliding_window": 4},
    # These cannot take packed attention.
    "bloom": {"hidden_dropout": 0.3},
    "mamba": {},
    "bert": {},
    "roberta": {},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 32},
}
_SOME_LAYERS = {"use_sliding_window": True, "layer_types": ["full_attention", "sliding_attention"]}
WINDOWED = {name: {"sliding_window": 4} for name in ("mistral", "mixtral", "phi3")}
WINDOWED |= {name: {"sliding_window": 4, **_SOME_LAYERS} for name in ("qwen2", "qwen2_moe", "qwen3")}
WINDOWED |= {"qwen3_moe": {"sliding_window": 4, "use_sliding_window": True}}
WINDOWED |= {name: {} for name, options in ARCHITECTURES.items() if options.get("sliding_window")}
ENCODERS = ("bert", "roberta", "deberta-v2")


def build(folder, architecture, tokenizer=None, auto_class=None, seed=0, **options):
    if tokenizer is None:
        special = {"llama": piece_tokenizer} | dict.fromkeys(ENCODERS, word_tokenizer)
        tokenizer = special.get(architecture, byte_tokenizer)()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    values = {"vocab_size": len(tokenizer), "max_position_embeddings": 256, "initializer_range": 0.1}
    config = AutoConfig.for_model(architecture, **sizes | ids | values | ARCHITECTURES[architecture] | options)
    torch.manual_seed(seed)
    auto_class = auto_class or (transformers.AutoModel if architecture in ENCODERS else AutoModelForCausalLM)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def turns(*texts):
    """A conversation in which the user speaks first."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def sentence(draw, low=1, high=6, words=WORDS):
    return " ".join(draw.choices(words, k=draw.randint(low, high)))


def conversations(count, seed=0):
    draw = random.Random(seed)
    return [
        {"messages": turns(f"{index} {sentence(draw)}", *(sentence(draw) for _ in range(draw.choice([1, 3]))))}
        for index in range(count)
    ]


def pairs(count, seed=0):
    """The chosen reply ends in "good", and the rejected one in "bad"."""
    draw = random.Random(seed)
    return [
        {"prompt": f"{index} {sentence(draw)}", "chosen": f"{sentence(draw)} good", "rejected": f"{sentence(draw)} bad"}
        for index in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tool(name, **types):
    properties = {key: {"type": type_, "description": f"The {key}"} for key, type_ in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": f"About {name}", "parameters": parameters}}


def call(name, id_="first1234", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, "id": id_}


def result(content, of=None):
    ids = {"tool_call_id": of["id"], "name": of["function"]["name"]} if of else {"tool_call_id": "first1234"}
    return {"role": "tool", "content": content, **ids}


def ratings(count, seed=0):
    """Two of three replies end in "good" and are liked. The others end in "bad"."""
    rows = enumerate(pairs(count, seed))
    return [
        {"prompt": r["prompt"], "completion": r["chosen" if n % 3 else "rejected"], "label": n % 3 > 0} for n, r in rows
    ]
