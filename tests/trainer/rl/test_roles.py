"""A method other than PPO can use the roles: here REINFORCE, with no critic and no reward model."""

import pytest
import torch
from torch.testing import assert_close

from kfp_rlhf.trainer.config.on_policy import OnPolicySettings
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.rl.roles import Actor, Objective, Reference, Roles, RoleSpec
from tests import oracle, tiny
from tests.stages import opened


def reward(example):
    return float(example.ids[-1] % 2) - 0.5


def reinforce(step, device):
    def loss(model, examples):
        logprobs = model(pack(examples, device)).logprobs.split([example.targets for example in examples])
        return {"loss": -sum(reward(e) * own.sum() for e, own in zip(examples, logprobs, strict=True)) / len(step)}

    return loss


def test_the_actor_follows_the_gradient_of_any_objective_and_the_reference_stays(tiny_model, tmp_path):
    values = {"model": "-", "data": "-", "output": "-", "precision": "fp32", "max_new_tokens": 4, "temperature": 1}
    settings = OnPolicySettings(**values, micro_batch_tokens=40, lr=1e-2, batch_size=8)
    policy, plain = opened(tiny_model("llama")), oracle.causal(tiny_model("llama"))
    specs = {"actor": RoleSpec(Actor, policy), "reference": RoleSpec(Reference, policy)}
    roles = Roles.colocated(specs, settings, strategy_for(settings))
    rollout = roles.actor.generate([policy.renderer.prompt(tiny.turns(word), 4) for word in tiny.WORDS[:8]], (0,))

    metrics = roles.actor.learn([Objective(reinforce, rollout.examples)], lr=1e-3)

    def loss_of(model):
        return -sum(reward(e) * oracle.logprobs(model, e.ids, e.mask).sum() for e in rollout.examples) / 8

    (expected := loss_of(plain)).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    assert metrics == pytest.approx({"loss": expected.item(), "grad_norm": norm.item()}, abs=1e-4)
    roles.actor.export(tmp_path)
    assert loss_of(oracle.causal(tmp_path / "model")) < expected - 0.1
    unmoved = [oracle.logprobs(plain, example.ids, example.mask) for example in rollout.examples]
    assert_close(roles.reference.logprobs(rollout), unmoved, atol=1e-4, rtol=0)
