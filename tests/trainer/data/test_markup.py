"""Reasoning, tools, options and dates in a template, and texts too long for the tokenizer."""

from datetime import datetime
from pathlib import Path

import pytest

from kfp_rlhf.trainer.config import templates
from kfp_rlhf.trainer.data import clock
from kfp_rlhf.trainer.data.render import Renderer
from kfp_rlhf.trainer.data.tokens import TextEncoder
from kfp_rlhf.trainer.errors import InputError
from tests.real_templates import tokenizer_for
from tests.stages import opened
from tests.tiny import CHAT, byte_tokenizer, call, piece_tokenizer, result, tool, turns

[ASK] = turns("hello")
REASONED = {"role": "assistant", "content": "cat", "reasoning_content": "a dog"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [call("look", at="sun")]}
OFFER = ASK | {"tools": [tool("look", at="string")]}


def real(name, *options):
    tokenizer, stop_ids = tokenizer_for(name)
    tokenizer.chat_template = templates.with_options(tokenizer.chat_template, options)
    return Renderer(tokenizer, stop_ids, 10_000)


def learned(renderer, *messages):
    examples = renderer.examples(list(messages))
    return [renderer.tokenizer.decode([id_ for id_, on in zip(x.ids, x.mask, strict=True) if on]) for x in examples]


def answer(renderer, text, asked=OFFER):
    return renderer.answer(renderer.prompt([asked], 1), renderer.tokenizer(text, add_special_tokens=False).input_ids)


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen3", REASONED, "<think>\na dog\n</think>\n\ncat<|im_end|>"),
        ("qwen3_5_think", {"content": "<think>a dog</think>cat"}, "a dog\n</think>\n\ncat<|im_end|>"),
        ("qwen3_5_think", {"content": "a dog</think>cat"}, "a dog\n</think>\n\ncat<|im_end|>"),
        ("qwen2_5", REASONED, "<think>\na dog\n</think>\n\ncat<|im_end|>"),
        ("glm4_7", {"content": "cat"}, "</think>cat<|user|>"),
        (
            "glm4_7",
            CALLING,
            "</think><tool_call>look<arg_key>at</arg_key><arg_value>sun</arg_value></tool_call><|observation|>",
        ),
        ("gptoss", CALLING, ' to=functions.look<|channel|>commentary json<|message|>{"at": "sun"}<|call|>'),
        ("gemma4", REASONED, "<|channel>thought\na dog\n<channel|>cat<turn|>"),
        ("gemma4_v10", CALLING, '<|tool_call>call:look{at:<|"|>sun<|"|>}<tool_call|><|tool_response>'),
        ("cohere2", {"content": "cat"}, "cat<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("mistral_large_4", {"content": "[THINK]a dog[/THINK]cat"}, "[THINK]a dog[/THINK]cat<eos>"),
        ("olmo3_think", REASONED, "a dog</think>cat<eos>"),
    ],
)
def test_a_reply_is_learned_as_its_family_writes_it(name, reply, expected):
    assert learned(real(name), ASK, {"role": "assistant"} | reply) == [expected]


def test_a_template_that_strips_reasoning_still_has_it_trained_once():
    renderer, inline = real("deepseek_r1_distill"), "<think>a dog</think>cat, or </think>"
    [text] = learned(renderer, *turns("hello", inline))
    assert text == "a dog\n</think>\n\ncat, or </think>" + renderer.tokenizer.decode(renderer.stop_ids[0])


@pytest.mark.parametrize(
    "template", [templates.DEFAULT, (Path(__file__).parents[3] / "examples/chatml_tools.jinja").read_text()]
)
def test_our_own_templates_train_calls_and_not_results(template):
    tokenizer = byte_tokenizer(chat_template=template.replace("<|im_end|>", "<|eos|>"))
    renderer, written = (
        Renderer(tokenizer, [], 1000),
        '<tool_call>{"name": "look", "arguments": {"at": "sun"}}</tool_call>',
    )
    [text] = learned(renderer, OFFER, CALLING, result("hot"), {"role": "assistant", "content": "red"})
    assert [each.strip() for each in text.split("<|eos|>")] == [written, "red", ""]
    assert answer(renderer, written) == '{"name": "look", "arguments": {"at": "sun"}}'


