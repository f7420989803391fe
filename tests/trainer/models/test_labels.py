"""No command reads a classifier at a class that nobody named."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.labels import class_names, label_index
from tests import oracle, tiny
from tests.stages import curve, model_of, run

pytestmark = pytest.mark.invariant(number=41)
TOXICITY = {"id2label": {0: "neutral", 1: "toxic"}, "problem_type": "single_label_classification"}


def classifier(folder, architecture="gpt2", **options):
    return tiny.build(folder, architecture, auto_class=AutoModelForSequenceClassification, **options)


@pytest.fixture(scope="module")
def toxicity(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("toxicity"), **TOXICITY)


@pytest.fixture
def pairs(tmp_path):
    return tiny.write_rows(tmp_path / "pairs.jsonl", tiny.pairs(8))


@pytest.fixture
def ppo(tiny_model, toxicity, pairs, tmp_path):
    values = {"model": tiny_model("gpt2"), "reward_model": toxicity, "data": pairs, "heldout_fraction": 0}
    values |= {"max_steps": 1, "max_new_tokens": 4, "ppo_epochs": 1, "no_stop_penalty": 0}
    return lambda name="out", **more: run("ppo", tmp_path / name, **values | more)


@pytest.mark.parametrize("options", [{}, {"num_labels": 1}, {"num_labels": 12}, TOXICITY])
def test_the_classes_in_a_config_file_are_those_that_transformers_reads(tmp_path, options):
    folder = classifier(tmp_path, **options)
    named = oracle.classifier(folder).config.id2label
    assert class_names(json.loads(Path(folder, "config.json").read_text())) == [named[n] for n in range(len(named))]


@pytest.mark.parametrize(
    ("config", "label", "message"),
    [
        ({}, None, "the classes LABEL_0, LABEL_1. Set the_setting"),
        ({"num_labels": 3}, None, "the classes LABEL_0, LABEL_1, LABEL_2. Set the_setting"),
        (TOXICITY, "good", "no class 'good' for the_setting. Choose from: neutral, toxic"),
        ({"num_labels": 1}, "good", "one output, so leave that setting out"),
        ({"id2label": {"0": "ok", "1": "ok"}}, None, "the classes ok, ok"),
        ({"id2label": {"0": "ok", "1": "ok"}}, "ok", "several classes named 'ok'"),
    ],
)
def test_a_label_must_name_one_class(config, label, message):
    with pytest.raises(InputError, match=message):
        label_index({"architectures": ["BertForSequenceClassification"], **config}, label, "the_setting", "judge")


def test_each_command_asks_for_the_class(ppo, toxicity, tiny_model, pairs, tmp_path, rlhf):
    with pytest.raises(InputError, match=r"the classes neutral, toxic\. Set reward_label"):
        ppo()
    models = dict.fromkeys(("model", "baseline"), tiny_model("gpt2"))
    with pytest.raises(InputError, match=r"the classes neutral, toxic\. Set judge_label"):
        run("evaluate", tmp_path / "evaluation", **models, judge=toxicity, data=pairs)
    code, _, err = rlhf("score", "--model", toxicity, "--data", pairs)
    assert code == 2
    assert "the classes neutral, toxic. Set label" in err


def test_score_gives_the_log_odds_of_the_named_class(toxicity, tmp_path, rlhf):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hello", "completion": "a cat"}])
    result = rlhf("score", "--model", toxicity, "--data", data, "--label=neutral", "--precision=fp32", "--json").json
    ids = AutoTokenizer.from_pretrained(toxicity)("hello\n\na cat").input_ids
    neutral, toxic = oracle.logits(oracle.classifier(toxicity), ids).tolist()
    assert result["mean_score"] == pytest.approx(neutral - toxic, abs=1e-5)


def test_the_other_class_turns_both_the_reward_and_the_critic_around(ppo, toxicity):
    neutral, toxic = (ppo(label, reward_label=label) for label in ("neutral", "toxic"))
    assert neutral.metrics["critic_from"] == toxicity
    assert abs(toxic.metrics["reward"]) > 0.01
    assert neutral.metrics["reward"] == pytest.approx(-toxic.metrics["reward"], abs=1e-5)
    assert curve(neutral, "value_loss") == pytest.approx(curve(toxic, "value_loss"), abs=1e-5)


def test_ppo_takes_any_number_of_classes(ppo, tmp_path):
    judge = classifier(tmp_path / "judge", num_labels=3)
    assert ppo(reward_model=judge, reward_label="LABEL_0").metrics["critic_from"] == judge


def test_a_critic_is_not_read_at_a_guessed_class(ppo, toxicity, tmp_path):
    with pytest.raises(InputError, match="the classes neutral, toxic, and reward_label names none"):
        ppo(reward_model=classifier(tmp_path / "judge", num_labels=1), critic_model=toxicity)


@pytest.mark.parametrize("architecture", ["gpt2", "roberta"])
def test_a_reward_model_that_starts_from_a_classifier_keeps_none_of_its_classes(tmp_path, pairs, architecture):
    folder = classifier(tmp_path / "start", architecture, **TOXICITY)
    trained = oracle.classifier(model_of(run("reward", tmp_path / "out", model=folder, data=pairs, max_steps=1)))
    name = {"gpt2": "score.weight", "roberta": "classifier.out_proj.weight"}[architecture]
    assert trained.config.id2label == {0: "LABEL_0"}
    assert (trained.get_parameter(name) - oracle.weights(folder)[name]).abs().mean(1).min() > 0.01
