import random
import statistics

import pytest
import torch
from transformers import AutoTokenizer

from kfp_rlhf.trainer.config.commands import ScoreSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.tools.inference import score
from tests import oracle, tiny
from tests.stages import curve, model_of, opened, run

PAIRS = tiny.pairs(60)


@pytest.fixture
def reward(tmp_path):
    def train(model, rows=PAIRS[:48], heldout=PAIRS[48:], name="out", **values):
        files = {"preferences": rows, "heldout_preferences": heldout}
        sources = {key: tiny.write_rows(tmp_path / f"{name}-{key}.jsonl", part) for key, part in files.items()}
        data = run("prepare", tmp_path / f"{name}-data", **sources).uri
        return run("reward", tmp_path / name, **{"model": model, "data": data, "lr": 3e-3, **values})

    return train


def sequences(folder, rows):
    renderer = opened(folder).renderer
    pairs = [renderer.comparison(tiny.turns(row["prompt"]), [row["chosen"], row["rejected"]]) for row in rows]
    return [[pair.prompt + reply for reply in pair.replies] for pair in pairs]


def plain_scores(folder, rows):
    model = oracle.classifier(folder)
    return [[oracle.score(model, ids) for ids in pair] for pair in sequences(folder, rows)]


@pytest.mark.invariant(number=16)
@pytest.mark.invariant(number=17)
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "bloom", "bert"])
def test_the_held_out_figures_are_those_of_the_reloaded_model(tiny_model, reward, architecture, lora_rank):
    trained = reward(tiny_model(architecture), lora_rank=lora_rank, batch_size=16, micro_batch_tokens=100)
    margins = [chosen - rejected for chosen, rejected in plain_scores(model_of(trained), PAIRS[48:])]
    longer = [len(chosen) > len(rejected) for chosen, rejected in sequences(model_of(trained), PAIRS[48:])]
    metrics = trained.metrics
    assert metrics["heldout_pairs"] == sum(row["pairs"] for row in metrics["calibration_table"]) == 12
    assert metrics["heldout_margin"] == pytest.approx(statistics.fmean(margins), abs=1e-5)
    assert metrics["heldout_accuracy"] == sum(margin > 0 for margin in margins) / 12
    assert metrics["longer_wins_accuracy"] == sum(longer) / 12


@pytest.mark.parametrize("loss_fn", ["log_sig", "log_exp"])
def test_the_loss_is_the_mean_over_the_steps_pairs(base, reward, reward_model, loss_fn):
    start = model_of(reward_model(base))
    chosen, rejected = torch.tensor(plain_scores(start, PAIRS[:10])).T
    expected = (1 + (rejected - chosen).exp()).log().mean().item()
    assert curve(reward(start, PAIRS[:10], loss_fn=loss_fn)) == pytest.approx([expected], abs=1e-5)


@pytest.mark.invariant(number=1)
@pytest.mark.invariant(number=11)
@pytest.mark.parametrize("pad", [None, "<|end|>", "<|unused|>"])
def test_plain_transformers_reads_the_score_at_the_stop_token_in_a_padded_batch(tmp_path, reward, pad):
    trained = reward(tiny.build(tmp_path / "base", "llama", tiny.piece_tokenizer(pad_token=pad)))
    tokenizer, model = AutoTokenizer.from_pretrained(model_of(trained)), oracle.classifier(model_of(trained))
    rows = [ids for pair in sequences(model_of(trained), PAIRS[48:]) for ids in pair]
    scores = model(**tokenizer.pad({"input_ids": rows}, return_tensors="pt")).logits.view(-1, 2)
    assert {ids[-1] for ids in rows} == {tokenizer.convert_tokens_to_ids("<|end|>")} != {model.config.pad_token_id}
    assert (scores[:, 0] - scores[:, 1]).mean().item() == pytest.approx(trained.metrics["heldout_margin"], abs=1e-5)


