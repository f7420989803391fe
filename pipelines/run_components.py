"""The two components that begin and end the project's own pipeline. As in the stages, a body only imports and calls."""

from typing import NamedTuple

from kfp.dsl import HTML, Markdown, Output

from kfp_rlhf.components.stages import component


@component
def start(
    root: str,
    run_id: str,
    recipe: str,
    trainer_image: str,
    nodes: int,
    gpus: int,
    model: str = "",
    instructions: list[str] = [],  # noqa: B006
    preferences: list[str] = [],  # noqa: B006
    prompts: list[str] = [],  # noqa: B006
    prepare_settings: str = "{}",
    sft_settings: str = "{}",
    reward_settings: str = "{}",
    reward_gate_settings: str = "{}",
    ppo_settings: str = "{}",
    moe_settings: str = "{}",
    evaluate_settings: str = "{}",
) -> NamedTuple(  # type: ignore[valid-type]
    "Outputs",
    Output=str,  # Whether to proceed. The local runner finds a condition's value under this name only.
    production=str,
    run=str,
    prepare=str,
    sft=str,
    reward=str,
    reward_gate=str,
    ppo=str,
    moe=str,
    evaluate=str,
):
    """Freeze the data, see whether anything has changed, and settle every later step's settings."""
    parameters = dict(locals())
    from kfp_rlhf.pipelines.run_start import start_step

    return start_step(parameters)


@component
def finish(
    root: str,
    run_id: str,
    name: str,
    settings: str,
    summary: Output[Markdown],
    report: Output[HTML],
    namespaces: str = "",
) -> str:
    """Work out the run's outcome, write its report, and tell the webhook."""
    from kfp_rlhf.pipelines.run_finish import finish_step

    return finish_step(root, run_id, name, settings, summary, report, namespaces.split())
