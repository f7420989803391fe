"""A tiny model of each current family goes through every stage, and plain transformers and PEFT read the results."""

import json
import statistics
import warnings
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig, AutoTokenizer

from kfp_rlhf.trainer.config.declaration import Role
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel.estimate import network_of
from tests import families, oracle, tiny
from tests.families import FAMILIES
from tests.manual import pages
from tests.stages import curve, loose_settings, model_of, opened, run

CHATS, PAIRS = tiny.conversations(6), tiny.pairs(6)
TRAINING = {"lr": 3e-3, "max_steps": 2, "batch_size": 2}
IDS = list(range(10, 30))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = {"instructions": CHATS[:4], "heldout_instructions": CHATS[4:]}
    rows |= {"preferences": PAIRS[:4], "heldout_preferences": PAIRS[4:]}
    return run("prepare", folder / "out", **{k: tiny.write_rows(folder / k, v) for k, v in rows.items()}).uri


def heldout_loss(folder, model_type):
    examples = [opened(folder).renderer.example(row["messages"], "all") for row in CHATS[4:]]
    return oracle.mean_loss(families.load(folder, model_type), examples).item()


def heldout_margin(folder, model_type):
    """By transformers' classifier, or where it has none as the manual says."""
    chats = [tiny.turns(row["prompt"], row[side]) for side in ("chosen", "rejected") for row in PAIRS[4:]]
    if FAMILIES[model_type].own_classifier:
        model, rows = oracle.classifier(folder), AutoTokenizer.from_pretrained(folder).apply_chat_template(chats)
        scores = [oracle.score(model, ids) for ids in rows["input_ids"]]
    else:
        exec(*pages.blocks(families.PAGE, "python"), manual := {})
        scores = manual["raw_scores"](folder, chats)
    return statistics.fmean(scores[:2]) - statistics.fmean(scores[2:])


def assert_a_drop_in(folder, base):
    """It has the same class and tensors, and only those of the text model have changed."""
    ours, theirs = (json.loads(Path(each, "config.json").read_text()) for each in (folder, base))
    assert (ours["architectures"], ours.keys()) == (theirs["architectures"], theirs.keys())
    new, old = oracle.weights(folder), oracle.weights(base)
    assert new.keys() == old.keys()
    changed = {name for name in new if not new[name].equal(old[name])}
    assert changed
    assert not [name for name in changed if "vis" in name or "projector" in name]


def assert_peft_gives_the_export(artifact, base, model_type):
    with warnings.catch_warnings(action="ignore"):
        adapted = PeftModel.from_pretrained(families.load(base, model_type), artifact.fetch("adapter/"))
    expected = oracle.logits(families.load(model_of(artifact), model_type), IDS)
    assert (expected - oracle.logits(families.load(base, model_type), IDS)).abs().max() > 1e-3
    torch.testing.assert_close(oracle.logits(adapted, IDS), expected, atol=2e-5, rtol=0)
    ours = LanguageModel.load(opened(artifact.fetch("adapter/")))
    plain = families.load(model_of(artifact), model_type).state_dict()
    torch.testing.assert_close(ours.model.state_dict(), plain, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.invariant(number=45)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_family_goes_through_every_stage_as_the_manual_says(data, tmp_path, model_type):
    base, family = families.build(tmp_path / "base", model_type), FAMILIES[model_type]
    loaded = LanguageModel.load(opened(base))
    assert loaded.packed == family.packed
    checked = network_of(Role("model", trained=False), loose_settings(), lambda _: (ModelSource.find(base), []))
    assert [each.shape for each in checked.parameters()] == [each.shape for each in loaded.parameters()]
    assert (
        type(AutoConfig.from_pretrained(base)) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    ) == family.own_classifier

    tuned = run("sft", tmp_path / "sft", model=base, data=data, lora_rank=2, **TRAINING)
    assert tuned.metrics["heldout_loss_before"] == pytest.approx(heldout_loss(base, model_type), abs=1e-4)
    assert tuned.metrics["heldout_loss"] == pytest.approx(heldout_loss(model_of(tuned), model_type), abs=1e-4)
    assert_a_drop_in(model_of(tuned), base)
    assert_peft_gives_the_export(tuned, base, model_type)

    judge = run("reward", tmp_path / "reward", model=tuned.uri, data=data, **TRAINING)
    assert judge.metrics["heldout_margin"] == pytest.approx(heldout_margin(model_of(judge), model_type), abs=1e-4)

    sampling = {"data": data, "max_new_tokens": 4}
    steps = {"rollout_size": 4, "batch_size": 4, "ppo_epochs": 1, "max_steps": 1, "lr": 1e-4, "weight_decay": 0.1}
    aligned = run("ppo", tmp_path / "ppo", model=tuned.uri, reward_model=judge.uri, **sampling, **steps)
    assert aligned.metrics["critic_from"] == judge.uri
    assert max(curve(aligned, "ratio_gap")) < 1e-4
    assert curve(aligned, "kl")[0] == pytest.approx(0, abs=1e-4)
    assert_a_drop_in(model_of(aligned), model_of(tuned))

    if family.moe:
        candidate = run("moe", tmp_path / "moe", model=aligned.uri, data=data, **TRAINING)
        start = heldout_loss(model_of(aligned), model_type)
        assert candidate.metrics["heldout_loss_before"] == pytest.approx(start, abs=1e-4)
        assert (AutoConfig.from_pretrained(model_of(candidate)).model_type == model_type) == (family.moe == "trains")
    else:
        candidate = aligned
        with pytest.raises(InputError, match="cannot become a mixture of experts"):
            run("moe", tmp_path / "moe", model=aligned.uri, data=data, **TRAINING)

    judged = run("evaluate", tmp_path / "evaluate", model=candidate.uri, baseline=base, judge=judge.uri, **sampling)
    last = [opened(model_of(candidate)).renderer.example(row["messages"], "last") for row in CHATS[4:]]
    served = oracle.mean_loss(families.load(model_of(candidate), model_type), last).item()
    assert judged.metrics["candidate"]["heldout_loss"] == pytest.approx(served, abs=1e-4)


def test_the_manuals_table_is_made_from_these_families():
    assert len(FAMILIES) >= 20
    assert families.table() in families.PAGE.read_text(), "Run `python -m tests.families`."