@pytest.mark.invariant(number=16)
@pytest.mark.parametrize("ending", ["<|end|>\n", "<|end|></s>", "\n"])
def test_the_exported_template_ends_where_the_score_is_read(tmp_path, reward, ending):
    template = tiny.CHAT.replace("<|end|>\n", ending + "{{ '' }}") + "\n"
    base = tiny.build(tmp_path / "base", "llama", tiny.piece_tokenizer(chat_template=template))
    folder = model_of(reward(base))
    [[ours, _]] = sequences(base, PAIRS[:1])
    conversation = tiny.turns(PAIRS[0]["prompt"], PAIRS[0]["chosen"])
    assert AutoTokenizer.from_pretrained(folder).apply_chat_template(conversation)["input_ids"] == ours
    assert sequences(folder, PAIRS[:1])[0][0] == ours


@pytest.mark.invariant(number=14)
def test_pairs_that_are_identical_after_truncation_are_dropped_and_counted(base, reward):
    same = [{"prompt": f"x{n}", "chosen": "cat " * 60 + "good", "rejected": "cat " * 60 + "bad"} for n in range(5)]
    trained = reward(base, PAIRS[:4] + same[:3], PAIRS[4:6] + same[3:], max_length=48, max_cut_fraction=1)
    assert trained.metrics["rows"] == {
        "train": {"used": 4, "dropped": {"identical_after_truncation": 3}, "cut": 0, "cut_replies": 0},
        "heldout": {"used": 2, "dropped": {"identical_after_truncation": 2}, "cut": 0, "cut_replies": 0},
    }
    with pytest.raises(InputError, match="None of the training pairs can be used: 5 with two replies"):
        reward(base, same, name="none", max_length=48)


@pytest.mark.invariant(number=15)
def test_calibrated_scores_have_mean_0_and_deviation_1_and_the_constants_travel(base, reward, tmp_path):
    folder = model_of(reward(base))
    raw = [value for pair in plain_scores(folder, PAIRS[:48]) for value in pair]
    constants = {"mean": statistics.fmean(raw), "std": statistics.pstdev(raw)}
    assert oracle.classifier(folder).config.reward_calibration == pytest.approx(constants, abs=1e-5)

    rows = score(ScoreSettings(model=folder, data=tiny.write_rows(tmp_path / "a", PAIRS[:48]), precision="fp32"))[
        "rows"
    ]
    scores = [row[side] for row in rows for side in ("chosen", "rejected")]
    assert (statistics.fmean(scores), statistics.pstdev(scores)) == pytest.approx((0, 1), abs=1e-4)


@pytest.mark.slow
@pytest.mark.invariant(number=18)
def test_true_labels_are_learned_and_random_ones_give_chance(base, reward):
    rows, coin = tiny.pairs(600), random.Random(0)
    swapped = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if coin.random() < 0.5 else row for row in rows
    ]
    learned = reward(base, rows[:200], rows[200:], name="true", epochs=2, eval_interval=13)
    low, high = reward(base, swapped[:200], swapped[200:], epochs=2).metrics["heldout_accuracy_interval"]
    assert learned.metrics["heldout_accuracy_interval"][0] > 0.9
    assert low < 0.5 < high
    assert [step["step"] for step in learned.rows("steps.jsonl") if "heldout_accuracy_interval" in step] == [13]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_freeze_layer_ratio_leaves_the_bottom_blocks_as_they_were(tmp_path, reward, lora_rank):
    base = tiny.build(tmp_path / "base", "llama", tiny.piece_tokenizer(pad_token="<|unused|>"), num_hidden_layers=3)
    before, after = (
        oracle.weights(base),
        oracle.weights(model_of(reward(base, freeze_layer_ratio=0.7, lora_rank=lora_rank))),
    )
    changed = [name for name in before.keys() & after.keys() if not before[name].equal(after[name])]
    assert {name.split(".")[2] for name in changed if "layers" in name} == {"2"}
    assert "model.embed_tokens.weight" not in changed


def test_with_nothing_held_out_the_figures_are_null(tiny_model, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", PAIRS[:4])
    metrics = run("reward", tmp_path / "out", model=tiny_model("gpt2"), data=data, heldout_fraction=0).metrics
    assert (metrics["heldout_pairs"], metrics["heldout_accuracy"]) == (0, None)
