"""The gate, where replies have reasoning or tool calls."""

import json

from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.evaluation.samples import stored_answer
from kfp_rlhf.trainer.rewards.judge_prompt import question
from tests import tiny
from tests.samples import fact, gate, polite, samples


def calling(name, content="", **arguments):
    return Answer.of({"role": "assistant", "content": content, "tool_calls": [tiny.call(name, **arguments)]})


def failed(metrics):
    return [reason.partition(" is ")[0] for reason in metrics["reasons"]]


def thinking_on(period):
    """On every so many prompts, the baseline is cut within its thought."""
    thought = Answer.of({"role": "assistant", "content": "", "reasoning_content": "Let me see"})
    return samples(
        baseline=lambda n: fact(n) if n % period else "...",
        more=lambda n: {} if n % period else stored_answer("baseline", thought),
    )


def test_a_rival_that_had_no_room_to_answer_is_not_beaten():
    few, most = gate(thinking_on(10)), gate(thinking_on(1))
    assert (few["prompts"], few["passed"], most["prompts"]) == (90, True, 0)
    assert "The share of the baseline's replies that were cut within their reasoning" in failed(most)


def test_text_that_looks_like_a_call_is_scored_apart_and_refuses_whatever_the_judge_says():
    call = calling("sun", on="mat")
    replies = stored_answer("baseline", call) | stored_answer("reference", call) | {"candidate": str(call)}
    options = {"reference": polite, "more": lambda n: {} if n % 10 else replies}
    assert failed(gate(samples(**options))) == ["The rise in missing or needless tool calls"]
    [first, *_] = samples(judge=lambda _, reply: len(reply.tool_calls), **options)
    assert (first["candidate_score"], first["baseline_score"]) == (0, 1)


def test_a_language_model_is_shown_calls_apart_from_the_content():
    call = calling("sun", on="mat")
    material = json.loads(question("m", {}, "", tiny.turns("Hi"), call, str(call))["messages"][1]["content"])
    assert material["reply_A"] == {"content": "", "tool_calls": [{"name": "sun", "arguments": {"on": "mat"}}]}
    assert material["reply_B"] == str(call)


def test_the_length_control_leaves_a_losers_calls_as_they_were():
    replies = stored_answer("candidate", calling("sun", polite(0), on="mat"))
    replies |= stored_answer("baseline", calling("moon", "alpha"))

    def is_valid(_, reply):
        return all(each["name"] == "sun" for each in reply.functions)

    [row] = samples(judge=is_valid, count=1, more=lambda _: replies)
    assert row["against"]["baseline"]["controlled_margin"] == 1
