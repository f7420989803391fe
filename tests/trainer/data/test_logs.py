"""Ratings, edits and marks, on rows and on messages, and conversations as they happen."""

import logging

import pytest

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.errors import InputError
from tests import saving
from tests.saving import assistant, user
from tests.tiny import call, result, tool

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = assistant("") | {"tool_calls": [call("look_up", booking=17)]}


def chat(*turns, **columns):
    """Texts are said by the user and the assistant in turn. A tuple is a reply and its other keys."""
    speakers = [user, assistant] * len(turns)
    return columns | {
        "messages": [
            assistant(turn[0]) | turn[1] if isinstance(turn, tuple) else speaker(turn)
            for speaker, turn in zip(speakers, turns, strict=False)
        ]
    }


def rated(values, key="rating"):
    return [{"prompt": f"q{n}", "response": f"r{n}", key: value} for n, value in enumerate(values)]


def on_messages(values, key="rating"):
    return [chat(f"q{n}", (f"r{n}", {key: value})) for n, value in enumerate(values)]


LOG = [
    {"messages": [SYSTEM, user("Open?"), assistant("GOOD nine") | {"verdict": "up"}, user("Thanks, bye")]},
    chat("Hi", "Hello!", "Helmets?", ("BAD go", {"verdict": "down"}), "Locks?", ("GOOD two", {"verdict": "up"})),
    {"messages": [user("Park?"), user("Quick."), assistant("BAD no") | {"verdict": "down", "fix": "GOOD behind"}]},
    chat("Seat?", ("GOOD free", {"before": "BAD later", "latency": 3})),
    {"messages": [user("Ready?"), CALL, result("yes"), assistant("GOOD ready") | {"verdict": "up"}]},
    {"messages": [SYSTEM, assistant("Welcome!"), user("Card?"), assistant("GOOD any") | {"verdict": "up"}]},
]
NAMED = {"rating": "verdict", "edited_content": "fix", "regenerated_from": "before"}


@pytest.mark.parametrize("name", ["log.jsonl", "log.csv", "log.xlsx"])
def test_one_log_feeds_every_kind_and_each_of_its_replies_is_accounted_for(prepared, tmp_path, name, caplog):
    caplog.set_level(logging.INFO, "kfp_rlhf")
    log = saving.source(tmp_path / name, LOG).uri
    found = prepared(instructions=log, preferences=log, feedback=log, columns=NAMED)
    assert found.targets() == [
        *("GOOD nine", "Hello!", "GOOD two", "GOOD behind", "GOOD free", "look_up", "GOOD ready", "GOOD any")
    ]
    assert found.pairs() == [("GOOD behind", "BAD no"), ("GOOD free", "BAD later")]
    assert found.labels() == {
        text: text[0] == "G" for text in ("GOOD nine", "BAD go", "GOOD two", "BAD no", "GOOD ready", "GOOD any")
    }
    # The log has ten replies. Seven are learned as they stand.
    left_out = {"disliked_reply": 1, "edited_reply": 1, "opening_reply": 1, "closing_turn": 1}
    assert found.metrics["instructions"] == {
        "read": 6,
        "train": 6,
        "heldout": 0,
        "dropped": {},
        "turns_left_out": left_out,
    }
    assert found.metrics["preferences"]["dropped"] == {"single_reply": 7, "opening_reply": 1}
    assert found.metrics["feedback"]["dropped"] == {"unrated": 3, "opening_reply": 1}
    assert all("weight" not in turn for record in found.records("prompts") for turn in record["prompt"])
    assert "Keys of messages that are not read: 'latency'." in caplog.text


@pytest.mark.slow
def test_a_recipe_alone_prepares_a_log(rlhf, tmp_path):
    saving.source(tmp_path / "log.jsonl", LOG)
    (tmp_path / "recipe.yaml").write_text(
        "data: {instructions: log.jsonl, preferences: log.jsonl, feedback: log.jsonl}\n"
        f"prepare: {{heldout_fraction: 0, columns: {NAMED}}}\n"
    )
    ended = rlhf("run", tmp_path / "recipe.yaml", "--root", tmp_path / "root", "--json")
    metrics = Artifact.open(ended.json["stages"]["prepare"]["uri"]).metrics
    assert [metrics[kind]["train"] for kind in ("instructions", "preferences", "feedback")] == [6, 2, 6]


