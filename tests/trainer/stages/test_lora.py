"""Under LoRA, SFT also trains the rows of the chat template's control tokens."""

import pytest
import torch

from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models import language
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import oracle, tiny
from tests.meddling import meddling
from tests.stages import curve, loose_settings, model_of, opened, run, settings_of

BOS, EOS, TURN, END, UNUSED = range(1, 6)  # The special tokens of `tiny.piece_tokenizer`.
RESERVED = [EOS, TURN, END, UNUSED]
UNTRAINED = {
    "equal": lambda table: table[END].clone(),
    "zeros": lambda table: 0,
    "mean": lambda table: table.mean(0),
    "noisy": lambda table: (table[END] + 1e-4 * torch.randn_like(table[RESERVED])).bfloat16().float(),
}


@pytest.fixture
def train(tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": tiny.turns(word, "good")} for word in tiny.WORDS[:4]])

    def with_lora(model, stage="sft", **values):
        return run(stage, tmp_path / "out", model=model, data=rows, heldout_fraction=0, lora_rank=4, **values)

    return with_lora


def untrained(folder, form, tokenizer=None, **options):
    model = oracle.causal(tiny.build(folder, "llama", tokenizer, initializer_range=0.3, **options))
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data):
        table[RESERVED] = UNTRAINED[form](table)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "form", "tied"),
    [("sft", "equal", False), ("sft", "zeros", True), ("sft", "mean", False), ("moe", "noisy", True)],
)
def test_a_model_whose_end_of_turn_was_never_trained_learns_to_stop(train, tmp_path, stage, form, tied):
    base = untrained(tmp_path / "base", form, tie_word_embeddings=tied)
    tuned = oracle.causal(model_of(train(base, stage, lr=2e-2, max_steps=50)))
    example = opened(base).renderer.example(tiny.turns("cat", "good"))
    assert example.ids[-1] == END
    assert oracle.logprobs(tuned, example.ids, example.mask)[-1].exp() > 0.8
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(model, table)().weight for model in (oracle.causal(base), tuned))
        assert (before != after).any(-1).nonzero().flatten().tolist() == [BOS, TURN, END]


def test_a_blank_embedding_at_the_start_of_a_sequence_does_not_overflow_the_gradient(train, tmp_path):
    tokenizer = tiny.piece_tokenizer(chat_template=tiny.CHAT.removeprefix("{{ bos_token }}"))
    trained = train(untrained(tmp_path / "base", "zeros", tokenizer, num_hidden_layers=12))
    assert curve(trained, "grad_norm")[0] < 1e4


def test_the_tokens_are_those_that_the_template_writes_for_any_role(tmp_path):
    template = (
        "{% for m in messages %}{{ '<' + m.role + '>' + m.content }}{{ '<done>' if m.role == 'assistant' }}{% endfor %}"
        "{{ '<assistant>' if add_generation_prompt }}{{ '<tools>' if tools }}"
    )
    tokenizer = tiny.byte_tokenizer(chat_template=template)
    tokenizer.add_tokens(["<system>", "<user>", "<assistant>", "<tools>"], special_tokens=True)
    tokenizer.add_tokens(["<done>", "<for data>"])
    ids = opened(tiny.build(tmp_path, "gpt2", tokenizer)).renderer.template_ids()
    assert {*tokenizer.convert_ids_to_tokens(ids)} == {"<system>", "<user>", "<assistant>", "<done>", "<|eos|>"}


class NormalisedHead(torch.nn.Linear):
    def forward(self, states):
        return states @ torch.nn.functional.normalize(self.weight).T


@pytest.mark.parametrize(
    ("architecture", "head"),
    [*((name, None) for name in ("gpt2", "granite", "gemma3_text", "gemma2")), ("bloom", NormalisedHead)],
)
def test_trained_rows_have_the_loss_and_the_gradient_that_they_have_in_whole_tables(
    tiny_model, monkeypatch, architecture, head
):
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", 1000)
    pretrained, plain = opened(tiny_model(architecture)), oracle.causal(tiny_model(architecture))
    model, examples = LanguageModel.load(pretrained), [pretrained.renderer.example(tiny.turns("the cat", "sat on"))]
    if head:
        model.model.lm_head.__class__ = plain.lm_head.__class__ = head
    tokens, start = sorted({examples[0].ids[0], *examples[0].ids[-2:]}), oracle.mean_loss(plain, examples)
    model.make_trainable(loose_settings(lora_rank=2), tokens)
    tables = {
        getattr(plain, table)().weight: getattr(model.model, table)().token_adapter.rows
        for table in ("get_input_embeddings", "get_output_embeddings")
    }
    for whole, rows in tables.items():
        whole.data[tokens] = rows.data.normal_(std=0.3)

    ours, theirs = -model(pack(examples)).logprobs.mean(), oracle.mean_loss(plain, examples)
    (ours + theirs).backward()
    torch.testing.assert_close(ours, theirs)
    for whole, rows in tables.items():
        torch.testing.assert_close(rows.grad, whole.grad[tokens], atol=1e-5, rtol=1e-4)
    with model.without_adapter():
        torch.testing.assert_close(-model(pack(examples)).logprobs.mean(), start)


@pytest.mark.parametrize("stage", ["sft", "moe"])
def test_only_a_run_that_trains_the_rows_has_them_in_its_fingerprint(stage):
    def counted(**values):
        settings = settings_of(stage, model="-", data="-", output="-", **values)
        return settings.fingerprinted().get("lora_control_tokens", "absent")

    assert counted(lora_rank=2) is True
    assert counted() == counted(lora_control_tokens=True) == counted(lora_rank=2, lora_control_tokens=False) == "absent"


def test_a_checkpoint_without_the_rows_resumes_only_without_them(train, tiny_model):
    base, values = tiny_model("llama"), {"max_steps": 2, "save_interval": 1}
    with meddling(stop_before=2):
        train(base, lora_control_tokens=False, **values)
    with pytest.raises(InputError, match=r"unfinished sft run .*lora_control_tokens was False"):
        train(base, **values)
    before, after = (oracle.weights(m) for m in (base, model_of(train(base, lora_control_tokens=False, **values))))
    assert all(before[name].equal(after[name]) for name in ("model.embed_tokens.weight", "lm_head.weight"))
