"""What a rating says of its reply: True for liked, False for disliked, and None for neither."""

import re
from collections import defaultdict
from collections.abc import Sequence

from kfp_rlhf.trainer.config import ReadOptions, as_flags, column_name, columns
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.data.shapes.values import TRANSFORM, Unclear, is_filled, number, shown

_LIKED = "true yes up thumbsup thumbup upvote like liked good positive helpful desirable \N{THUMBS UP SIGN}"
_DISLIKED = (
    "false no down thumbsdown thumbdown downvote dislike disliked bad negative unhelpful nothelpful undesirable "
    "\N{THUMBS DOWN SIGN}"
)
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(_LIKED.split(), True),
    **dict.fromkeys(_DISLIKED.split(), False),
    **dict.fromkeys(("none", "null", "n/a", "nan", "neutral", "unrated"), None),
}
_NO_PART_OF_A_WORD = re.compile("[_\ufe0f\U0001f3fb-\U0001f3ff]")  # Or of an emoji, whose skin tone may vary.
_INNER = ("rating", "value", "score", *columns.VOTES)  # Where an object such as {"rating": "like", "text": …} has it.
_PLAIN = {-1.0, 0.0, 1.0}


class NeedsScale(Exception):
    """A rating of 0 is a dislike, unless the scale turns out to have -1. Its row must wait for all the others."""


def is_vote(value: object) -> bool:
    """Whether a rating is a word such as `down`, or an object, and so no score to compare with others."""
    return isinstance(value, dict) or _word(value) in _WORDS


def is_plain_dislike(key: str, value: object) -> bool:
    """Whether a column dislikes something, on any scale."""
    if key in columns.DOWNVOTES:
        return _WORDS.get(_word(value)) or (number(value) or 0) > 0
    return key in (*columns.VOTES, columns.RATING) and (_WORDS.get(_word(value)) is False or number(value) == -1)


class Ratings:
    """The ratings of one setting's rows. It remembers enough of each key's numbers to tell its scale."""

    def __init__(self, options: ReadOptions) -> None:
        self.liked_from, self.disliked_to = options.liked_from, options.disliked_to
        self.is_complete = False  # Whether every row has been seen.
        self.source = 0  # The group of the source whose row is being read.
        self._signed: dict[str, set[int]] = defaultdict(set)  # For each key, the sources in which it is ever -1.
        self._not_plain: set[str] = set()
        self._top: dict[str, float] = defaultdict(lambda: float("-inf"))

    def liked(self, marks: Fields) -> bool | None:
        """Of a row's or a message's filled keys. One dislike outweighs the others."""
        if len(marks) == 1 and (key := next(iter(marks))) in columns.VOTES:  # Nearly all.
            return self._liked(key, marks[key])
        keys = [key for key in marks if key in columns.VOTES or key == columns.RATING]
        if not marks.keys().isdisjoint(columns.DOWNVOTES):  # Beside it, an upvote that is false says nothing.
            keys = [key for key in keys if key not in columns.UPVOTES or self._liked(key, marks[key])]
        found = {self._liked(key, marks[key]) for key in keys or marks.keys() & ("score", "reward")} - {None}
        return all(found) if found else None

    def note(self, key: str, value: float) -> None:
        self._top[key] = max(self._top[key], value)
        if value == -1:
            self._signed[key].add(self.source)
        elif value not in _PLAIN:
            self._not_plain.add(key)

    def is_good_enough(self, key: str, value: float, beats_another: bool) -> bool:
        """Whether the best of the scored replies to a prompt is one to imitate. All scores must have been noted."""
        if key == "rank":
            return True
        if self.liked_from is not None or key not in self._not_plain:
            return self._liked(key, value) is not False
        # A model's scores are there to be compared. A person's rating of 2 out of 5 is a dislike, even if it beats a 1.
        if value == self._top[key] or (beats_another and key != columns.RATING):
            return True
        raise _no_plain_meaning(key, value)

    def is_disliked(self, key: str, value: float) -> bool:
        """Of a score that is there to be compared, and so need not say. All scores must have been noted."""
        if key == "rank" or (self.liked_from is None and key in self._not_plain):
            return False
        if self.liked_from is None:
            return value < 0 or (value == 0 and self.source not in self._signed[key])
        return self._of_number(key, value) is False

    def dislikes_best(self, scores: Sequence[float]) -> bool:
        """The same of the first of one row's scores."""
        if self.liked_from is not None:
            return self._of_number(columns.RATING, scores[0]) is False
        return set(scores) in ({-1}, {0})

    def _liked(self, key: str, value: object) -> bool | None:
        if isinstance(value, dict) and (inner := [name for name in _INNER if name in value]):
            value = value[inner[0]]
        if not is_filled(value):
            return None
        if (word := _word(value)) in _WORDS:
            liked = _WORDS[word]
        elif (found := number(value)) is None:
            raise Unclear(
                f"'{key}' is {shown(value)}, which says neither liked nor disliked. If it is no rating, leave it out "
                f"with {as_flags(f'ignore={key}')}. If it is one, {TRANSFORM}"
            )
        elif key in columns.UPVOTES or key in columns.DOWNVOTES:  # It may count votes.
            liked = found > 0
        else:
            liked = self._of_number(key, found)
        return (False if liked else None) if key in columns.DOWNVOTES else liked

    def _of_number(self, key: str, value: float) -> bool | None:
        if self.liked_from is not None and key in columns.SCORES:
            is_neither = self.disliked_to is not None and self.disliked_to < value < self.liked_from
            return None if is_neither else value >= self.liked_from
        if value not in _PLAIN:
            raise _no_plain_meaning(key, value)
        self.note(key, value)
        if value or key in columns.LABELS:
            return value > 0
        if self.source in self._signed[key]:
            return None
        if not self.is_complete:
            raise NeedsScale
        if self._signed[key]:
            raise Unclear(
                f"'{key}' is 0, which is no rating in another source, where it is also -1. Here it may be a dislike. "
                "If it is, add `--liked-from 1`. If it is no rating, give the sources as one folder or glob."
            )
        return False


def _word(value: object) -> str:
    if type(value) is str and value in _WORDS:
        return value
    return _NO_PART_OF_A_WORD.sub("", column_name(str(value))) if isinstance(value, str | bool) else ""


def _no_plain_meaning(key: str, value: float) -> Unclear:
    as_rating = "" if key in columns.SCORES else f"Read it as a rating with {as_flags(f'rating={key}')}. "
    return Unclear(
        f"'{key}' is {value:g}, and its scale does not show whether that reply was liked. {as_rating}Give the lowest "
        "value of a liked reply with `--liked-from`, or `prepare.liked_from` in a recipe. If it is no rating, leave it "
        f"out with {as_flags(f'ignore={key}')}."
    )
