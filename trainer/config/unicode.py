"""Unicode's normal form, in a time that is linear in the text."""

import functools
import re
import unicodedata

_LONGEST_RUN = 256
_JOINER = "\N{COMBINING GRAPHEME JOINER}"


def nfkc(text: str) -> str:
    """Python sorts a run of combining marks in quadratic time. So a long run is cut, as stream-safe text is."""
    if len(text) > 4 * _LONGEST_RUN and not text.isascii():
        text = _long_runs().sub(_cut, text)
    return unicodedata.normalize("NFKC", text)


def _cut(run: re.Match[str]) -> str:
    marks = run[0]
    return _JOINER.join(marks[start : start + _LONGEST_RUN] for start in range(0, len(marks), _LONGEST_RUN))


@functools.cache
def _long_runs() -> re.Pattern[str]:
    """The rare scripts above U+FFFF are taken whole, since a class with many ranges there is slow."""
    letters = map(chr, range(0x300, 0x10000))
    marks = "".join(each for each in letters if unicodedata.combining(unicodedata.normalize("NFKD", each)[0]))
    mark = f"[{marks}\U00010000-\U0001efff]"
    return re.compile(f"{mark}(?<!{mark}.){mark}{{{_LONGEST_RUN},}}+")
