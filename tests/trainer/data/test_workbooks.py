import datetime
import io
import zipfile

import pytest

from kfp_rlhf.trainer.config.columns import ReadOptions
from kfp_rlhf.trainer.data.prepare import prepare_data
from kfp_rlhf.trainer.data.sources import open_source
from kfp_rlhf.trainer.errors import InputError
from tests.saving import assistant, outcomes, user, workbook

HEADER = ["Prompt", " Completion "]


def rewritten(content, old, new):
    """A workbook with a change to its XML, for what Excel writes and openpyxl does not."""
    sink = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as before, zipfile.ZipFile(sink, "w") as after:
        assert any(old in before.read(name) for name in before.namelist())
        for name in before.namelist():
            after.writestr(name, before.read(name).replace(old, new))
    return sink.getvalue()


@pytest.fixture
def reply_in(tmp_path):
    def reply_in(content):
        (tmp_path / "a.xlsx").write_bytes(content)
        [found] = outcomes(open_source(str(tmp_path / "a.xlsx")), "instructions")
        return found if isinstance(found, str) else found["messages"][1]["content"]

    return reply_in


def test_a_sheet_is_read_below_its_title_and_past_blank_rows(read):
    lines = [["Replies, March"], [], [None, *HEADER], [None, "007", "NA"], [], [None, "Two\nlines"]]
    entries = read("a.xlsx", workbook(Notes=[["Written by the help desk"]], Data=lines))
    assert [(entry.place, entry.fields) for entry in entries] == [
        ("a.xlsx, sheet Data, row 4", {"prompt": "007", "completion": "NA"}),
        ("a.xlsx, sheet Data, row 6", {"prompt": "Two\nlines", "completion": ""}),
    ]


@pytest.mark.parametrize(
    ("value", "shown_as", "expected"),
    [
        (42, "General", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (7, "000", "007"),
        (True, "General", "TRUE"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
        (0.5, "0%", "not_text"),
        (1e5, "0.00E+00", "not_text"),
        (datetime.date(2024, 1, 2), "d-mmm", "not_text"),
        ("#N/A", "General", "not_text"),
        ("=1+1", "General", "not_text"),
    ],
)
def test_a_cell_is_text_only_where_it_says_what_was_typed(reply_in, value, shown_as, expected):
    def edit(book):
        book["Data"]["B2"].number_format = shown_as

    assert reply_in(workbook(edit, Data=[HEADER, ["What?", value]])) == expected


def test_a_formula_gives_its_saved_result(reply_in):
    content = workbook(Data=[HEADER, ["What?", "=1+1"]])
    assert reply_in(rewritten(content, b"<f>1+1</f><v />", b"<f>1+1</f><v>2</v>")) == "2"


def test_a_sheet_is_whole_though_it_declares_too_small_a_size(read):
    content = rewritten(workbook(Data=[HEADER, ["a", "b"], ["c", "d"]]), b'ref="A1:B3"', b'ref="A1:A1"')
    assert [entry.fields["completion"] for entry in read("a.xlsx", content)] == ["b", "d"]


def test_a_merged_cell_stands_in_each_of_its_rows(tmp_path):
    lines = [["prompt", "completion", "score"], ["Sky?", "Green.", 1], [None, "Blue.", 5], [None, "Red.", 3]]
    (tmp_path / "a.xlsx").write_bytes(workbook(lambda book: book["Data"].merge_cells("A2:A3"), Data=lines))
    pair = {"prompt": [user("Sky?")], "chosen": [assistant("Blue.")], "rejected": [assistant("Green.")]}
    assert outcomes(open_source(str(tmp_path / "a.xlsx")), "preferences") == ["empty_prompt", pair]


def test_of_several_sheets_with_data_none_is_guessed(read):
    sheets = {title: [HEADER, [title, "Yes"]] for title in ("March", "April", "May")}
    with pytest.raises(InputError, match=r"several sheets: March, April, May\. Name each to read with --sheets"):
        read("a.xlsx", workbook(**sheets))
    named = read("a.xlsx", workbook(**sheets), sheets=["March", "May"])
    assert [entry.fields["prompt"] for entry in named] == ["March", "May"]
    with pytest.raises(InputError, match=r"no sheet 'Aprl'\. Did you mean 'April'"):
        read("a.xlsx", workbook(**sheets), sheets=["Aprl"])


def test_a_misspelt_sheet_beside_a_right_one_is_not_passed_over(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(workbook(March=[HEADER, ["a", "b"]], April=[HEADER, ["c", "d"]]))
    sources = {"prompts": [open_source(str(tmp_path / "a.xlsx"))]}
    with pytest.raises(InputError, match=r"the sheet 'Aprl'\. Did you mean 'April'"):
        prepare_data(sources, 0, tmp_path / "out", ReadOptions(sheets=["March", "Aprl"]))


def test_rows_that_are_out_of_order_are_not_left_out_in_silence(read):
    content = rewritten(workbook(Data=[HEADER, ["a", "b"], ["c", "d"]]), b'<row r="2"', b'<row r="5"')
    with pytest.raises(InputError, match="row 3 after row 5"):
        read("a.xlsx", content)


def test_a_hidden_sheet_is_not_read(read):
    def hide(book):
        book["Old"].sheet_state = "hidden"

    [entry] = read("a.xlsx", workbook(hide, New=[HEADER, ["a", "b"]], Old=[HEADER, ["c", "d"]]))
    assert entry.fields["prompt"] == "a"


def test_a_row_number_that_no_sheet_can_have_is_refused(read, monkeypatch):
    monkeypatch.setattr("kfp_rlhf.trainer.data.readers.sheet_rows.MAX_ROW", 1000)
    content = rewritten(workbook(Data=[HEADER, ["a", "b"]]), b'<row r="2"', b'<row r="9000000000000"')
    with pytest.raises(InputError, match="a row past number 1,000"):
        read("a.xlsx", content)
