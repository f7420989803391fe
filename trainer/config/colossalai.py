"""The options of ColossalAI's programs that have another name here. docs/from-colossalai.md maps all of them."""

_INSTEAD = {
    "pretrain": "model",
    "model_name": "model",
    "data_path": "data",
    "prompt_csv_url": "data",
    "dataset": "data",
    "task_name": "data, as hf://NAME?config=TASK",
    "save_path": "output",
    "output_path": "output",
    "need_optim_ckpt": "keep_checkpoint",
    "max_len": "max_length",
    "num_epoch": "epochs",
    "max_epochs": "epochs, or ppo_epochs for PPO's passes over a rollout",
    "accumulation_steps": "batch_size, which counts a whole step, and micro_batch_tokens, which bounds a pass",
    "train_batch_size": "batch_size, which counts the samples of all processes",
    "use_kernel": "use_kernels",
    "use_layernorm_kernel": "use_kernels",
    **dict.fromkeys(("num_episodes", "max_timesteps"), "max_steps (steps in a benchmark), which counts iterations"),
    **dict.fromkeys(("experience_batch_size", "update_timesteps"), "rollout_size, the prompts of a whole iteration"),
}


def what_replaces(option: str) -> str | None:
    """A sentence for one of those options, as a key or a flag. The nearest of our names would often mislead."""
    instead = _INSTEAD.get(option.lstrip("-").partition("=")[0].replace("-", "_"))
    return instead and f"That is ColossalAI's name. Here, set {instead}."