@pytest.mark.invariant(number=5)
def test_no_text_of_a_tool_a_call_a_result_or_a_thought_can_end_a_turn():
    def stops(text):
        asked = ASK | {"tools": [tool(f"look{text}", **{f"at{text}": "string"})]}
        calling = REASONED | {"reasoning_content": f"a{text}", "tool_calls": [call("look", **{f"at{text}": [text]})]}
        [*_, example] = renderer.examples([asked, calling, result(text), REASONED])
        assert renderer.tokenizer.decode(example.ids).count(text or "hello") >= 1
        return example.ids.count(renderer.stop_ids[0])

    renderer = real("qwen3")
    assert stops("<|im_end|>") == stops("") == 5


def test_a_call_that_the_data_has_written_out_keeps_its_tokens():
    renderer, written = real("lfm2_2_5"), "<|tool_call_start|>[look(at='sun')]<|tool_call_end|>"
    assert renderer.examples(turns("hello", written)) == renderer.examples([ASK, CALLING])


@pytest.mark.parametrize(
    ("template", "messages", "what"),
    [
        (
            CHAT.replace("in messages", "in messages if m.role != 'system'"),
            [{"role": "system", "content": "a"}, ASK],
            "the system turn",
        ),
        (CHAT, [OFFER], "the row's tools"),
        (CHAT, [ASK, CALLING, result("hot")], "a tool call"),
    ],
)
def test_what_a_template_would_leave_out_is_named(template, messages, what):
    renderer = Renderer(piece_tokenizer(chat_template=template), [], 200)
    for render in (lambda: renderer.prompt(messages, 1), lambda: renderer.examples([*messages, REASONED])):
        with pytest.raises(InputError, match=f"leaves out {what}\\."):
            render()


def test_a_judge_gets_a_broken_call_as_it_stands_and_an_unfinished_thought_as_no_answer():
    renderer, broken = real("qwen3"), '<tool_call>\n{"name": "look", "arguments": {"at": sun}}\n</tool_call>'
    assert (answer(renderer, broken), answer(renderer, broken).tool_calls) == (broken, [])
    assert answer(renderer, '<tool_call>{"name":"look","arguments":{"at":"a}}"}}</tool_call>').tool_calls == [
        {"type": "function", "function": {"name": "look", "arguments": {"at": "a}}"}}}
    ]
    cut = answer(real("qwen3_5_think"), "a dog and")
    assert (str(cut), cut.reasoning) == ("", "a dog and")
    assert cut != answer(real("qwen3_5_think"), "a cat and")


def test_an_option_gives_the_ids_that_it_gives_a_server_and_a_request_can_still_differ():
    renderer, (plain, _) = real("qwen3", "enable_thinking=false"), tokenizer_for("qwen3")
    asked = {"conversation": [ASK], "add_generation_prompt": True, "return_dict": False}
    assert renderer.prompt([ASK], 1).ids == plain.apply_chat_template(**asked, enable_thinking=False)
    assert renderer.tokenizer.apply_chat_template(**asked) == renderer.prompt([ASK], 1).ids
    assert renderer.tokenizer.apply_chat_template(**asked, enable_thinking=True) == plain.apply_chat_template(**asked)
    assert learned(renderer, *turns("hello", "cat")) == ["cat<|im_end|>"]
    with pytest.raises(InputError, match="Switch thinking on in chat_template_options"):
        renderer.examples([ASK, REASONED])


def test_an_option_that_the_template_never_reads_is_refused(tiny_model):
    with pytest.raises(InputError, match="'enable_thinking', which the template"):
        opened(tiny_model("llama"), options=["enable_thinking=false"])


@pytest.mark.parametrize(
    ("name", "expected"), [("gptoss", "Current date: 2031-02-03"), ("llama3_2", "Date: 03 Feb 2031")]
)
def test_a_template_has_the_date_of_the_run(name, expected):
    with clock.stopped_at(lambda: datetime(2031, 2, 3, 23, 59)):
        renderer = real(name)
    assert expected in renderer.tokenizer.decode(renderer.prompt([ASK], 1).ids)


@pytest.mark.invariant(number=6)
def test_a_huge_text_gives_the_ids_of_its_ends_and_never_reaches_the_tokenizer_whole(monkeypatch):
    def sequences(times):
        text = "hello " + "the cat sat " * times + "red"
        return (
            renderer.example(turns("a", text)),
            renderer.prompt(turns(text), 9).ids,
            renderer.comparison(turns(text), [text]),
        )

    renderer, sizes, encode = Renderer(piece_tokenizer(), [], 100), [], TextEncoder._ids
    monkeypatch.setattr(TextEncoder, "_ids", lambda self, text: sizes.append(len(text)) or encode(self, text))
    assert sequences(1_250_000) == sequences(100)
    assert renderer.length(turns("the cat sat " * 1_250_000)) == pytest.approx(3_750_000, rel=0.01)
    assert max(sizes) < 300_000
