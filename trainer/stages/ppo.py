"""PPO: sample replies, score them, and move the policy toward the better ones, but not far from where it began."""

import functools
from pathlib import Path
from statistics import fmean

from kfp_rlhf.trainer.config import PpoSettings
from kfp_rlhf.trainer.console import say
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.records import Metrics
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.data.samples import Example, Prompt, count_cut
from kfp_rlhf.trainer.job import Job
from kfp_rlhf.trainer.loop import Step, Task, planned_tokens, train
from kfp_rlhf.trainer.rl.kl import KlController
from kfp_rlhf.trainer.rl.placement import placed
from kfp_rlhf.trainer.rl.roles import Cast, Roles
from kfp_rlhf.trainer.rl.rollout import make_experience

_SAMPLING, _SHUFFLING = 1, 2  # Set a step's two random streams apart.
_NO_CHOICE = 1e-3  # Nats a token. Below this entropy, a prompt all but always gets the same reply.


def iterate(
    roles: Roles, kl: KlController, pretraining: Dataset[Example] | None, settings: PpoSettings, step: Step[Prompt]
) -> Metrics:
    buffer = make_experience(roles, step.samples, kl.coef, settings, (settings.seed, _SAMPLING, step.number))

    critic_lr = step.lr * (settings.critic_lr or settings.lr) / settings.lr
    minibatches = buffer.minibatches(settings.batch_size, settings.ppo_epochs, (settings.seed, _SHUFFLING, step.number))
    updates, per_step = [], settings.ppo_epochs * -(-settings.rollout_size // settings.batch_size)
    for update, minibatch in enumerate(minibatches, start=(step.number - 1) * per_step + 1):
        mix = pretraining.batch(update, settings.batch_size, settings.seed) if pretraining else []
        actor, critic = roles.wait(roles.actor.learn(minibatch, mix, step.lr), roles.critic.learn(minibatch, critic_lr))
        updates.append(actor | critic)

    figures = {name: fmean(update[name] for update in updates) for name in updates[0]} | buffer.figures()
    figures["loss"] += figures["value_loss"]
    figures["ratio_gap"] = updates[0]["ratio_gap"]  # Before any update, so all of it is rounding.
    figures["kl_coef"] = kl.coef
    kl.update(figures["kl"], replies=len(step.samples))
    if step.number == 1 and figures["entropy"] < _NO_CHOICE:
        say(
            "The policy tries only one reply to each prompt, so PPO has nothing to choose between and may spoil it. "
            "Raise ppo.temperature, run fewer steps of SFT, give it more varied replies, or leave PPO out."
        )
    return figures


def ppo(job: Job[PpoSettings], folder: Path) -> Metrics:
    settings, cast = job.settings, Cast.open(job)
    prompts, pretraining = read_data(job, cast.policy.renderer)
    cut = count_cut(prompt for block in prompts.blocks(1024) for prompt in block)
    kl = KlController(settings.kl_coef, settings.kl_target, settings.kl_horizon)

    # A token is written and scored once, which is about one pass of learning, and then learned from in each epoch.
    tokens = planned_tokens(settings, prompts, settings.rollout_size, settings.max_new_tokens) * (
        1 + settings.ppo_epochs
    )

    with placed(job, cast) as roles:
        roles.wait(roles.actor.expect(tokens), roles.critic.expect(tokens))
        learners = {"actor": roles.actor.learner, "critic": roles.critic.learner}
        update = functools.partial(iterate, roles, kl, pretraining, settings)
        task = Task(prompts, settings.rollout_size, update, learners, state={"kl": kl})
        steps = train(job, task, roles.world, folder)
        roles.actor.export(folder / "model")
    return {
        "reward_before": steps[0]["reward"],
        **{name: steps[-1][name] for name in ("reward", "kl", "stop_rate", "response_length")},
        "steps": len(steps),
        "critic_from": cast.critic.uri,
        "rows": {"train": prompts.counts() | {"cut": cut}},
    }


def read_data(job: Job[PpoSettings], renderer: Renderer) -> tuple[Dataset[Prompt], Dataset[Example] | None]:
    """The prompts, and the conversations for the pretraining mix if it has any weight."""
    reserve = job.settings.max_new_tokens
    records = job.data.records("prompts", "train")
    prompts = Dataset("training prompts", records, lambda row: renderer.prompt(row["prompt"], reserve)).require_rows()
    if not job.settings.ptx_coef:
        return prompts, None
    records = job.data.records("instructions", "train")
    conversations = Dataset(
        "conversations for ptx_coef", records, lambda row: renderer.example(row["messages"], "last")
    )
    return prompts, conversations.require_rows()
