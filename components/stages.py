"""The KFP components. A stage takes URIs and gives the URI of its artifact, at `<root>/<stage>/<fingerprint>`.

`settings` is a JSON object of the stage's other settings, and of where it runs. It is a string because KFP turns the
integers in a dictionary into floats. `run` and `step` say where the project's own pipeline keeps a step's record.
Leave them empty in yours.

KFP copies each function's source into the pipeline, so a body only imports and calls.
"""

from collections.abc import Callable
from typing import Any

from kfp import dsl
from kfp.dsl import Markdown, Metrics, Output

from kfp_rlhf.components.launch.settings import LAUNCHER_IMAGE

component: Callable[[Callable[..., Any]], Any] = dsl.component(base_image=LAUNCHER_IMAGE, install_kfp_package=False)


@component
def prepare(
    root: str,
    metrics: Output[Metrics],
    summary: Output[Markdown],
    instructions: list[str] = [],  # noqa: B006
    preferences: list[str] = [],  # noqa: B006
    prompts: list[str] = [],  # noqa: B006
    settings: str = "{}",
    run: str = "",
    step: str = "",
) -> str:
    """Read raw files, clean them, and split them into training and held-out data."""
    from kfp_rlhf.components.step import run_step

    sources = {"instructions": instructions, "preferences": preferences, "prompts": prompts}
    return run_step("prepare", root, settings, (run, step), metrics, summary, **sources)


@component
def sft(
    root: str,
    model: str,
    data: str,
    metrics: Output[Metrics],
    summary: Output[Markdown],
    settings: str = "{}",
    run: str = "",
    step: str = "",
) -> str:
    """Fine-tune a causal model on conversations."""
    from kfp_rlhf.components.step import run_step

    return run_step("sft", root, settings, (run, step), metrics, summary, model=model, data=data)


@component
def reward(
    root: str,
    model: str,
    data: str,
    metrics: Output[Metrics],
    summary: Output[Markdown],
    settings: str = "{}",
    run: str = "",
    step: str = "",
) -> str:
    """Train a reward model on preferences, and measure it on held-out pairs."""
    from kfp_rlhf.components.step import run_step

    return run_step("reward", root, settings, (run, step), metrics, summary, model=model, data=data)


@component
def reward_gate(
    reward_model: str, summary: Output[Markdown], settings: str = "{}", run: str = "", step: str = ""
) -> str:
    """Whether a reward model is good enough to optimise against: "yes" or "no"."""
    from kfp_rlhf.components.step import gate_step

    return gate_step(reward_model, settings, (run, step), summary)


@component
def ppo(
    root: str,
    model: str,
    reward_model: str,
    data: str,
    metrics: Output[Metrics],
    summary: Output[Markdown],
    critic_model: str = "",
    settings: str = "{}",
    run: str = "",
    step: str = "",
) -> str:
    """Optimise a policy against a reward model with PPO."""
    from kfp_rlhf.components.step import run_step

    models = {"model": model, "reward_model": reward_model, "critic_model": critic_model}
    return run_step("ppo", root, settings, (run, step), metrics, summary, data=data, **models)


@component
def moe(
    root: str,
    model: str,
    data: str,
    metrics: Output[Metrics],
    summary: Output[Markdown],
    settings: str = "{}",
    run: str = "",
    step: str = "",
) -> str:
    """Fine-tune a mixture-of-experts model. A dense model is first turned into one."""
    from kfp_rlhf.components.step import run_step

    return run_step("moe", root, settings, (run, step), metrics, summary, model=model, data=data)


@component
def evaluate(
    root: str,
    model: str,
    baseline: str,
    judge: str,
    data: str,
    metrics: Output[Metrics],
    summary: Output[Markdown],
    base: str = "",
    settings: str = "{}",
    run: str = "",
    step: str = "",
) -> str:
    """Compare a candidate with a baseline on held-out prompts, and say whether it may be promoted."""
    from kfp_rlhf.components.step import run_step

    models = {"model": model, "baseline": baseline, "base": base, "judge": judge}
    return run_step("evaluate", root, settings, (run, step), metrics, summary, data=data, **models)


@component
def promote(
    root: str, evaluation: str, summary: Output[Markdown], other_evaluation: str = "", run: str = "", step: str = ""
) -> str:
    """Put the better candidate that passed its evaluation into production: "yes" or "no"."""
    from kfp_rlhf.components.step import promote_step

    return promote_step(root, [evaluation, other_evaluation], (run, step), summary)


COMPONENTS = {
    each.python_func.__name__: each for each in (prepare, sft, reward, reward_gate, ppo, moe, evaluate, promote)
}
