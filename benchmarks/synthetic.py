"""Random models and rows, for a benchmark that has no network."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.store.jsonfiles import to_json_lines
from kfp_rlhf.trainer.tools.bench.models import END, write_random

PAD = END + 1
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 2048}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
# Llama 3.2 1B's shape, and a mixture of about as many weights.
_DENSE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
_DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
_MIXTURE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "vocab_size": 32000}
_MIXTURE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2}


def write_model(folder: Path, stage: str, small: bool) -> None:
    """The model that a stage starts from."""
    shape: dict[str, Any] = (_MIXTURE if stage == "moe" else _DENSE) | (_SMALL if small else {})
    config = AutoConfig.for_model("mixtral" if stage == "moe" else "llama", max_position_embeddings=8192, **shape)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        write_random(AutoModelForSequenceClassification if stage == "reward" else AutoModelForCausalLM, config, folder)
    if stage == "reward":  # The peer finds a row's end by its padding.
        config.pad_token_id = PAD
        config.save_pretrained(folder)
        AutoTokenizer.from_pretrained(folder, pad_token=f"<{PAD}>").save_pretrained(folder)


def random_ids(random: np.random.Generator, typical: int, vocabulary: int) -> list[int]:
    """Lengths are log-normal about `typical`. Tokens follow Zipf's law, which a model can learn."""
    length = max(2, int(random.lognormal(np.log(typical), 0.6)))
    ids: list[int] = np.exp(random.uniform(np.log(PAD + 1), np.log(vocabulary), length)).astype(int).tolist()
    return ids


def write_pairs(path: Path, count: int, prompt: int, reply: int, vocabulary: int) -> str:
    random = np.random.default_rng(0)

    def text(typical: int) -> str:
        return "".join(f"<{id_}>" for id_ in random_ids(random, typical, vocabulary))

    rows = [{"prompt": text(prompt), "chosen": text(reply), "rejected": text(reply)} for _ in range(count)]
    path.write_bytes(to_json_lines(rows))
    return str(path)