@pytest.mark.parametrize("rows", [rated, on_messages])
@pytest.mark.parametrize(
    ("key", "liked", "disliked"),
    [
        ("rating", 1, -1),
        ("rating", "1", "0"),
        ("rating", "Thumbs Up", "thumbs_down"),
        ("rating", {"value": 1}, {"value": -1}),
        ("score", 1.0, 0.0),
        ("label", 1, 0),
        ("label", "TRUE", "FALSE"),
        ("feedback", "\N{THUMBS UP SIGN}\U0001f3fd", "\N{THUMBS DOWN SIGN}"),
        ("feedback", {"rating": "thumbsUp"}, {"rating": "thumbsDown", "text": "Rude."}),
        ("thumbs_up", True, False),
    ],
)
def test_a_disliked_reply_is_feedback_and_is_never_imitated(prepared, rows, key, liked, disliked):
    given = rows([None, disliked, liked], key)
    found = prepared(instructions=given, feedback=given)
    assert sorted(found.targets()) == ["r0", "r2"]
    assert found.labels() == {"r1": False, "r2": True}


@pytest.mark.parametrize("rows", [rated, on_messages])
def test_zero_is_no_rating_on_a_scale_that_has_minus_one_wherever_that_comes(prepared, rows):
    found = prepared(instructions=rows([0, 1, -1, 0]), feedback=rows([0, 1, -1, 0]))
    assert (sorted(found.targets()), found.labels()) == (["r0", "r1", "r3"], {"r1": True, "r2": False})


def test_a_column_for_each_thumb_says_nothing_where_neither_is_set(prepared):
    rows = [
        row | {"thumbs_down": down} for row, down in zip(rated([0, 1, 0, 2], "thumbs_up"), [0, 0, 1, 1], strict=True)
    ]
    found = prepared(instructions=rows, feedback=rows)
    assert (found.targets(), found.labels()) == (["r0", "r1"], {"r1": True, "r2": False, "r3": False})


@pytest.mark.parametrize("rows", [rated, on_messages])
@pytest.mark.parametrize("kind", ["instructions", "feedback"])
def test_stars_need_a_threshold(prepared, rows, kind):
    with pytest.raises(InputError, match=r"'rating' is [1-5], and its scale does not show.* `--liked-from`"):
        prepared(**{kind: rows([1, 3, 5])})


@pytest.mark.parametrize("rows", [rated, on_messages])
def test_thresholds_part_liked_from_disliked_and_may_leave_some_unrated(prepared, rows):
    given = {"instructions": rows([1, 3, 4]), "feedback": rows([1, 3, 4])}
    found = prepared(**given, liked_from=4)
    assert (found.targets(), found.labels()) == (["r2"], {"r0": False, "r1": False, "r2": True})
    found = prepared(**given, liked_from=4, disliked_to=2)
    assert (found.targets(), found.labels()) == (["r1", "r2"], {"r0": False, "r2": True})


def test_the_better_of_two_poor_ratings_is_not_taken_for_a_good_one(prepared):
    rows = [*rated([5]), *(row | {"prompt": "q"} for row in rated([1, 2]))]
    with pytest.raises(InputError, match="line 3: 'rating' is 2"):
        prepared(instructions=rows)


def test_a_word_that_is_no_vote_is_refused(prepared):
    with pytest.raises(InputError, match=r"line 1: 'feedback' is 'schlecht'.* `--columns ignore=feedback`"):
        prepared(instructions=on_messages(["schlecht"], "feedback"))
    assert prepared(instructions=on_messages(["schlecht"], "feedback"), columns="ignore=feedback").targets() == ["r0"]


@pytest.mark.parametrize(
    "mark",
    [
        *({key: 0} for key in ("weight", "loss_weight", "loss_mask")),
        *({key: False} for key in ("train", "training", "loss")),
        {"masked": True},
        {"Train": "false"},
    ],
)
def test_a_marked_reply_is_context_and_one_at_the_end_is_cut_off(prepared, mark):
    found = prepared(instructions=[chat("a", ("no", mark), "b", "yes", "c", ("never", mark))])
    assert found.records("instructions") == [chat("a", ("no", {"weight": 0}), "b", "yes")]
    assert found.metrics["instructions"]["turns_left_out"] == {"masked_reply": 2}


