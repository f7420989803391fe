"""PPO from the papers, in plain transformers and torch, one sequence at a time. It imports none of our code.

The rewards are those of Ziegler et al. (2019), the advantages those of Schulman et al. (2016, equation 16), and the
surrogate that of Schulman et al. (2017, equation 7). The value loss is half the larger of two squared errors.
"""

from statistics import fmean
from types import SimpleNamespace

import torch

from tests import oracle


class Ppo:
    def __init__(self, policy, reward_model, **settings):
        self.settings = SimpleNamespace(**settings)
        self.actor, self.reference = oracle.causal(policy), oracle.causal(policy)
        self.reward_model, self.critic = oracle.classifier(reward_model), oracle.classifier(reward_model)
        self.mean, self.std = (self.critic.config.reward_calibration[name] for name in ("mean", "std"))
        head = torch.nn.Linear(self.critic.score.in_features, 1)
        head.weight.data, head.bias.data = (
            self.critic.score.weight.data / self.std,
            torch.tensor([-self.mean / self.std]),
        )
        self.critic.score = head
        self.optimizers = {
            model: torch.optim.AdamW(model.parameters(), lr, weight_decay=0)
            for model, lr in ((self.actor, settings["lr"]), (self.critic, settings["critic_lr"]))
        }

    def logprobs(self, model, prompt, reply):
        mask = [False] * len(prompt) + [True] * len(reply)
        return oracle.logprobs(model, prompt + reply, mask, self.settings.temperature)

    def values(self, prompt, reply):
        """Each state is a sequence of its own."""
        return torch.cat([oracle.logits(self.critic, prompt + reply[:t]) for t in range(len(reply))])

    @torch.no_grad()
    def episode(self, prompt, reply, scored_ids, stopped):
        s, length = self.settings, len(reply)
        score = (oracle.score(self.reward_model, scored_ids) - self.mean) / self.std
        score -= 0 if stopped else s.no_stop_penalty
        logprobs, values = self.logprobs(self.actor, prompt, reply), self.values(prompt, reply)
        kl = logprobs - self.logprobs(self.reference, prompt, reply)
        rewards = [-s.kl_coef * kl[t] + (score if t == length - 1 else 0) for t in range(length)]
        deltas = [rewards[t] + s.gamma * (values[t + 1] if t + 1 < length else 0) - values[t] for t in range(length)]
        advantages = torch.stack(
            [sum((s.gamma * s.gae_lambda) ** k * deltas[t + k] for k in range(length - t)) for t in range(length)]
        )
        found = {"logprobs": logprobs, "values": values, "advantages": advantages, "returns": advantages + values}
        return SimpleNamespace(prompt=prompt, reply=reply, score=score, kl=kl.sum().item(), **found)

    def iterate(self, episodes, minibatches):
        """Learn from the episodes, in minibatches of their indices. Gives the figures of the iteration."""
        raw = torch.cat([episode.advantages for episode in episodes])
        for episode in episodes:
            episode.advantages = (episode.advantages - raw.mean()) / raw.std(correction=0)
        updates = [self.update([episodes[index] for index in minibatch]) for minibatch in minibatches]
        figures = {name: fmean(update[name] for update in updates) for name in updates[0]}
        return figures | {"reward": fmean(each.score for each in episodes), "kl": fmean(each.kl for each in episodes)}

    def update(self, episodes):
        s = self.settings
        old, old_values, advantages, returns = (
            torch.cat([getattr(each, name) for each in episodes])
            for name in ("logprobs", "values", "advantages", "returns")
        )
        ratio = (torch.cat([self.logprobs(self.actor, each.prompt, each.reply) for each in episodes]) - old).exp()
        surrogate = torch.min(ratio * advantages, ratio.clip(1 - s.clip_range, 1 + s.clip_range) * advantages)
        high, low = (ratio > 1 + s.clip_range) & (advantages > 0), (ratio < 1 - s.clip_range) & (advantages < 0)

        values = torch.cat([self.values(each.prompt, each.reply) for each in episodes])
        near = old_values + (values - old_values).clip(-s.value_clip_range, s.value_clip_range)
        free, held = (values - returns) ** 2, (near - returns) ** 2

        policy_loss, value_loss = -surrogate.mean(), torch.max(free, held).mean() / 2
        return {
            "policy_loss": policy_loss.item(),
            "value_loss": value_loss.item(),
            "grad_norm": self.descend(self.actor, policy_loss),
            "critic_grad_norm": self.descend(self.critic, value_loss),
            "clip_fraction": (high | low).float().mean().item(),
            "clipped_high": high.float().mean().item(),
            "clipped_low": low.float().mean().item(),
            "clipped_values": (held > free + 1e-3).float().mean().item(),
        }

    def descend(self, model, loss):
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), self.settings.max_grad_norm)
        self.optimizers[model].step()
        return norm.item()
