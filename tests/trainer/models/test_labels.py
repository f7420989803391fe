"""No command reads a classifier at a class that nobody named."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from kfp_rlhf.trainer.config.labels import class_names, parse_label
from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.value import ValueModel
from kfp_rlhf.trainer.rl.roles import Critic
from tests import oracle, tiny
from tests.stages import curve, loose_settings, model_of, opened, run, strategy

pytestmark = pytest.mark.invariant(number=41)
TOXICITY = {"id2label": {0: "neutral", 1: "toxic"}, "problem_type": "single_label_classification"}
LONE = {"id2label": {0: "toxic"}}
ALL_BAD = {"id2label": {0: "insult", 1: "toxic"}, "problem_type": "multi_label_classification"}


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
        (TOXICITY, "not:rude", "no class 'rude' for the_setting. Choose from: neutral, toxic"),
        (LONE, None, "one output, named 'toxic'. Set the_setting to 'toxic' if .* or to 'not:toxic' if"),
        (ALL_BAD, None, "the classes insult, toxic. Set the_setting .* or to not:CLASS"),
        ({"num_labels": 1}, "not:toxic", "give 'not:LABEL_0'"),
        ({"num_labels": 1}, "good", "one output, so leave that setting out"),
        ({"id2label": {"0": "ok", "1": "ok"}}, None, "the classes ok, ok"),
        ({"id2label": {"0": "ok", "1": "ok"}}, "ok", "several classes named 'ok'"),
    ],
)
def test_a_label_must_name_one_class(config, label, message):
    with pytest.raises(InputError, match=message):
        parse_label({"architectures": ["BertForSequenceClassification"], **config}, label, "the_setting", "judge")


@pytest.mark.parametrize(
    ("config", "label", "expected"),
    [
        ({"num_labels": 1}, None, (0, 1)),
        (LONE | {"reward_calibration": {"mean": 0, "std": 1}}, None, (0, 1)),
        ({"id2label": {0: "spam", 1: "not:spam"}}, "not:spam", (1, 1)),
    ],
)
def test_a_reward_model_needs_no_label_and_a_class_keeps_its_own_name(config, label, expected):
    assert parse_label({"architectures": ["BertForSequenceClassification"], **config}, label, "", "") == expected


@pytest.mark.parametrize(("options", "said"), [(TOXICITY, "the classes neutral, toxic"), (LONE, "named 'toxic'")])
def test_each_command_asks_for_the_class(ppo, tiny_model, pairs, tmp_path, rlhf, options, said):
    toxicity = classifier(tmp_path / "judge", **options)
    with pytest.raises(InputError, match=rf"{said}\. Set reward_label"):
        ppo(reward_model=toxicity)
    models = dict.fromkeys(("model", "baseline"), tiny_model("gpt2"))
    with pytest.raises(InputError, match=rf"{said}\. Set judge_label"):
        run("evaluate", tmp_path / "evaluation", **models, judge=toxicity, data=pairs)
    code, _, err = rlhf("score", "--model", toxicity, "--data", pairs)
    assert code == 2
    assert f"{said}. Set label" in err


def test_score_gives_the_log_odds_of_the_named_class(toxicity, tmp_path, rlhf):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hello", "completion": "a cat"}])
    result = rlhf("score", "--model", toxicity, "--data", data, "--label=neutral", "--precision=fp32", "--json").json
    ids = AutoTokenizer.from_pretrained(toxicity)("hello\n\na cat").input_ids
    neutral, toxic = oracle.logits(oracle.classifier(toxicity), ids).tolist()
    assert result["mean_score"] == pytest.approx(neutral - toxic, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "label", "expected"),
    [
        (LONE, "toxic", lambda toxic: toxic),
        (LONE, "not:toxic", lambda toxic: -toxic),
        (ALL_BAD, "not:toxic", lambda insult, toxic: -toxic),
        (TOXICITY, "not:toxic", lambda neutral, toxic: neutral - toxic),
        ({"num_labels": 1, "reward_calibration": {"mean": 3, "std": 2}}, "not:LABEL_0", lambda raw: (3 - raw) / 2),
    ],
)
def test_a_negated_label_turns_the_score_and_the_value_around(tmp_path, rlhf, options, label, expected):
    judge = classifier(tmp_path / "judge", **options)
    data = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "hello", "completion": "a cat"}])
    result = rlhf("score", "--model", judge, "--data", data, "--label", label, "--precision=fp32", "--json").json
    ids = AutoTokenizer.from_pretrained(judge)("hello\n\na cat").input_ids
    right = pytest.approx(expected(*oracle.logits(oracle.classifier(judge), ids).tolist()), abs=1e-5)
    assert result["mean_score"] == right
    assert ValueModel.start_from(opened(judge), label)(pack([Example.of(ids, [13])])).item() == right


def test_ppo_and_evaluate_take_a_negated_label(ppo, tiny_model, pairs, tmp_path):
    judge, labels = classifier(tmp_path / "judge", **LONE), {"up": "toxic", "down": "not:toxic"}
    up, down = (ppo(name, reward_model=judge, reward_label=label) for name, label in labels.items())
    assert abs(up.metrics["reward"]) > 0.01
    assert down.metrics["reward"] == pytest.approx(-up.metrics["reward"], abs=1e-5)
    assert curve(down, "value_loss") == pytest.approx(curve(up, "value_loss"), abs=1e-5)

    values = dict.fromkeys(("model", "baseline"), tiny_model("gpt2")) | {"judge": judge, "data": pairs}
    up, down = (
        run("evaluate", tmp_path / f"judged-{name}", **values, max_new_tokens=4, judge_label=label).metrics["candidate"]
        for name, label in labels.items()
    )
    assert down["score"] == pytest.approx(-up["score"], abs=1e-5) != 0


def test_another_reward_model_as_the_critic_is_not_negated(tmp_path):
    folder = classifier(tmp_path, num_labels=1)
    settings = loose_settings(critic_model=folder, reward_label="not:LABEL_0")
    value = Critic(opened(folder), settings, strategy()).model(pack([Example.of([11, 12], [13])]))
    assert value.item() == pytest.approx(oracle.score(oracle.classifier(folder), [11, 12]), abs=1e-5)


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


@pytest.mark.parametrize("options", [TOXICITY, LONE])
@pytest.mark.parametrize("architecture", ["gpt2", "roberta"])
def test_a_reward_model_that_starts_from_a_classifier_keeps_none_of_its_classes(tmp_path, pairs, architecture, options):
    folder = classifier(tmp_path / "start", architecture, **options)
    trained = oracle.classifier(model_of(run("reward", tmp_path / "out", model=folder, data=pairs, max_steps=1)))
    name = {"gpt2": "score.weight", "roberta": "classifier.out_proj.weight"}[architecture]
    assert trained.config.id2label == {0: "LABEL_0"}
    assert (trained.get_parameter(name) - oracle.weights(folder)[name]).abs().mean(1).min() > 0.01
