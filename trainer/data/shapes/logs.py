"""What a conversation from a log gives as each kind of data, by the ratings, edits and marks of its replies."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kfp_rlhf.trainer.config import FEEDBACK, INSTRUCTIONS, ReadOptions, columns
from kfp_rlhf.trainer.data import limits
from kfp_rlhf.trainer.data.dislikes import Dislikes
from kfp_rlhf.trainer.data.personal import redactor
from kfp_rlhf.trainer.data.records import Conversation, Fields, Message, Unusable
from kfp_rlhf.trainer.data.shapes.ratings import Ratings
from kfp_rlhf.trainer.data.shapes.readings import Reading
from kfp_rlhf.trainer.data.shapes.turn_order import in_order, is_in_order
from kfp_rlhf.trainer.data.shapes.turns import answered
from kfp_rlhf.trainer.data.shapes.values import is_filled, is_part, number, shown

_RATINGS = frozenset((*columns.VOTES, *columns.SCORES))
_SWITCHES = {"true": 1, "false": 0}


class Marks(NamedTuple):
    """What is known of a reply."""

    liked: bool | None = None
    is_masked: bool = False  # The data itself leaves it out of the loss.
    edit: Message | None = None  # What a person wrote in its place.
    earlier: Sequence[Message] = ()  # The replies that were regenerated into it.


_ONLY_RATED = {liked: Marks(liked) for liked in (True, False, None)}
_UNMARKED = _ONLY_RATED[None]


class Log(NamedTuple):
    turns: Conversation  # In order, and with no other keys.
    marks: dict[int, Marks]  # By the index of a reply.
    opening: Sequence[Message] = ()  # The replies before the user's first turn, which are left out.
    unread: Sequence[str] = ()  # The other keys of its messages.
    parts: Mapping[int, Conversation] | None = None  # The messages of each turn that was joined.

    def replies(self) -> list[int]:
        return [index for index, turn in enumerate(self.turns) if turn["role"] == "assistant"]

    def with_last(self, liked: bool) -> "Log":
        """With a rating of its last reply, unless that is disliked already."""
        own = self.marks.get(last := self.replies()[-1], _UNMARKED)
        return self._replace(marks=self.marks | {last: own._replace(liked=liked and own.liked is not False)})


class LogReader:
    def __init__(self, options: ReadOptions, dislikes: Dislikes) -> None:
        self.options, self.dislikes, self.ratings = options, dislikes, Ratings(options)
        self.redact = redactor(options.phone_regions)

    def plain(self, conversation: Conversation) -> Log:
        """Reads no marks."""
        if is_in_order(conversation):
            return Log(self.redact(conversation) if self.redact else conversation, {})
        turns, _, opening, unread, _ = in_order(conversation, self.options)
        return Log(self.redact(turns) if self.redact else turns, {}, opening, unread)

    def as_given(self, readings: list[Reading]) -> tuple[list[Reading], Sequence[str]]:
        """For a row's prompt or its pairs. It also gives the keys that are not read."""
        found, unread = [], dict[str, None]()
        for reading in readings:
            if self.redact or not (is_in_order(reading.conversation) and is_in_order(reading.rejected or [])):
                best, other = self.plain(reading.conversation), self.plain(reading.rejected or [])
                unread |= dict.fromkeys([*best.unread, *other.unread])
                left_out = ["opening_reply"] * len(best.opening)
                reading = reading._replace(conversation=best.turns, rejected=other.turns, left_out=left_out)
            found.append(reading)
        return found, list(unread)

    def read(self, conversation: Conversation, of_row: Fields) -> Log:
        """`of_row` has the row's own marks, which are about its last reply."""
        if not of_row and not self.redact and is_in_order(conversation):
            return Log(conversation, {})
        turns, keys, opening, unread, parts = in_order(conversation, self.options)
        turns, parts = self.redact((turns, parts)) if self.redact else (turns, parts)
        log = Log(turns, {index: self._marks(turns[index], keys[index]) for index in keys}, opening, unread, parts)
        for last in log.replies()[-1:] if of_row else ():
            own, row = log.marks.get(last, _UNMARKED), self._marks(log.turns[last], of_row)
            liked = own.liked if row.liked is None else row.liked and own.liked is not False
            log.marks[last] = Marks(liked, own.is_masked, own.edit or row.edit, own.earlier or row.earlier)
        self.note_dislikes(log)
        return log

    def note_dislikes(self, log: Log) -> None:
        for index, marks in _with_disliked_calls(log).items():
            is_unwanted = marks.liked is False or marks.edit
            for reply in (*marks.earlier, *([log.turns[index]] if is_unwanted else [])):
                self.dislikes.add(log.turns[index - 1] if index else None, reply)

    def readings(self, log: Log, kind: str) -> list[Reading]:
        if count := sum(1 + len(each.earlier) for each in log.marks.values() if kind != INSTRUCTIONS or each.edit):
            limits.check_expanded(count * limits.size_of(log.turns), "rated or edited replies")
        if kind == INSTRUCTIONS:
            return self._instructions(log)
        found = [Reading(log.turns, dropped="opening_reply", about=reply) for reply in log.opening]
        for index in log.replies():
            marks = log.marks.get(index, _UNMARKED)
            if kind != FEEDBACK and marks.earlier and marks.liked is None and not self._allows(log, index):
                marks = marks._replace(liked=False)
            found += (_feedback if kind == FEEDBACK else _pairs)(log.turns, index, marks)
        return found or [Reading(log.turns, dropped="empty_reply")]

    def _allows(self, log: Log, index: int) -> bool:
        """Whether no row dislikes a reply, nor one of the messages that it was joined from."""
        asked, parts = log.turns[index - 1] if index else None, (log.parts or {}).get(index, ())
        return all(self.dislikes.allow(asked, each) for each in (log.turns[index], *parts))

    def _instructions(self, log: Log) -> list[Reading]:
        """Each reply is learned once. An edit ends an instruction, since later turns answer the reply as it was."""
        turns, marks = log.turns, _with_disliked_calls(log)
        found, learned, left_out = [], list[int](), ["opening_reply"] * len(log.opening)
        last = -1
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                own, last = marks.get(index, _UNMARKED), index
                if own.edit:
                    found.append(_learning([*turns[:index], own.edit], [*learned, index]))
                    learned = []
                    left_out.append("edited_reply")
                elif own.is_masked:
                    left_out.append("masked_reply")
                elif own.liked or (own.liked is None and self._allows(log, index)):
                    learned.append(index)
                else:
                    left_out.append("disliked_reply")
        if learned and not left_out and last == len(turns) - 1:
            return [Reading(turns)]
        if learned:
            found.append(_learning(turns, learned))
        if not found:
            return [Reading(turns, dropped="unwanted_reply" if last >= 0 else "empty_reply")]
        left_out += ["closing_turn"] * (len(turns) - 1 - last)
        return [Reading(found[0], left_out=left_out), *map(Reading, found[1:])]

    def _marks(self, reply: Message, keys: Fields) -> Marks:
        if _RATINGS.issuperset(keys):  # Nearly all.
            return _ONLY_RATED[self.ratings.liked(keys)]
        weights = [_weight(key, keys[key]) for key in columns.WEIGHTS if key in keys]
        is_masked = 0 in weights or (columns.MASKED in keys and _weight(columns.MASKED, keys[columns.MASKED]) == 1)
        edit = self._reply(keys[columns.EDITED]) if columns.EDITED in keys else None
        given = keys.get(columns.REGENERATED, [])
        texts = given if isinstance(given, list) and not any(map(is_part, given)) else [given]
        if len(texts) > limits.REPLIES:
            raise Unusable("too_many_replies")
        earlier = [each for each in map(self._reply, filter(is_filled, texts)) if _differs(each, edit or reply)]
        return Marks(self.ratings.liked(keys), is_masked, edit if edit and _differs(edit, reply) else None, earlier)

    def _reply(self, value: object) -> Message:
        turns = self.plain(answered([], value, after_a_cue=False)).turns
        if [turn["role"] for turn in turns] != ["assistant"]:
            raise Unusable("malformed_replies")
        return turns[0]