@pytest.mark.parametrize("columns", [{"rating": -1}, {"label": False}, {"feedback": "down"}])
def test_a_rows_dislike_is_about_its_last_reply_and_the_rest_still_serves(prepared, columns):
    assert prepared(instructions=[chat("a", "yes", "b", "no", "Thanks", **columns)]).targets() == ["yes"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("dislike", [-1, "down"])
def test_a_disliked_reply_stays_out_where_another_row_repeats_it_unrated(prepared, order, dislike):
    rows = [chat("a", "no", rating=dislike), chat("a", "no", "b", "yes")][::order]
    found = prepared(instructions=rows)
    assert found.records("instructions") == [chat("a", ("no", {"weight": 0}), "b", "yes")]
    assert [row["reason"] for row in found.artifact.rows("dropped.jsonl")] == ["unwanted_reply"]


def test_a_dislike_in_the_feedback_keeps_the_reply_out_of_the_instructions(prepared):
    assert prepared(instructions=rated([None, None]), feedback=rated([1, -1])).targets() == ["r0"]


def test_a_dislike_covers_the_calls_that_led_to_the_reply(prepared):
    turns = [user("a"), CALL, result("x"), assistant("no") | {"rating": -1}, user("b"), assistant("yes")]
    found = prepared(instructions=[{"messages": turns}])
    assert found.targets() == ["yes"]
    assert len(found.records("prompts")) == 1
    repeated = [{"messages": turns[:4]}, {"messages": [*turns[:3], assistant("no"), *turns[4:]]}]
    assert prepared(instructions=repeated).targets() == ["yes"]


def test_later_turns_follow_the_reply_as_it_was_and_each_reply_is_learned_once(prepared):
    row = chat("a", "one", "b", ("old", {"edited_content": "two"}), "That is wrong.", "three")
    out = {"weight": 0}
    assert prepared(instructions=[row]).records("instructions") == [
        chat("a", "one", "b", "two"),
        chat("a", ("one", out), "b", ("old", out), "That is wrong.", "three"),
    ]


def test_an_edit_beats_all_before_it_and_a_disliked_or_unchanged_reply_beats_none(prepared):
    marks = [
        {"edited_content": "edit", "regenerated_from": ["first", "second"]},
        {"regenerated_from": "first", "rating": -1},
        {"edited_content": "reply "},
    ]
    for rows in (
        [chat(f"q{n}", ("reply", each)) for n, each in enumerate(marks)],
        [
            {"prompt": "unrated", "response": "reply"},
            *(rated([None] * 3)[n] | {"response": "reply"} | marks[n] for n in range(3)),
        ],
    ):
        assert prepared(preferences=rows).pairs() == [("edit", "reply"), ("edit", "first"), ("edit", "second")]


def test_messages_in_a_row_are_one_turn_and_the_tools_outlive_an_opening(prepared):
    tools, words = [tool("look_up", booking="integer")], assistant("Wait.")
    turns = [assistant("Welcome!"), user("a"), user("b"), words, CALL, result("x"), assistant("c"), assistant("d")]
    [record] = prepared(instructions=[{"messages": turns, "tools": tools}]).records("instructions")
    assert record["messages"] == [*(user("a\n\nb") | {"tools": tools}, CALL | words, result("x"), assistant("c\n\nd"))]


def test_conversations_that_open_with_hi_fall_on_both_sides(prepared):
    rows = [chat("Hi", "Hello!", f"What is {number} + 1?", f"{number + 1}") for number in range(100)]
    assert 30 < prepared(instructions=rows, heldout_fraction=0.5).metrics["instructions"]["heldout"] < 70


def test_a_log_whose_keys_are_not_named_says_which_it_has(prepared):
    with pytest.raises(InputError, match=r"no usable feedback.* rating=KEY.* not read: 'verdict', 'fix'"):
        prepared(feedback=LOG)


def test_a_log_whose_rated_replies_would_repeat_too_much_is_refused(prepared):
    with pytest.raises(InputError, match="line 1: a row, repeated for each of its rated or edited replies"):
        prepared(feedback=[chat(*["q", ("r", {"rating": 1})] * 3000)])


def test_a_vote_outweighs_a_score_in_a_pair(prepared):
    votes = [("BAD", "down", 0.9), ("GOOD", "up", 0.2), ("FAIR", "up", 0.1)]
    rows = [{"prompt": "q", "response": text, "thumbs": vote, "score": score} for text, vote, score in votes]
    assert prepared(preferences=rows).pairs() == [("GOOD", "FAIR"), ("GOOD", "BAD"), ("FAIR", "BAD")]


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        ([{"responses": ["x", "y"], "ratings": [-1, -1]}], {}),
        ([{"responses": ["x"], "scores": [0]}], {}),
        ([{"responses": ["x", "y"], "ratings": [2, 1]}], {"liked_from": 4}),
        ([{"chosen": "x", "rejected": "y", "chosen_rating": 2, "rejected_rating": 1}], {"liked_from": 4}),
        ([{"response": "x", "rating": 2}, {"response": "y", "rating": 1}], {"liked_from": 4}),
    ],
)
def test_the_best_of_several_disliked_replies_is_no_good_one(prepared, rows, settings):
    given = [{"prompt": "a", "responses": ["good", "bad"], "ranks": [1, 2]}, *(row | {"prompt": "q"} for row in rows)]
    found = prepared(instructions=given, preferences=given, feedback=given, max_dropped_fraction=1, **settings)
    assert (found.targets(), found.pairs()) == (["good"], [("good", "bad")])
    assert [text for text, liked in found.labels().items() if liked] == ["good"]


