import random

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.errors import InputError, RlhfError
from kfp_rlhf.trainer.models import attention, language
from kfp_rlhf.trainer.models.attention import PACKED_MODEL_TYPES
from kfp_rlhf.trainer.models.language import LanguageModel, require_causal
from tests import oracle, tiny
from tests.stages import loose_settings, opened

PADDED = ["bloom", "mamba"]


def examples(*lengths, seed=0):
    draw = random.Random(seed)
    ids = [[draw.randrange(100) for _ in range(length)] for length in lengths]
    return [Example(each, [False, *(draw.random() < 0.6 for _ in each[2:]), True]) for each in ids]


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.invariant(number=7)
@pytest.mark.parametrize("architecture", [*sorted(PACKED_MODEL_TYPES), *PADDED])
def test_a_batch_gives_the_log_probabilities_and_gradients_of_single_sequences(tiny_model, architecture):
    model, plain = LanguageModel.load(opened(tiny_model(architecture))), oracle.causal(tiny_model(architecture))
    assert model.packed == (architecture not in PADDED)
    batch = examples(9, 2, 17, 5)

    ours = model(pack(batch), temperature=0.7).logprobs
    theirs = torch.cat([oracle.logprobs(plain, example.ids, example.mask, temperature=0.7) for example in batch])
    assert_close(ours, theirs, atol=1e-5, rtol=0)
    ours.mean().backward()
    theirs.mean().backward()
    assert_close(gradients(model.model), gradients(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.invariant(number=7)
def test_packed_and_padded_batches_agree(base):
    packed, padded = LanguageModel.load(opened(base)), LanguageModel(oracle.causal(base))
    assert (packed.packed, padded.packed) == (True, False)
    batch = pack(examples(9, 2, 17, 5))
    assert_close(packed(batch)[:3], padded(batch)[:3], atol=1e-5, rtol=0)


@pytest.mark.invariant(number=7)
def test_changing_a_sequence_leaves_its_neighbours_alone(base):
    model, (before, middle, after) = LanguageModel.load(opened(base)), examples(6, 7, 8)
    one = model(pack([before, middle, after])).logprobs
    other = model(pack([before, Example(middle.ids[::-1], middle.mask), after])).logprobs
    changed = (one != other).tolist()
    assert changed == [False] * before.targets + [True] * middle.targets + [False] * after.targets


@pytest.mark.invariant(number=7)
@pytest.mark.parametrize("architecture", tiny.WINDOWED)
def test_a_sliding_window_is_honoured_without_padding(tmp_path, architecture):
    folder = tiny.build(tmp_path, architecture, **tiny.WINDOWED[architecture])
    model, plain, opening = LanguageModel.load(opened(folder)), oracle.causal(folder), examples(6, seed=1)[0]
    assert model.packed
    for batch in examples(20, 3, 5), [Example(opening.ids + e.ids, opening.mask + e.mask) for e in examples(9, 2)]:
        theirs = torch.cat([oracle.logprobs(plain, example.ids, example.mask) for example in batch])
        assert_close(model(pack(batch)).logprobs, theirs, atol=1e-5, rtol=0)


@pytest.mark.invariant(number=7)
@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss"])
def test_a_cap_and_sinks_give_the_same_over_chunks_of_queries(tiny_model, monkeypatch, architecture):
    monkeypatch.setattr(attention, "_EAGER_QUERIES", 3)
    monkeypatch.setattr(LanguageModel, "has_flash_attention", True)  # Its kernel has neither, and must not be taken.
    model, plain = LanguageModel.load(opened(tiny_model(architecture))), oracle.causal(tiny_model(architecture))
    [opening] = examples(7, seed=1)
    batch = [Example(opening.ids + each.ids, opening.mask + each.mask) for each in examples(11, 2)]
    ours = model(pack(batch)).logprobs
    theirs = torch.cat([oracle.logprobs(plain, example.ids, example.mask) for example in batch])
    assert_close(ours, theirs, atol=1e-5, rtol=0)
    ours.mean().backward()
    theirs.mean().backward()
    assert_close(gradients(model.model), gradients(plain), atol=1e-5, rtol=1e-4)


def test_long_sequences_in_bf16_are_close_to_single_sequences_in_fp32(tiny_model, monkeypatch):
    taken, products = [], attention._products
    monkeypatch.setattr(attention, "_products", lambda *given: taken.append(1) or products(*given))
    model, plain = LanguageModel.load(opened(tiny_model("llama"))), oracle.causal(tiny_model("llama"))
    model.compute_dtype, batch = torch.bfloat16, examples(150, 9, 90)
    ours = model(pack(batch)).logprobs
    theirs = torch.cat([oracle.logprobs(plain, example.ids, example.mask) for example in batch])
    assert len(taken) == 4  # Two long sequences in two layers.
    assert_close(ours, theirs, atol=0.05, rtol=0)
    ours.mean().backward()
    theirs.mean().backward()
    for own, right in zip(model.parameters(), plain.parameters(), strict=True):
        assert (own.grad - right.grad).norm() < 0.03 * right.grad.norm()


def test_gemma_3_with_capped_logits_has_them_capped(tmp_path):
    folder, [example] = tiny.build(tmp_path, "gemma3_text", final_logit_softcapping=1.0), examples(9)
    ours = LanguageModel.load(opened(folder))(pack([example])).logprobs
    assert_close(ours, oracle.logprobs(oracle.causal(folder), example.ids, example.mask), atol=1e-5, rtol=0)


def test_chunks_and_gradient_checkpointing_change_nothing(base, monkeypatch):
    whole, saving = LanguageModel.load(opened(base)), LanguageModel.load(opened(base))
    batch = pack(examples(9, 17))
    expected = whole(batch).logprobs

    saving.make_trainable(loose_settings(gradient_checkpointing=True))
    monkeypatch.setattr(language, "_LOGITS_AT_ONCE", 1000)
    projected, attended = [], []
    saving.model.get_output_embeddings().register_forward_hook(lambda _, args, out: projected.append(out.numel()))
    next(saving.blocks()[0].children()).register_forward_pre_hook(lambda *_: attended.append(1))
    found = saving(batch).logprobs
    expected.sum().backward()
    found.sum().backward()

    assert_close(found, expected)
    assert_close(gradients(saving), gradients(whole), atol=1e-5, rtol=1e-4)
    assert max(projected) <= 1000
    assert len(attended) == 2  # Once forward, and once again for the backward pass.


def test_what_is_not_a_causal_model_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="bert model, which is not a causal language model"):
        require_causal(opened(tiny_model("bert")))
    with pytest.raises(InputError, match="is a reward model or a classifier"):
        require_causal(opened(tiny.build(tmp_path, "gpt2", auto_class=AutoModelForSequenceClassification)))


@pytest.mark.invariant(number=37)
def test_a_model_with_a_weight_that_is_not_finite_is_not_exported(tiny_model, tmp_path):
    pretrained = opened(tiny_model("llama"))
    model = LanguageModel.load(pretrained)
    model.model.model.norm.weight.data[3] = float("nan")
    with pytest.raises(RlhfError, match=r"model\.norm\.weight not finite"):
        model.export(pretrained, tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_logits_far_from_zero_lose_little_in_bf16(tmp_path):
    plain = oracle.causal(tiny.build(tmp_path, "gpt2"))
    # As in GPT-2 itself, one channel moves every logit to about -100 and so changes no probability.
    plain.transformer.ln_f.weight.data[0], plain.transformer.ln_f.bias.data[0] = 0, -128
    plain.lm_head.weight.data[:, 0] = 1
    plain.save_pretrained(tmp_path)
    model, [example] = LanguageModel.load(opened(tmp_path)), examples(60)
    model.compute_dtype = torch.bfloat16
    assert_close(model(pack([example])).logprobs, oracle.logprobs(plain, example.ids, example.mask), atol=0.05, rtol=0)
