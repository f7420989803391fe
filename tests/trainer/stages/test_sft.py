import json
import math

import pytest
import torch
from transformers import AutoTokenizer

from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.models.language import LanguageModel
from tests import oracle, tiny
from tests.stages import assert_same_weights, curve, model_of, opened, run

CONTROLS = {"gpt2": ["<|eos|>"], "llama": ["<s>", "<|turn|>", "<|end|>"]}  # What each base's template writes.


@pytest.fixture
def sft(tmp_path):
    def train(model, rows=None, name="out", **values):
        data = tiny.write_rows(tmp_path / f"{name}.jsonl", rows or tiny.conversations(12))
        return run("sft", tmp_path / name, **{"model": model, "data": data, "heldout_fraction": 0, **values})

    return train


def test_training_follows_a_plain_pytorch_loop(base, sft):
    rows = tiny.conversations(6)
    trained = sft(base, rows, epochs=5, lr=1e-2, warmup_fraction=0.4, weight_decay=0.1, max_grad_norm=0.5)

    model = oracle.causal(base)
    examples = [opened(base).renderer.example(row["messages"]) for row in rows]
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}])
    rates, losses, norms = [0.005, 0.01, 0.01, 0.0075, 0.0025], [], []
    for rate in rates:
        optimizer.param_groups[0]["lr"] = optimizer.param_groups[1]["lr"] = rate
        loss = oracle.mean_loss(model, examples)
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        losses.append(loss.item())
        optimizer.step()

    assert min(norms) > 0.5
    assert curve(trained, "step") == [1, 2, 3, 4, 5]
    assert curve(trained, "lr") == pytest.approx(rates)
    assert curve(trained) == pytest.approx(losses, abs=1e-4)
    assert curve(trained, "grad_norm") == pytest.approx(norms, abs=1e-3)
    assert curve(trained, "tokens") == [sum(map(len, examples))] * 5
    exported = oracle.mean_loss(oracle.causal(model_of(trained)), examples)
    assert exported.item() == pytest.approx(oracle.mean_loss(model, examples).item(), abs=1e-4)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_held_out_loss_is_that_of_the_model_before_and_of_the_export(base, tmp_path, lora_rank):
    rows = tiny.conversations(30)
    train, heldout = (tiny.write_rows(tmp_path / name, part) for name, part in (("a", rows[:20]), ("b", rows[20:])))
    data = run("prepare", tmp_path / "data", instructions=train, heldout_instructions=heldout).uri
    trained = run(
        "sft", tmp_path / "out", model=base, data=data, lr=1e-2, epochs=2, lora_rank=lora_rank, eval_interval=2
    )

    examples = [opened(base).renderer.example(row["messages"]) for row in rows[20:]]
    before, after = (oracle.mean_loss(oracle.causal(folder), examples).item() for folder in (base, model_of(trained)))
    assert trained.metrics["heldout_loss_before"] == pytest.approx(before, abs=1e-4)
    assert trained.metrics["heldout_loss"] == pytest.approx(after, abs=1e-4)
    assert after < before - 0.05
    assert ["heldout_loss" in step for step in trained.rows("steps.jsonl")] == [False, True, False, False]
    assert oracle.weights(model_of(trained)).keys() == oracle.weights(base).keys()


@pytest.mark.invariant(number=1)
@pytest.mark.parametrize(
    ("architecture", "make"),
    [("gpt2", tiny.byte_tokenizer), ("llama", tiny.piece_tokenizer), ("bloom", tiny.byte_tokenizer)],
)
def test_it_does_not_matter_whether_the_pad_token_is_the_end_token(tmp_path, sft, architecture, make):
    results = []
    for name, pad in (("same", make().eos_token), ("other", "<|unused|>")):
        folder = tiny.build(tmp_path / f"{name}-base", architecture, make(pad_token=pad))
        # Transformers zeroes a new model's pad embedding, so both get the weights of one that has no pad token.
        tiny.build(tmp_path / "weights", architecture, make())
        (tmp_path / "weights" / "model.safetensors").replace(f"{folder}/model.safetensors")
        results.append(sft(folder, name=name, chat_template="default", lr=1e-2, epochs=3))
    assert curve(results[0]) == curve(results[1])
    assert_same_weights(*results, tolerance=0)


@pytest.mark.invariant(number=2)
def test_an_overfitted_model_stops_in_plain_transformers(base, sft):
    folder = model_of(sft(base, [{"messages": tiny.turns("hello", "the cat sat")}], lr=1e-2, max_steps=30))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(tiny.turns("hello"), add_generation_prompt=True, return_tensors="pt")
    reply = oracle.causal(folder).generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply).strip() in ("the cat sat<|eos|>", "the cat sat<|end|>")


