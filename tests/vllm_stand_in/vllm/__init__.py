"""A stand-in for the part of vLLM 0.32 to 0.36 that we call, on plain transformers and with none of our code.

It has vLLM's defaults and its own copy of the weights. It takes only the arguments that it implements, and it fails
where vLLM would fail or hang. $STAND_IN_LOGIT_SCALE multiplies its logits, to play a gap from the trainer.
"""

import gc
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

ENVIRONMENT_AT_IMPORT = dict(os.environ)
_ARCHITECTURES = {
    *(f"{name}ForCausalLM" for name in ("Bloom", "Gemma2", "GPTNeoX", "GraniteMoe", "Llama", "Mixtral", "OPT")),
    *("Qwen2ForCausalLM", "Qwen3MoeForCausalLM", "HrmTextForCausalLM", "GPT2LMHeadModel"),
}
ModelRegistry = SimpleNamespace(get_supported_archs=lambda: _ARCHITECTURES)
started = []  # The files that each LLM was given.
_living = weakref.WeakSet()


@dataclass(kw_only=True)
class SamplingParams:
    temperature: float = 1.0
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int = 16
    logprobs: int | None = None
    detokenize: bool = True
    logit_bias: dict[int, float] | None = None

    def __post_init__(self):
        assert 0 < self.temperature <= 2
        assert self.seed is None or (type(self.seed) is int and -(2**63) <= self.seed < 2**63)
        assert self.stop_token_ids is None or type(self.stop_token_ids) is list
        self.temperature = max(self.temperature, 0.01)


class LLM:
    def __init__(
        self,
        model,
        *,
        load_format="auto",
        skip_tokenizer_init=False,
        generation_config="auto",
        logprobs_mode="raw_logprobs",
        dtype="auto",
        max_model_len=None,
        max_num_seqs=256,
        gpu_memory_utilization=0.9,
        distributed_executor_backend=None,
        enable_sleep_mode=False,
    ):
        files = sorted(path.name for path in Path(model).iterdir())
        assert load_format == "dummy" or "model.safetensors" in files
        assert skip_tokenizer_init or "tokenizer.json" in files
        assert generation_config in ("auto", "vllm")
        assert 0 < gpu_memory_utilization <= 1 <= max_num_seqs
        assert distributed_executor_backend == "external_launcher", "An iterator cannot reach another process."
        assert dist.is_initialized() or "MASTER_ADDR" in os.environ
        assert (int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"]) >= 0) == (dist.get_rank(), True)
        gc.collect()
        assert not _living, "The allocator for sleep mode serves one instance in a process."
        _living.add(self)
        started.append(files)

        self.config = AutoConfig.from_pretrained(model)
        assert self.config.architectures[0] in _ARCHITECTURES
        self.max_model_len = max_model_len or self.config.max_position_embeddings
        self.dtype = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[dtype]
        self.tempered = {"raw_logprobs": False, "processed_logprobs": True}[logprobs_mode]
        self.can_sleep, self.asleep = enable_sleep_mode, set()
        torch.manual_seed(0)
        torch.set_num_threads(1)
        # vLLM knows a model's tensors by their names in its files, which transformers writes only on the first rank.
        with tempfile.TemporaryDirectory() as folder, patch.object(dist, "is_initialized", lambda: False):
            AutoModelForCausalLM.from_config(self.config).save_pretrained(folder)
            self.garbage = {name: torch.randn(t.shape) for name, t in load_file(f"{folder}/model.safetensors").items()}
        self._load({})

    def sleep(self, level=1):
        assert self.can_sleep
        assert not self.asleep
        self.asleep = {"weights", "kv_cache"}
        if level == 2:
            self._load({})

    def wake_up(self, tags=None):
        assert set(tags or ()) <= self.asleep
        self.asleep -= set(tags or self.asleep)

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        return [{"reload_weights": self._reload_weights}[method](*args, **kwargs or {})]

    def generate(self, prompts, sampling_params, *, use_tqdm=True):
        assert not self.asleep, "The scheduler is paused until all of the memory is back."
        pairs = zip(prompts, sampling_params, strict=True)
        return [SimpleNamespace(outputs=[self._complete(prompt["prompt_token_ids"], own)]) for prompt, own in pairs]

    def _reload_weights(self, weights_iterator):
        """It keeps each tensor while it reads on. One that never comes is no error, and stays garbage."""
        assert "weights" not in self.asleep, "Their memory is not mapped."
        weights = dict(weights_iterator)
        if self.config.tie_word_embeddings:
            weights.pop("lm_head.weight", None)
        for name, tensor in weights.items():
            if name not in self.garbage:
                raise ValueError(f"The model has no parameter {name}.")
            assert type(tensor) in (torch.Tensor, torch.nn.Parameter)
            assert tensor.shape == self.garbage[name].shape
        self._load(weights)

    def _load(self, weights):
        copies = {name: t.detach().to(self.dtype).contiguous().clone() for name, t in (self.garbage | weights).items()}
        with tempfile.TemporaryDirectory() as folder:
            self.config.save_pretrained(folder)
            save_file(copies, f"{folder}/model.safetensors", {"format": "pt"})
            self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=self.dtype, attn_implementation="eager")

    @torch.no_grad()
    def _complete(self, prompt, params):
        assert type(prompt) is list
        assert 0 < len(prompt) < self.max_model_len
        assert params.logprobs in (None, 0)
        stops = [*(params.stop_token_ids or ()), *([] if params.ignore_eos else [self.config.eos_token_id])]
        random = None if params.seed is None else torch.Generator().manual_seed(params.seed)
        ids, tables, reason = [], [], None
        while reason is None:
            logits = self.model(torch.tensor([prompt + ids])).logits[0, -1].float()
            logits *= float(os.environ.get("STAND_IN_LOGIT_SCALE", 1))
            for token, bias in (params.logit_bias or {}).items():
                logits[token] += min(100.0, max(-100.0, bias))
            tempered = (logits / params.temperature).log_softmax(-1)
            token = (tempered - torch.empty_like(logits).exponential_(generator=random).log()).argmax().item()
            reported = tempered if self.tempered else logits.log_softmax(-1)
            ids.append(token)
            tables.append({token: SimpleNamespace(logprob=reported[token].item())})
            full = len(ids) == params.max_tokens or len(prompt + ids) == self.max_model_len
            reason = "stop" if token in stops else "length" if full else None
        return SimpleNamespace(
            token_ids=ids, logprobs=None if params.logprobs is None else tables, finish_reason=reason
        )
