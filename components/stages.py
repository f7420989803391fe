"""One KFP component a stage. Each takes URIs and gives the URI of its artifact, at `<root>/<stage>/<fingerprint>`.

`settings` is a JSON object of the stage's other settings. It is a string because KFP turns the integers in a
dictionary into floats. KFP copies each function's source into the pipeline, so a body only imports and calls.
"""

from importlib import metadata

from kfp import dsl
from kfp.dsl import Metrics, Output

DEFAULT_IMAGE = f"kfp-rlhf:{metadata.version('kfp-rlhf')}"

_component = dsl.component(base_image=DEFAULT_IMAGE, install_kfp_package=False)


@_component
def prepare(
    root: str,
    metrics: Output[Metrics],
    instructions: list[str] = [],  # noqa: B006
    preferences: list[str] = [],  # noqa: B006
    prompts: list[str] = [],  # noqa: B006
    settings: str = "{}",
) -> str:
    """Read raw files, clean them, and split them into training and held-out data."""
    from kfp_rlhf.components.step import run_step

    return run_step(
        "prepare", root, settings, metrics, instructions=instructions, preferences=preferences, prompts=prompts
    )


@_component
def sft(root: str, model: str, data: str, metrics: Output[Metrics], settings: str = "{}") -> str:
    """Fine-tune a causal model on conversations."""
    from kfp_rlhf.components.step import run_step

    return run_step("sft", root, settings, metrics, model=model, data=data)


@_component
def reward(root: str, model: str, data: str, metrics: Output[Metrics], settings: str = "{}") -> str:
    """Train a reward model on preferences, and measure it on held-out pairs."""
    from kfp_rlhf.components.step import run_step

    return run_step("reward", root, settings, metrics, model=model, data=data)


@_component
def ppo(
    root: str,
    model: str,
    reward_model: str,
    data: str,
    metrics: Output[Metrics],
    critic_model: str = "",
    settings: str = "{}",
) -> str:
    """Optimise a policy against a reward model with PPO."""
    from kfp_rlhf.components.step import run_step

    return run_step(
        "ppo", root, settings, metrics, model=model, reward_model=reward_model, critic_model=critic_model, data=data
    )


@_component
def moe(root: str, model: str, data: str, metrics: Output[Metrics], settings: str = "{}") -> str:
    """Fine-tune a mixture-of-experts model. A dense model is first turned into one."""
    from kfp_rlhf.components.step import run_step

    return run_step("moe", root, settings, metrics, model=model, data=data)


@_component
def evaluate(
    root: str, model: str, baseline: str, judge: str, data: str, metrics: Output[Metrics], settings: str = "{}"
) -> str:
    """Compare a candidate with a baseline on held-out prompts."""
    from kfp_rlhf.components.step import run_step

    return run_step("evaluate", root, settings, metrics, model=model, baseline=baseline, judge=judge, data=data)


COMPONENTS = {"prepare": prepare, "sft": sft, "reward": reward, "ppo": ppo, "moe": moe, "evaluate": evaluate}
