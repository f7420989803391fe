import pyarrow.parquet as pq

from kfp_rlhf.trainer.config.stages.prepare import PrepareSettings
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages.prepare import prepare


def test_the_stage_writes_each_kind_and_says_what_it_recognised_and_kept(tmp_path, capfd):
    (tmp_path / "pairs.csv").write_text(
        "prompt,chosen,rejected\nCafé?,Yes,No\nTea?,Yes,Yes\nSky?,Blue,Red\nDay?,Fine,Awful\n", encoding="cp1252"
    )
    (tmp_path / "test.jsonl").write_text('{"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}\n')
    settings = PrepareSettings(
        preferences=[str(tmp_path / "pairs.csv")],
        heldout_preferences=[str(tmp_path / "test.jsonl")],
        output=str(tmp_path / "output"),
    )
    draft = tmp_path / "draft"

    metrics = prepare(Job.plan(settings), draft)

    assert metrics == {
        "preferences": {"read": 5, "train": 2, "heldout": 1, "dropped": {"identical_sides": 1, "heldout_overlap": 1}},
        "prompts": {"read": 3, "train": 2, "heldout": 1, "dropped": {}, "derived": True},
    }
    prompts = pq.ParquetFile(draft / "prompts/train.parquet").read().to_pylist()
    assert prompts == [{"prompt": [{"role": "user", "content": text}]} for text in ("Café?", "Day?")]
    said = capfd.readouterr().err
    assert "4 of prompt/chosen/rejected (table, Windows-1252)" in said
    assert "1 identical_sides (first at pairs.csv, line 3)" in said
    assert "preferences: 5 read, 2 for training, 1 held out." in said
    assert "1 identical_sides, 1 heldout_overlap" in said
    assert "prompts (from the other kinds): 3 read" in said


def test_with_no_heldout_source_a_tenth_of_the_prompts_is_held_out(tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\n" + "".join(f"Question {number}\n" for number in range(2000)))
    settings = PrepareSettings(prompts=[str(tmp_path / "prompts.csv")], output=str(tmp_path / "output"))
    # Three standard deviations of the binomial count are 40.
    assert abs(prepare(Job.plan(settings), tmp_path / "draft")["prompts"]["heldout"] - 200) < 40
