"""A reward model from elsewhere gives the score that its makers get from `apply_chat_template` and transformers."""

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.data import PromptRow
from kfp_rlhf.trainer.data.answers import Answer
from kfp_rlhf.trainer.rewards.model import ModelReward
from tests import oracle, real_templates, tiny
from tests.stages import opened, strategy

PROMPT, REPLIES = tiny.turns("the cat", "sat", "on a mat"), ["good", "good dog", "a bad sun"]
ENDING_AT_THE_STOP = tiny.CHAT.replace("<|end|>\n", "<|end|>")


def build(folder, tokenizer, **options):
    return tiny.build(folder, "llama", tokenizer, AutoModelForSequenceClassification, num_labels=1, **options)


def ours(folder, prompt=PROMPT, replies=REPLIES, max_length=1024):
    [scores] = ModelReward(opened(folder, max_length), strategy()).score([PromptRow(prompt, {})], [replies])
    return scores


def makers(folder, prompt=PROMPT, replies=REPLIES, cut=lambda ids: ids):
    model, tokenizer = oracle.classifier(folder), AutoTokenizer.from_pretrained(folder)
    chats = [[*prompt, {"role": "assistant", "content": reply}] for reply in replies]
    return pytest.approx(
        [oracle.score(model, cut(tokenizer.apply_chat_template(c)["input_ids"])) for c in chats], abs=1e-4
    )


@pytest.mark.invariant(number=43)
@pytest.mark.parametrize(
    ("template", "pad_token"),
    [(tiny.CHAT, None), (ENDING_AT_THE_STOP, "<|unused|>"), (ENDING_AT_THE_STOP, "<|end|>")],
    ids=["a newline at the end", "a stop token at the end", "a stop token that pads"],
)
def test_it_is_read_where_transformers_reads_it(tmp_path, template, pad_token):
    folder = build(tmp_path, tiny.piece_tokenizer(chat_template=template, pad_token=pad_token))
    assert ours(folder) == makers(folder)


@pytest.mark.invariant(number=43)
@pytest.mark.parametrize("name", ["qwen3", "llama3", "gemma", "phi3"])
def test_a_published_template_gives_its_makers_score_for_the_answer_alone(tmp_path, name):
    folder = build(tmp_path, real_templates.tokenizer_for(name)[0], max_position_embeddings=1024)
    thought = [Answer.of({"role": "assistant", "content": reply, "reasoning_content": "hm"}) for reply in REPLIES]
    assert ours(folder, replies=thought) == makers(folder)


def test_a_long_exchange_loses_its_oldest_turns_and_then_its_start(tmp_path):
    folder, long = build(tmp_path, tiny.piece_tokenizer()), "cat " * 60 + "dog"
    assert ours(folder, tiny.turns(long, "sat", "on"), max_length=32) == makers(folder, tiny.turns("on"))
    assert ours(folder, replies=[long], max_length=32) == makers(folder, replies=[long], cut=lambda i: i[:1] + i[-31:])


def test_tools_that_its_template_cannot_write_are_given_as_text(tmp_path):
    folder = build(tmp_path, tiny.piece_tokenizer())
    call = Answer.of({"role": "assistant", "content": "", "tool_calls": [tiny.call("look", city="Rome")]})
    assert ours(folder, replies=[call]) == makers(folder, replies=['{"name": "look", "arguments": {"city": "Rome"}}'])