@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"masked": "true"}, {"loss_mask": "0"}])
def test_a_mark_on_a_row_leaves_it_out_and_another_value_does_not(prepared, mark):
    rows = [chat("a", "no", "b", "never", **mark), {"prompt": "c", "response": "no"} | mark]
    rows += [chat("d", "yes", weight=0.5, loss=1.7, masked=False, train=True)]
    assert prepared(instructions=rows).targets() == ["yes"]


def test_a_dislike_in_another_row_holds_for_a_regenerated_a_paired_and_a_joined_reply(prepared):
    rows = [chat("a", ("no", {"regenerated_from": "old"})), chat("a", ("no", {"rating": -1}), "b", "yes")]
    rows += [{"prompt": "c", "response": text, "rating": value} for text, value in (("bad", -1), ("good", 1))]
    chats = [chat("c", "bad"), {"messages": [user("a"), assistant("no"), assistant("More?")]}, chat("d", "yes")]
    found = prepared(preferences=rows, instructions=chats)
    assert (found.pairs(), found.targets()) == ([("good", "bad")], ["yes"])


@pytest.mark.parametrize("rows", [rated, on_messages])
def test_a_zero_is_not_read_by_the_scale_of_another_source(prepared, tmp_path, rows):
    sources = [
        saving.source(tmp_path / name, each).uri
        for name, each in (("a.jsonl", rows([0, 1])), ("b.jsonl", rows([1, 1, -1])[1:]))
    ]
    with pytest.raises(InputError, match=r"a.jsonl, line 1: 'rating' is 0.* `--liked-from 1`"):
        prepared(instructions=sources)
    assert prepared(instructions=sources, liked_from=1).targets() == ["r1"]


PAIR = {"prompt": "Park?", "chosen": "Behind the shop.", "rejected": "No."}


@pytest.mark.parametrize("kind", ["instructions", "preferences", "feedback"])
@pytest.mark.parametrize("mark", [{"thumbs_down": True}, {"disliked": 2}, {"rating": -1}, {"feedback": "down"}])
def test_a_dislike_on_a_pair_is_refused_since_it_may_be_of_the_chosen_reply(prepared, tmp_path, kind, mark):
    [name] = mark
    with pytest.raises(InputError, match=f"'{name}' is a dislike, and does not say of which.*ignore={name}"):
        prepared(**{kind: saving.source(tmp_path / "pairs.jsonl", [PAIR | mark]).uri})


@pytest.mark.parametrize("mark", [{"thumbs_down": False}, {"rating": 4}, {"feedback": "The first is more exact."}])
def test_a_pair_is_read_beside_a_column_that_dislikes_nothing(prepared, tmp_path, mark):
    found = prepared(preferences=saving.source(tmp_path / "pairs.jsonl", [PAIR | mark]).uri)
    assert found.pairs() == [("Behind the shop.", "No.")]
