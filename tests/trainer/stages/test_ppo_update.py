import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, GenerationConfig

from kfp_rlhf.trainer.rl.roles import Actor
from tests import oracle, tiny
from tests.ppo_oracle import Ppo
from tests.stages import model_of, run

TEXTS = ["hello", "the cat sat on a mat", "a dog", "is the sun hot", "big", "red mat"]
STOPS = [0, *range(100, 135)]  # So many that some replies stop and some do not.
# No two are equal and none is a default, so one that is used in another's place, or not at all, shows.
SETTINGS = {"gamma": 0.9, "gae_lambda": 0.7, "kl_coef": 0.3, "no_stop_penalty": 0.6, "temperature": 0.8}
SETTINGS |= {"clip_range": 0.15, "value_clip_range": 0.1, "lr": 1e-3, "critic_lr": 2e-3, "max_grad_norm": 2.5}


@pytest.mark.invariant(number=40)
def test_whole_iterations_are_those_of_the_papers(tmp_path, monkeypatch):
    """It takes two, since the first has no KL. Only the sampled tokens and their order come from the stage."""
    tokenizer = tiny.byte_tokenizer()
    policy = tiny.build(tmp_path / "policy", "llama", tokenizer)
    GenerationConfig(eos_token_id=STOPS).save_pretrained(policy)
    scoring = {"num_labels": 1, "reward_calibration": {"mean": 0.4, "std": 0.5}}
    judge = tiny.build(tmp_path / "judge", "llama", tokenizer, AutoModelForSequenceClassification, seed=1, **scoring)

    minibatches, learn = [], Actor.learn
    monkeypatch.setattr(
        Actor, "learn", lambda self, *given: minibatches.append(given[0][0].samples) or learn(self, *given)
    )
    data = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in TEXTS])
    values = {"model": policy, "reward_model": judge, "data": data, "heldout_fraction": 0, "keep_checkpoint": True}
    values |= {"max_steps": 2, "rollout_size": 6, "batch_size": 3, "ppo_epochs": 2, "max_new_tokens": 5}
    trained = run("ppo", tmp_path / "out", **values, **SETTINGS, lr_schedule="constant")

    expected = Ppo(policy, judge, **SETTINGS)
    texts = {tuple(tokenizer(f"User: {text}\n\nAssistant:").input_ids): text for text in TEXTS}

    def worked_out(ids, mask):
        prompt, reply = ids[: mask.index(True)], ids[mask.index(True) :]
        stopped = reply[-1] in STOPS
        text = f"{texts[tuple(prompt)]}\n\n{tokenizer.decode(reply[:-1] if stopped else reply)}"
        return expected.episode(prompt, reply, tokenizer(text, split_special_tokens=True).input_ids, stopped)

    assert len(minibatches) == 8
    for step, its_own in zip(trained.rows("steps.jsonl"), (minibatches[:4], minibatches[4:]), strict=True):
        ours = its_own[0] + its_own[1]
        theirs = [worked_out(list(each.example.ids), list(each.example.mask)) for each in ours]
        places = {id(each): place for place, each in enumerate(ours)}
        figures = expected.iterate(theirs, [[places[id(each)] for each in minibatch] for minibatch in its_own])

        assert 0 < step["stop_rate"] < 1
        assert min(figures.pop(name) for name in ("clipped_high", "clipped_low", "clipped_values")) > 0.03
        for name in ("logprobs", "values", "returns", "advantages"):
            assert_close(*([getattr(each, name) for each in side] for side in (ours, theirs)), atol=2e-4, rtol=0)
        assert {name: step[name] for name in figures} == pytest.approx(figures, rel=1e-3, abs=1e-4)
    assert abs(step["kl"]) > 0.1

    assert_close(oracle.weights(model_of(trained)), dict(expected.actor.state_dict()), atol=5e-5, rtol=0)
    [file] = trained.fetch("checkpoints/").glob("*/critic/*.safetensors")
    critic = {key.removesuffix("@0"): values for key, values in load_file(file).items() if "/" not in key}
    plain = {name.replace("score.", "head."): each.flatten() for name, each in expected.critic.state_dict().items()}
    assert_close(critic, plain, atol=5e-5, rtol=0)
