import re
import shlex

import pytest

from kfp_rlhf.trainer.config.columns import ReadOptions
from kfp_rlhf.trainer.config.stages.prepare import PrepareSettings
from kfp_rlhf.trainer.errors import InputError
from tests import saving, stages
from tests.saving import assistant, outcomes, user

PAIR = {"prompt": [user("Sky?")], "chosen": [assistant("Blue.")], "rejected": [assistant("Green.")]}
SIDES = {"Frage": "Sky?", "links": "Green.", "rechts": "Blue."}
MAP_SIDES = "prompt=Frage response_a=links response_b=rechts"


@pytest.mark.parametrize(
    ("row", "mapping"),
    [
        (SIDES, "prompt=FRAGE chosen=rechts rejected=links"),
        ({**SIDES, "Urteil": "Rechts"}, f"{MAP_SIDES} winner=Urteil"),
        ({**SIDES, "l": 0, "r": 1}, f"{MAP_SIDES} score_a=l score_b=r"),
        ({"prompt": "Sky?", "chosen": "Green.", "rejected": "Blue."}, "chosen=rejected rejected=chosen"),
        ({"q": {"Text": "Sky?"}, "a": ["Green.", "Blue."]}, "prompt=q.text chosen=a.1 rejected=a.0"),
        ({"prompt": "Sky?", "responses": ["Blue.", "Green."], "label": 3}, "ranked=responses ignore=label"),
        ({"Fra\u0308ge": "Sky?", "chosen": "Blue.", "rejected": "Green."}, "prompt=Fr\u00e4ge"),
    ],
)
def test_a_mapping_gives_any_columns_a_meaning(source, row, mapping):
    assert outcomes(source(row), "preferences", ReadOptions(mapping.split())) == [PAIR]


def test_a_mapping_finds_the_header_and_leaves_other_sources_alone(tmp_path):
    (tmp_path / "a.csv").write_text("Export;2026\nFrage;Antwort\nSky?;Blue.\n")
    saving.source(tmp_path / "b.jsonl", [{"question": "Sea?", "answer": "Grey."}])
    columns = {"prompt": "Frage", "completion": "Antwort"}
    artifact = stages.run("prepare", tmp_path / "out", instructions=tmp_path / "[ab].*", columns=columns)
    assert (artifact.metrics["instructions"]["read"], artifact.metrics["instructions"]["dropped"]) == (2, {})


@pytest.mark.parametrize(
    "row",
    [
        {"The $user's text": "Sky?", "Antwort": "Blue."},
        {"prompt": "Sky?", "completion": "Blue.", "image": "a.png"},
        {"prompt": "Sky?", "responses": ["Blue.", "Green."]},
    ],
)
def test_the_mapping_that_a_message_proposes_works_as_it_is_written(source, row):
    with pytest.raises(InputError) as refusal:
        outcomes(source(row), "instructions")
    mapping = shlex.split(re.search("`(--columns .*?)`", str(refusal.value))[1])[1::2]
    assert outcomes(source(row), "instructions", ReadOptions(mapping)) == [
        {"messages": PAIR["prompt"] + PAIR["chosen"]}
    ]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        (["Frage"], "not of the form NAME=COLUMN"),
        (["Frage=prompt"], "'frage' is no name that is read. The file's own column comes after"),
        (["promt=Frage"], "Did you mean 'prompt'"),
    ],
)
def test_a_mapping_is_checked_with_the_settings(mapping, message):
    with pytest.raises(InputError, match=message):
        PrepareSettings.parse({"prompts": "a.csv", "output": "out", "columns": mapping}, "test")


def test_an_entry_that_matches_no_column_or_rivals_another_is_an_error(source, tmp_path):
    rows = source({"prompt": "Sky?", "Rolle": "Be brief.", "Ton": "Be kind."})
    with pytest.raises(InputError, match="system=role, and no source has that column"):
        stages.run("prepare", tmp_path / "out", prompts=rows.uri, columns="system=Role")
    with pytest.raises(InputError, match="line 1: both 'rolle' and 'ton' are mapped to system"):
        outcomes(rows, "prompts", ReadOptions(["system=Rolle", "system=Ton"]))
