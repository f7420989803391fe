import pytest

from kfp_rlhf.trainer.config.commands import GenerateSettings, ScoreSettings
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.tools.inference import generate, score
from tests import tiny
from tests.stages import PROMPTS, model_of, run


def test_generate_gives_a_reply_that_depends_on_the_seed(models, tiny_model):
    assert generate(GenerateSettings(model=models["bad"], temperature=0.2), "7 hello") == {
        "reply": "bad cat",
        "tokens": 3,
        "stopped": True,
    }
    replies = [generate(GenerateSettings(model=tiny_model("llama"), seed=seed), "hello") for seed in (0, 0, 1)]
    assert replies[0] == replies[1] != replies[2]


def test_score_keeps_every_row_in_order_and_says_why_one_has_no_score(models, tmp_path):
    rows = [{"prompt": "1 hello", "completion": text} for text in ("bad cat", "", "good", "good")]
    result = score(ScoreSettings(model=models["judge"], data=tiny.write_rows(tmp_path / "rows.jsonl", rows)))
    bad, empty, good, again = result["rows"]
    assert bad["score"] < 0 < good["score"] == pytest.approx(again["score"], abs=1e-3)
    assert empty["dropped"] == "empty_reply"
    assert empty["row"].endswith("rows.jsonl, line 2")
    with pytest.raises(InputError, match="prompts with no replies"):
        score(ScoreSettings(model=models["judge"], data=tiny.write_rows(tmp_path / "prompts.jsonl", PROMPTS)))


def test_score_on_prepared_data_gives_the_stages_held_out_accuracy(tiny_model, tmp_path):
    data = run("prepare", tmp_path / "data", preferences=tiny.write_rows(tmp_path / "a", tiny.pairs(200))).uri
    trained = run("reward", tmp_path / "out", model=tiny_model("gpt2"), data=data, max_steps=1)
    result = score(ScoreSettings(model=model_of(trained), data=data, precision="fp32"))
    assert 0 < result["accuracy"] == trained.metrics["heldout_accuracy"] < 1
