"""One run of TRL, on the token ids that `workload.py` wrote. `contest.py` gives the options.

python benchmarks/trl_peer.py OPTIONS_AS_JSON RESULT.json
"""

import argparse
import inspect
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from length_reward import characters
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Each step's time and loss, and the first rollout."""

    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.rollout: dict[str, Any] | None = None
        self.references: list[float] = []  # The seconds of each micro-batch that the reference scored beforehand.

    def on_train_begin(self, *arguments: Any, **options: Any) -> None:
        self.last = time.perf_counter()

    def on_log(self, *arguments: Any, logs: dict[str, float], **options: Any) -> None:
        if "loss" in logs or "loss/value_avg" in logs:
            figures = {name: logs.get(name) for name in ("loss", "grad_norm")} | {
                "value_loss": logs.get("loss/value_avg")
            }
            self.steps.append({"seconds": time.perf_counter() - self.last, **figures})
        if "loss/value_avg" in logs and self.rollout is None:
            # The trainer hands its rollout to no one, so this reads it from the frame of `train`.
            found = next(frame.frame.f_locals for frame in inspect.stack(0) if frame.function == "train")
            names = ("queries", "postprocessed_responses", "logprobs", "values", "scores", "returns")
            self.rollout = {name: found[name].tolist() for name in names}
        self.last = time.perf_counter()


def supervised(options: argparse.Namespace, shared: dict[str, Any], recorder: Recorder) -> Any:
    import trl

    shared |= {"max_length": None, "train_sampling_strategy": "sequential"}
    if options.stage == "reward":
        model = AutoModelForSequenceClassification.from_pretrained(options.model, dtype=torch.float32)
        return trl.RewardTrainer, trl.RewardConfig(**shared), {"model": model}
    # Autocast passes the default grouped product by, which would leave the experts in fp32.
    experts = {"experts_implementation": "eager"} if options.stage == "moe" and shared["bf16"] else {}
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, **experts)
    extra = {"router_aux_loss_coef": 0.0} if options.stage == "moe" else {}
    return trl.SFTTrainer, trl.SFTConfig(completion_only_loss=True, **shared, **extra), {"model": model}


def direct(options: argparse.Namespace, shared: dict[str, Any], recorder: Recorder) -> Any:
    """DPO or KTO. With the reference's scores computed beforehand, it does the same work in less memory."""
    import trl

    def with_mismatches(rows: dict[str, list[Any]]) -> dict[str, list[Any]]:
        replies = rows["completion_ids"]
        return {"KL_completion_ids": replies[-1:] + replies[:-1], "label": [liked for [liked] in rows["label"]]}

    class Trainer(getattr(trl, f"{options.stage.upper()}Trainer")):  # type: ignore[misc]
        def _prepare_dataset(self, rows: Dataset, *_: Any) -> Dataset:
            is_kto = options.stage == "kto"
            return rows.map(with_mismatches, batched=True, batch_size=options.micro_batch) if is_kto else rows

        def compute_ref_log_probs(self, *arguments: Any) -> Any:
            started, found = time.perf_counter(), super().compute_ref_log_probs(*arguments)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            recorder.references.append(time.perf_counter() - started)
            return found

    shared |= {"max_length": None, "train_sampling_strategy": "sequential", "precompute_ref_log_probs": True}
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    return Trainer, getattr(trl, f"{options.stage.upper()}Config")(**shared), {"model": model}


def grpo(options: argparse.Namespace, shared: dict[str, Any], recorder: Recorder) -> Any:
    import trl

    class Trainer(trl.GRPOTrainer):  # type: ignore[misc]
        def _tokenize_prompts(self, prompts: list[str]) -> Any:
            return list(map(json.loads, prompts)), None, {}

    def reward(prompts: list[str], completions: list[str], completion_ids: list[list[int]], **_: Any) -> list[float]:
        first = {
            "prompts": list(map(json.loads, prompts)),
            "replies": completion_ids,
            "rewards": characters(completions),
        }
        recorder.rollout = recorder.rollout or first
        return characters(completions)

    config = trl.GRPOConfig(
        **shared,
        num_generations=options.group,
        max_completion_length=options.new_tokens,
        temperature=options.temperature,
        beta=options.kl_coef,
        shuffle_dataset=False,
        model_init_kwargs={"dtype": "bfloat16" if shared["bf16"] else "float32"},  # The reference's.
    )
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    return Trainer, config, {"model": model, "reward_funcs": reward}


def ppo(options: argparse.Namespace, shared: dict[str, Any], recorder: Recorder) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    frozen = torch.bfloat16 if shared["bf16"] else torch.float32
    scorer = options.scorer
    models = {
        "model": AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        "ref_model": AutoModelForCausalLM.from_pretrained(options.model, dtype=frozen),
        "value_model": AutoModelForSequenceClassification.from_pretrained(scorer, dtype=torch.float32),
        "reward_model": AutoModelForSequenceClassification.from_pretrained(scorer, dtype=frozen),
    }
    config = PPOConfig(
        **shared,
        num_ppo_epochs=1,
        response_length=options.new_tokens,
        temperature=options.temperature,
        stop_token="eos",
        num_sample_generations=0,
        local_rollout_forward_batch_size=options.batch,
    )
    return PPOTrainer, config, models


def main(given: str, result: str) -> None:
    options = argparse.Namespace(**json.loads(given))
    torch.backends.cuda.enable_cudnn_sdp(False)  # As `rlhf` does. It is slow where shapes vary.

    shared = {
        "output_dir": options.output,
        "per_device_train_batch_size": options.micro_batch,
        "gradient_accumulation_steps": options.batch // options.micro_batch,
        "num_train_epochs": 1,
        "learning_rate": options.lr,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch_fused",
        "bf16": options.bf16,
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    recorder, build = (
        Recorder(),
        {"ppo": ppo, "grpo": grpo, "dpo": direct, "kto": direct}.get(options.stage, supervised),
    )
    trainer, config, models = build(options, shared, recorder)
    models["model"].get_input_embeddings().padding_idx = None  # As `rlhf` does, since that token also ends a turn.
    if options.stage == "ppo":  # It needs a padding token that is not the stop token, as the scorer has.
        tokenizer = AutoTokenizer.from_pretrained(options.scorer, padding_side="left")
    else:
        tokenizer = AutoTokenizer.from_pretrained(
            options.model, padding_side="left" if options.stage == "grpo" else "right"
        )
    rows = Dataset.from_list(json.loads(Path(options.rows).read_text()))
    if options.stage == "grpo":
        rows = Dataset.from_list([{"prompt": json.dumps(row["input_ids"])} for row in rows])
    trainer(args=config, processing_class=tokenizer, train_dataset=rows, callbacks=[recorder], **models).train()
    for index, seconds in enumerate(recorder.references):
        recorder.steps[index * options.micro_batch // options.batch]["seconds"] += seconds
    found = {"steps": recorder.steps, "rollout": recorder.rollout, "gpu_bytes": torch.cuda.max_memory_allocated()}
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
