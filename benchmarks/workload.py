"""The work that both sides of `against_trl.py` do: the same models, and the same rows in the same steps."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from kfp_rlhf.trainer import losses
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.data.records import Record
from kfp_rlhf.trainer.data.samples import Comparison, Example
from kfp_rlhf.trainer.models.experts import Routing, upcycle
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.reward import Calibration, RewardModel
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.models.value import ValueModel
from kfp_rlhf.trainer.stages.reward import render_pair

BATCH, MAX_LENGTH, MAX_PROMPT, NEW_TOKENS, TEMPERATURE = 16, 512, 192, 64, 0.7
KINDS = {"sft": "instructions", "moe": "instructions", "reward": "preferences", "ppo": "prompts"}


def opened(model: str | Path) -> Pretrained:
    return Pretrained(ModelSource.find(str(model)), 4 * MAX_LENGTH)


def write_models(model: str, folder: Path) -> None:
    """Both sides start from these, so that they have the same random head and the same random routers."""
    torch.manual_seed(0)
    RewardModel.start_from(pretrained := opened(model)).export(pretrained, Calibration(), folder / "scorer")
    mixture = upcycle(LanguageModel.load(pretrained := opened(model)).model, Routing(num_experts=4, top_k=2))
    LanguageModel(mixture).export(pretrained, folder / "mixture")


def write_rows(model: str, data: str, stage: str, steps: int, folder: Path) -> None:
    """Text for `rlhf`, and for the peer the ids that `rlhf` makes of it, in the order that it takes them."""
    renderer = opened(model).renderer

    def as_ids(row: Record) -> dict[str, list[int]]:
        if stage == "ppo":
            return {"input_ids": renderer.prompt(row["prompt"], NEW_TOKENS).ids}
        if stage == "reward":
            pair = render_pair(renderer, row)
            return {"chosen_ids": pair.prompt + pair.replies[0], "rejected_ids": pair.prompt + pair.replies[1]}
        example = renderer.example(row["messages"], "last")
        return {"input_ids": example.ids, "completion_mask": list(map(int, example.mask))}

    shape: Callable[[Record], Record] = {
        "instructions": lambda pair: {"messages": pair["prompt"] + pair["chosen"]},
        "preferences": lambda pair: {side: pair[side] for side in ("prompt", "chosen", "rejected")},
        "prompts": lambda pair: {"prompt": pair["prompt"]},
    }[KINDS[stage]]
    limit = MAX_PROMPT if stage == "ppo" else MAX_LENGTH
    fitting = (row for row in map(shape, _records(data, "preferences")) if max(map(len, as_ids(row).values())) <= limit)
    text = folder / f"{stage}.jsonl"
    text.write_text("".join(json.dumps(next(fitting)) + "\n" for _ in range(steps * BATCH)))

    rows = Dataset("rows", _records(str(text), KINDS[stage]), as_ids)
    ordered = [row for step in range(1, steps + 1) for row in rows.batch(step, BATCH, seed=0)]
    (folder / f"{stage}.json").write_text(json.dumps(ordered))


@torch.no_grad()
def rescore(model: str, folder: Path, rollout: dict[str, Any]) -> dict[str, tuple[float, float]]:
    """Two samplers write different replies, so this gives ours and the peer's figures for the peer's first rollout.

    It takes the replies that never stopped. After a stop token, the peer counts one value more than there are actions.
    """
    policy, scorer = opened(model), opened(folder / "scorer")
    actor, critic, judge = LanguageModel.load(policy), ValueModel.start_from(scorer), RewardModel.load(scorer)
    pad, figures = scorer.tokenizer.pad_token_id, []
    for network in (actor, critic, judge):
        network.float()
    for query, reply, logprobs, values, score, returns in zip(*rollout.values(), strict=True):
        if pad not in reply and not set(reply) & set(policy.renderer.stop_ids):
            example = Example.of([id_ for id_ in query if id_ != pad], reply)
            own_logprobs, own_values = actor(pack([example]), TEMPERATURE).logprobs, critic(pack([example]))
            own_score = judge(pack([Comparison([], [example.ids])])).item()
            rewards = losses.token_rewards(own_score, own_logprobs, own_logprobs, kl_coef=0.05)
            own_returns = own_values + losses.gae(rewards, own_values, gamma=1.0, lam=0.95)
            own_loss = losses.clipped_value_loss(own_values, own_values, own_returns, clip=0.2).mean()
            loss = 0.5 * (torch.tensor(values) - torch.tensor(returns)).square().mean()
            figures.append([own_logprobs.mean(), torch.tensor(logprobs).mean(), own_score, score, own_loss, loss])
    means = torch.tensor(figures).mean(0).view(3, 2).tolist()
    return dict(zip(("log-probability", "score", "value loss"), map(tuple, means), strict=True))


def _records(data: str, kind: str) -> Iterator[Record]:
    return iter(DataInput.find(data, (kind,), 0).records(kind, "train"))
