"""Rows with reasoning and tool calls, through every stage."""

import json
from datetime import datetime

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.store import output
from tests import oracle, tiny
from tests.stages import curve, model_of, run, settings_of

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}:"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<|call|>{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    "{% if add_generation_prompt and loud is defined and loud %}<think></think>{% endif %}"
)
TOOLS = [tiny.tool("sun", on="string")]
CALL = {"role": "assistant", "content": "", "reasoning_content": "hot", "tool_calls": [tiny.call("sun", on="mat")]}
GOOD = {"role": "assistant", "content": "good", "reasoning_content": "red"}
CHATS = [[*tiny.turns(f"{number} hello"), CALL, tiny.result("big"), GOOD] for number in range(12)]
CALLED = '{"name": "sun", "arguments": {"on": "mat"}}'
JUDGE = """
def score(prompt, reply):
    assert prompt[0]["tools"][0]["function"]["name"] == "sun"
    return 100 * (reply.reasoning in ("hot", "red")) + 10 * len(reply.tool_calls) + (reply == "good")
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = tiny.piece_tokenizer(chat_template=TEMPLATE)
    tokenizer.add_tokens(["<|call|>", "<think>", "</think>"], special_tokens=True)
    return tiny.build(tmp_path_factory.mktemp("base"), "llama", tokenizer)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = [{"messages": chat, "tools": TOOLS} for chat in CHATS]
    pairs = [{"prompt": chat[:1], "chosen": [CALL], "rejected": [GOOD], "tools": TOOLS} for chat in CHATS[:8]]
    pairs.append(pairs[0] | {"chosen": [GOOD | {"reasoning_content": "a"}]})
    files = {"instructions": rows[:8], "heldout_instructions": rows[8:], "preferences": pairs}
    sources = {name: tiny.write_rows(folder / f"{name}.jsonl", each) for name, each in files.items()}
    return run("prepare", folder / "out", heldout_fraction=0, **sources).uri


@pytest.fixture(scope="module")
def tuned(base, data, tmp_path_factory):
    return run("sft", tmp_path_factory.mktemp("sft") / "out", model=base, data=data, lr=1e-2, max_steps=60)


@pytest.fixture(scope="module")
def scorer(tuned, data, tmp_path_factory):
    return run("reward", tmp_path_factory.mktemp("reward") / "out", model=tuned.uri, data=data, lr=3e-3, max_steps=4)


def test_the_first_loss_is_that_of_each_reply_after_its_own_prompt(base, data, tuned, tmp_path):
    tokenizer, model, nats = AutoTokenizer.from_pretrained(base), oracle.causal(base), []
    for chat, end in ((chat, end) for chat in CHATS[:8] for end in (1, 3)):
        prompt = tokenizer.apply_chat_template(chat[:end], TOOLS, add_generation_prompt=True, return_dict=False)
        ids = tokenizer.apply_chat_template(chat[: end + 1], TOOLS, return_tensors="pt").input_ids
        logprobs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        nats += (-logprobs[len(prompt) - 1 :, 0]).tolist()
    assert curve(tuned)[0] == pytest.approx(sum(nats) / len(nats), abs=1e-5)
    assert tuned.metrics["rows"]["train"] == {"used": 8, "samples": 16, "dropped": {}, "cut": 0, "cut_replies": 0}
    experts = run("moe", tmp_path / "moe", model=base, data=data, max_steps=1)
    assert curve(experts, "lm_loss")[0] == pytest.approx(curve(tuned)[0], abs=1e-5)


def test_a_reward_model_and_ppo_score_a_call_as_plain_transformers_does(tuned, scorer, data, tmp_path):
    assert scorer.metrics["rows"]["train"]["dropped"] == {"identical_answers": 1}
    folder, calibration = model_of(scorer), scorer.metrics["calibration"]
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSequenceClassification.from_pretrained(folder)
    ids = tokenizer.apply_chat_template([CHATS[0][0], CALL | {"reasoning_content": ""}], TOOLS, return_tensors="pt")
    expected = (model(**ids).logits.item() - calibration["mean"]) / calibration["std"]

    prompts = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": CHATS[0][:1], "tools": TOOLS}])
    values = {"model": tuned.uri, "reward_model": scorer.uri, "heldout_fraction": 0, "temperature": 0.01}
    aligned = run("ppo", tmp_path / "ppo", data=prompts, max_steps=1, max_new_tokens=30, **values)
    assert aligned.metrics["reward_before"] == pytest.approx(expected, abs=1e-3)


def test_the_judge_and_the_gate_get_answers_and_calls_with_no_markup(tuned, data, tiny_model, tmp_path):
    (tmp_path / "judge.py").write_text(JUDGE)
    values = {"model": tuned.uri, "data": data, "max_new_tokens": 30, "temperature": 0.01}
    # The baseline's template has no tools.
    judged = run(
        "evaluate", tmp_path / "out", baseline=tiny_model("llama"), judge=f"{tmp_path}/judge.py:score", **values
    )
    found = [(row["candidate"], row["reference"], row["candidate_score"]) for row in judged.rows("samples.jsonl")]
    assert found == [(CALLED, CALLED, 110), ("good", "good", 101)] * 4
    faults = [judged.metrics["candidate"][f"{name}_rate"] for name in ("empty", "repeating", "control_token")]
    assert faults == [0, 0, 0]


def test_a_judge_that_knows_no_tools_scores_a_call_as_text(reward_model, tiny_model, tmp_path, rlhf):
    as_text = tiny.turns(json.dumps(TOOLS[0]["function"]) + "\n\n0 hello", CALLED)
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": CHATS[0][:2], "tools": TOOLS}, {"messages": as_text}])
    scored = rlhf("score", "--model", reward_model(tiny_model("llama")).uri, "--data", rows, "--json").json
    assert scored["rows"][0]["score"] == pytest.approx(scored["rows"][1]["score"], abs=1e-5)


def test_a_template_that_cannot_express_a_row_stops_the_stage_and_names_it(tiny_model, data, tmp_path):
    with pytest.raises(InputError, match=r"Row 1 of the training conversations \('0 hello'\): .* the row's tools"):
        run("sft", tmp_path / "out", model=tiny_model("llama"), data=data)


def test_a_trained_model_keeps_its_templates_options(base, tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", tiny.conversations(4))
    loud = run("sft", tmp_path / "out", model=base, data=rows, chat_template_options={"loud": True}, max_steps=1)
    served = AutoTokenizer.from_pretrained(model_of(loud))
    assert served.apply_chat_template(tiny.turns("a"), add_generation_prompt=True, tokenize=False).endswith("</think>")


def test_an_attempt_on_a_later_day_has_the_date_of_the_first(base, tmp_path, monkeypatch):
    (template := tmp_path / "dated.jinja").write_text("{{ raise_exception(strftime_now('day %d')) }}")
    values = {"model": base, "data": tiny.write_rows(tmp_path / "a.jsonl", tiny.conversations(4))}
    with monkeypatch.context() as patch:
        patch.setattr(output, "datetime", type("Clock", (), {"now": lambda: datetime(2001, 2, 28)}))
        with Job.plan(settings_of("sft", output=tmp_path / "out", chat_template=template, **values)).output.claimed():
            pass
    with pytest.raises(InputError, match="day 28"):
        run("sft", tmp_path / "out", chat_template=template, **values)
