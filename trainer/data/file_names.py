"""What a file's name in a folder says about it. A file is taken for data unless its name says otherwise."""

import re
from collections.abc import Collection

_NOT_DATA = re.compile(
    r"makefile|dockerfile|thumbs\.db|(dataset_(infos?|dict)|config)\.json|.*_\$folder\$"
    r"|.*\.(md|markdown|rst|adoc|tex|pdf|html?|docx?|odt|rtf|pptx?|odp|epub|cff|bib|url|lnk"  # Documents,
    r"|png|jpe?g|gif|svg|webp|bmp|tiff?|ico|mp[34]|wav|flac|mov|safetensors|pth?|ckpt"  # media and weights,
    r"|pyc?|ipynb|sh|bat|ps1|r|js|ts|css|sql|ya?ml|toml|ini|cfg|conf|env"  # code and settings,
    r"|lock|pid|dvc|crc|md5|sha\d+|sig|asc"  # locks and checksums,
    r"|tmp|part|partial|crdownload|inprogress|_copying_|draft|swp|bak|orig|old)|.*~",  # unfinished files and backups.
    re.IGNORECASE,
)
_NOTE = re.compile(
    r"(.*[-_. ])?(readme|(un)?licen[cs]es?|copying|copyright|notices?|change(log|s)|authors|contributors|citation"
    r"|requirements|notes|todo|version|(md5|sha\d+|check)sums?)([-_. ].*)?|.*\.(log|out|err)([-.].*)?",
    re.IGNORECASE,
)
_DATA_ENDING = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|xlsx)\b", re.IGNORECASE)

# The words of Hugging Face `datasets`, and our own. Any character but a letter parts two words.
_SET = "(?:[-_ ]?(?:set|split|data|dataset))?"
_TRAIN = "(train|training)"
_HELDOUT = "(test|testing|eval|evaluation|val|valid|validation|dev|h[eo]ld[-_ ]?out)" + _SET
_SHARD = r"[-_. ]?(?:\d+[-_]of[-_]\d+[^./]*|\d\d?\d?|0\d+)"  # Short, or padded with zeros. A date is neither.
_WITHIN = r"(?<![^\W\d_]){}(?![^\W\d_])"
_ALONE = rf"(?:^|/)(?:split=)?{{}}(?:{_SHARD})?(?:\.[a-z][^/]*)?(?=/|$)"


def is_hidden(name: str) -> bool:
    """Also the `_SUCCESS` and `_temporary` of data tools, and Excel's mark on an open workbook."""
    return name == "lost+found" or (name.startswith((".", "_", "~$")) and name not in (".", ".."))


def is_not_data(name: str) -> bool:
    return bool(_NOT_DATA.fullmatch(name))


def is_note(name: str) -> bool:
    """A README, a licence or a log. Feedback may have such a name too, so the content decides."""
    return bool(_NOTE.fullmatch(name)) and not _DATA_ENDING.search(name)


def heldout_splits(paths: Collection[str], pattern: str) -> set[str]:
    """Each path starts below the source's folder. A word that the user spelt out in a glob was chosen on purpose."""
    chosen = _words(_WITHIN, _HELDOUT, pattern)
    named = {path for path in paths if _words(_WITHIN, _HELDOUT, path) - chosen}
    alone = {path for path in named if _words(_ALONE, _HELDOUT, path) - chosen}
    trained = {path for path in paths if _words(_ALONE, _TRAIN, path)}
    # Within a longer name, as in `ab-test.jsonl`, the word means a split only beside a training split.
    if trained or any(_words(_WITHIN, _TRAIN + _SET, path) for path in paths if path not in named):
        return alone | (named - trained)
    return alone


def _words(form: str, words: str, text: str) -> set[str]:
    return set(re.findall(form.format(words), text.lower()))
