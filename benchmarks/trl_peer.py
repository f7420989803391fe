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
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback


class Recorder(TrainerCallback):  # type: ignore[misc]
    """Each step's time and loss, and PPO's first rollout."""

    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self.rollout: dict[str, Any] | None = None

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


def supervised(options: argparse.Namespace, shared: dict[str, Any]) -> Any:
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


def ppo(options: argparse.Namespace, shared: dict[str, Any]) -> Any:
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
    trainer, config, models = (ppo if options.stage == "ppo" else supervised)(options, shared)
    if options.stage == "ppo":  # It needs a padding token that is not the stop token, as the scorer has.
        tokenizer = AutoTokenizer.from_pretrained(options.scorer, padding_side="left")
    else:
        tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
    rows = Dataset.from_list(json.loads(Path(options.rows).read_text()))
    recorder = Recorder()
    trainer(args=config, processing_class=tokenizer, train_dataset=rows, callbacks=[recorder], **models).train()
    found = {"steps": recorder.steps, "rollout": recorder.rollout, "gpu_bytes": torch.cuda.max_memory_allocated()}
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