def _feedback(turns: Conversation, index: int, marks: Marks) -> list[Reading]:
    if marks.liked is None:
        return [Reading(turns, dropped="unrated", about=turns[index])]
    return [Reading(turns[: index + 1], label=marks.liked)]


def _pairs(turns: Conversation, index: int, marks: Marks) -> list[Reading]:
    """An edit beats the reply, and either beats those that were regenerated. A disliked reply beats none."""
    reply = turns[index]
    if not marks.edit and (not marks.earlier or marks.liked is False):
        return [Reading(turns, dropped="unwanted_reply" if marks.earlier else "single_reply", about=reply)]
    prompt, losers = turns[:index], [reply, *marks.earlier] if marks.edit else marks.earlier
    return [Reading([*prompt, marks.edit or reply], [*prompt, loser]) for loser in losers]


def _with_disliked_calls(log: Log) -> dict[int, Marks]:
    """A user sees one reply, however many calls led to it. So a dislike covers those that have no rating."""
    if all(index and log.turns[index - 1]["role"] == "user" for index in log.marks):
        return log.marks
    marks, is_disliked = dict(log.marks), False
    for index in reversed(range(len(log.turns))):
        own, role = marks.get(index, _UNMARKED), log.turns[index]["role"]
        is_disliked = role != "user" and (is_disliked or (own.liked is False and not own.edit))
        if is_disliked and role == "assistant" and own.liked is None:
            marks[index] = own._replace(liked=False)
    return marks


def _learning(turns: Conversation, learned: list[int]) -> Conversation:
    """The turns through the last reply that is learned. The other replies among them get a weight of 0."""
    wanted = set(learned)
    return [
        {**turn, "weight": 0} if turn["role"] == "assistant" and index not in wanted else turn
        for index, turn in enumerate(turns[: learned[-1] + 1])
    ]


def is_left_out(column: str, value: object) -> bool:
    """Whether a row's column is another trainer's mark for a row to leave out. Any other value may mean anything."""
    is_mark = column in columns.WEIGHTS or column == columns.MASKED
    return is_mark and _SWITCHES.get(str(value).strip().lower(), number(value)) == (column == columns.MASKED)


def _weight(key: str, value: object) -> float:
    found = _SWITCHES.get(str(value).strip().lower(), number(value))
    if found is None or found not in (0, 1):
        raise Unusable("weighted_turn", f"'{key}' is {shown(value)}")
    return found


def _differs(one: Message, other: Message) -> bool:
    """Many logs fill in the edit of a reply that was left as it was."""
    return (one["content"].strip(), one.get("tool_calls")) != (other["content"].strip(), other.get("tool_calls"))
