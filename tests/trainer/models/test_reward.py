import math

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from kfp_rlhf.trainer.data.batch import pack
from kfp_rlhf.trainer.data.samples import Comparison, Example
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.models.reward import RewardModel, scored_class
from kfp_rlhf.trainer.models.value import ValueModel
from tests import oracle, tiny
from tests.stages import model_of, opened, strategy

COMPARISONS = [
    Comparison([11, 12, 13, 14], [[20, 21], [22, 23, 24, 25, 26]]),
    Comparison([], [[30, 31, 32], [33]]),
    Comparison([40], [[41, 42, 43, 44, 45, 46, 47], [48]]),
]
SEQUENCES = [comparison.prompt + reply for comparison in COMPARISONS for reply in comparison.replies]


def classifier(folder, architecture, labels=1, **options):
    return tiny.build(folder, architecture, auto_class=AutoModelForSequenceClassification, num_labels=labels, **options)


@pytest.mark.invariant(number=7)
@pytest.mark.invariant(number=11)
@pytest.mark.parametrize("architecture", ["gpt2", "llama", "opt", "bloom", "bert"])
def test_a_score_and_its_gradient_are_those_of_the_sequence_alone(tmp_path, architecture):
    folder = classifier(tmp_path, architecture)
    model, plain = RewardModel.load(opened(folder)), oracle.classifier(folder)
    ours, theirs = model(pack(COMPARISONS)), torch.cat([oracle.logits(plain, ids) for ids in SEQUENCES])
    assert_close(ours, theirs, atol=1e-5, rtol=0)
    ours.square().sum().backward()
    theirs.square().sum().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()], atol=1e-4, rtol=1e-4)


@pytest.mark.invariant(number=11)
def test_a_decoder_computes_a_pairs_prompt_once_and_an_encoder_twice(tmp_path):
    embedded = {}
    for architecture in ("llama", "bert"):
        model = RewardModel.load(opened(classifier(tmp_path / architecture, architecture)))
        model.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args, name=architecture: embedded.update({name: args[0].flatten().tolist()})
        )
        model(pack(COMPARISONS[:1]))
    assert (embedded["llama"].count(11), embedded["bert"].count(11)) == (1, 2)


@pytest.mark.invariant(number=12)
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_decoders_head_starts_at_one_over_the_root_of_its_width(tmp_path, architecture):
    pretrained = opened(tiny.build(tmp_path, architecture, hidden_size=8, initializer_range=0.02))
    torch.manual_seed(0)
    heads = torch.cat([RewardModel.start_from(pretrained).model.score.weight for _ in range(30)])
    assert heads.std().item() == pytest.approx(1 / math.sqrt(9), rel=0.1)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
def test_close_scores_do_not_round_into_ties_in_bf16(tmp_path, architecture):
    model = strategy(precision="bf16").frozen(RewardModel.load(opened(classifier(tmp_path, architecture))))
    scores = model(pack([Comparison([11, 12], [[token, 13] for token in range(20, 120)])]))
    assert len(set(scores.tolist())) == 100 > len(set(scores.bfloat16().tolist()))


def test_a_reward_model_that_trains_on_keeps_its_head(tmp_path):
    folder = classifier(tmp_path, "llama")
    assert RewardModel.start_from(opened(folder)).model.score.weight.equal(oracle.weights(folder)["score.weight"])


@pytest.mark.parametrize("index", [0, 1])
def test_a_two_class_classifier_scores_the_log_odds_of_the_named_class(tmp_path, index):
    folder = classifier(tmp_path, "bert", labels=2)
    shares = oracle.logits(oracle.classifier(folder), SEQUENCES[0]).softmax(-1)
    score = RewardModel.load(opened(folder), f"LABEL_{index}")(pack(COMPARISONS))[0]
    assert_close(score, (shares[index] / shares[1 - index]).log())


def test_the_classes_of_a_multi_label_classifier_do_not_compete(tmp_path):
    folder = classifier(tmp_path, "bert", labels=3, problem_type="multi_label_classification")
    share = oracle.logits(oracle.classifier(folder), SEQUENCES[0]).sigmoid()[1]
    assert_close(RewardModel.load(opened(folder), "LABEL_1")(pack(COMPARISONS))[0], (share / (1 - share)).log())


def test_any_class_of_a_classifier_can_be_the_score(tmp_path):
    folder = classifier(tmp_path, "bert", labels=3)
    share = oracle.logits(oracle.classifier(folder), SEQUENCES[0]).softmax(-1)[1]
    assert_close(RewardModel.load(opened(folder), "LABEL_1")(pack(COMPARISONS))[0], (share / (1 - share)).log())
    with pytest.raises(InputError, match=r"has no class 'LABEL1' for judge_label\. Did you mean 'LABEL_1'"):
        scored_class(opened(folder), "LABEL1")


@pytest.mark.invariant(number=16)
def test_a_model_with_no_trained_head_is_refused(base):
    with pytest.raises(InputError, match="has no trained head"):
        scored_class(opened(base))


@pytest.mark.invariant(number=7)
@pytest.mark.invariant(number=24)
def test_a_value_is_read_before_its_action_and_starts_as_the_calibrated_score(base, reward_model):
    folder = model_of(reward_model(base))
    plain = oracle.classifier(folder)
    mean, std = plain.config.reward_calibration["mean"], plain.config.reward_calibration["std"]
    values = ValueModel.start_from(opened(folder))(pack([Example.of([11, 12], [13, 14]), Example.of([15], [16])]))
    expected = [(oracle.score(plain, state) - mean) / std for state in ([11, 12], [11, 12, 13], [15])]
    assert values.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("labels", "index"), [(2, 0), (2, 1), (3, 1)])
def test_a_critic_made_from_a_classifier_starts_as_the_log_odds_of_the_named_class(tmp_path, labels, index):
    folder = classifier(tmp_path, "llama", labels)
    share = oracle.logits(oracle.classifier(folder), [11, 12]).softmax(-1)[index]
    [value] = ValueModel.start_from(opened(folder), f"LABEL_{index}")(pack([Example.of([11, 12], [13])]))
    assert_close(value, (share / (1 - share)).log())


def test_a_critic_made_from_a_policy_starts_at_zero(base):
    assert ValueModel.start_from(opened(base))(pack([Example.of([11], [12, 13])])).tolist() == [0, 0]