@pytest.mark.invariant(number=3)
def test_train_on_last_learns_the_last_reply_only(base, sft):
    messages = tiny.turns("hello", "the cat sat", "a dog", "ran")
    trained, renderer = sft(base, [{"messages": messages}], train_on="last"), opened(base).renderer
    ids, prompt = renderer.example(messages).ids, renderer.prompt(messages[:-1], 1).ids
    expected = -oracle.logprobs(oracle.causal(base), ids, [place >= len(prompt) for place in range(len(ids))]).mean()
    assert curve(trained) == pytest.approx([expected.item()], abs=1e-5)


@pytest.mark.invariant(number=6)
def test_rows_with_nothing_to_learn_are_counted_and_a_stage_with_none_left_fails(base, sft, tmp_path, monkeypatch):
    long = [{"messages": tiny.turns(f"{n} " + "the cat " * 40, "sat")} for n in range(3)]
    trained = sft(base, [*long, {"messages": tiny.turns("hello", "cat")}], max_length=32, max_cut_fraction=1)
    assert trained.metrics["rows"]["train"] == {
        "used": 1,
        "dropped": {"prompt_too_long": 3},
        "cut": 0,
        "cut_replies": 0,
    }

    monkeypatch.setattr(LanguageModel, "load", lambda _: pytest.fail("Weights were loaded first."))
    with pytest.raises(InputError, match="None of the training conversations can be used: 3 with a prompt"):
        sft(base, long, name="none", max_length=32)
    assert not (tmp_path / "none").exists()


@pytest.mark.invariant(number=10)
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_added_tokens_start_from_an_old_one_learn_and_survive_export(base, sft, lora_rank):
    rows = [{"messages": tiny.turns(f"<pet>{word}", f"{word}<pet>")} for word in tiny.WORDS]
    common = {"added_tokens": ["<pet>= cat"], "lora_rank": lora_rank}
    fresh, trained = sft(base, rows, "fresh", lr=1e-12, **common), sft(base, rows, lr=1e-2, epochs=4, **common)

    tokenizer, original = AutoTokenizer.from_pretrained(model_of(trained)), oracle.causal(base)
    [new], [old] = (tokenizer(text, add_special_tokens=False).input_ids for text in ("<pet>", " cat"))
    assert new == original.config.vocab_size
    frozen = sorted({*range(new)} - {*tokenizer.convert_tokens_to_ids(CONTROLS[original.config.model_type])})
    for table in ("get_input_embeddings", "get_output_embeddings"):
        before, start, end = (
            getattr(m, table)().weight for m in (original, *(oracle.causal(model_of(a)) for a in (fresh, trained)))
        )
        torch.testing.assert_close(start[new], before[old])
        assert (end[new] - before[old]).abs().max() > 5e-3
        assert end[frozen].equal(before[frozen]) == bool(lora_rank)


def test_an_added_token_that_the_template_writes_cannot_come_from_text(tiny_model, sft, tmp_path):
    template = (
        "{% for m in messages %}{{ '<Human>' if m.role == 'user' }}{{ m.content }}"
        "{{ '<Bot>' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    (tmp_path / "chat.jinja").write_text(template)
    trained = sft(tiny_model("gpt2"), chat_template=tmp_path / "chat.jinja", added_tokens=["<Human>= the", "<Bot>= a"])
    renderer = opened(model_of(trained)).renderer
    tokens = renderer.tokenizer.convert_ids_to_tokens(renderer.prompt(tiny.turns("<Bot>"), 1).ids)
    assert (tokens[0], tokens[-1], tokens.count("<Bot>")) == ("<Human>", "<Bot>", 1)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_half_precision_follows_fp32_and_is_the_exports_type(base, sft, precision, lora_rank):
    common = {"lr": 3e-3, "epochs": 3, "lora_rank": lora_rank}
    full, half = sft(base, name="full", **common), sft(base, precision=precision, **common)
    assert curve(half) != curve(full)
    assert curve(half) == pytest.approx(curve(full), abs=0.02)
    assert curve(half, "grad_norm") == pytest.approx(curve(full, "grad_norm"), rel=0.05)
    types = [{weight.dtype for weight in oracle.weights(model_of(each)).values()} for each in (full, half)]
    assert types == [{torch.float32}, {torch.bfloat16 if precision == "bf16" else torch.float16}]


@pytest.mark.parametrize("architecture", ["bloom", "mamba"])
def test_an_architecture_that_cannot_pack_trains_too(tiny_model, sft, architecture):
    first, *_, last = curve(sft(tiny_model(architecture), lr=1e-2, epochs=4, gradient_checkpointing=True))
    assert last < first - 0.1


def test_a_loss_that_is_not_finite_stops_the_stage(tiny_model, sft, tmp_path):
    with pytest.raises(RlhfError, match=r"sft stopped at step \d\. Its \w+ is (nan|inf)\. .* were row 1 .* Lower lr"):
        sft(tiny_model("gpt2"), lr=1e30, epochs=5)
    assert not (tmp_path / "out" / "manifest.json").exists()
    assert math.isfinite(json.loads((tmp_path / "out" / "steps.jsonl").read_text().splitlines()[0])["loss"])
