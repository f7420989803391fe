"""What a file's name in a folder says about it. A file is taken for data unless its name says otherwise."""

import re

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|authors|citation|requirements|(md5|sha\d+|check)sums?)(\.txt)?"
    r"|makefile|dockerfile|thumbs\.db|(dataset_(infos?|dict)|config)\.json|.*_\$folder\$"
    r"|.*\.(md|rst|pdf|cff|bib|png|jpe?g|gif|svg"  # Documents,
    r"|pyc?|ipynb|sh|toml|ini|cfg|lock|dvc|crc|md5|sha\d+|sig"  # code and checksums,
    r"|tmp|part|partial|crdownload|inprogress|_copying_|draft|swp|bak|orig|old)|.*~",  # unfinished files and backups.
    re.IGNORECASE,
)
# The words of Hugging Face `datasets`, and our own.
_TRAIN = {"train", "training"}
_HELDOUT = {"test", "testing", "eval", "evaluation", "validation", "valid", "val", "dev", "heldout", "holdout"}


def is_hidden(name: str) -> bool:
    """Also the `_SUCCESS` and `_temporary` of data tools, and Excel's mark on an open workbook."""
    return name == "lost+found" or (name.startswith((".", "_", "~$")) and name not in (".", ".."))


def is_not_data(name: str) -> bool:
    return bool(_NOT_DATA.fullmatch(name))


def is_test_split(path: str, pattern: str) -> bool:
    """`path` starts below the source's folder. A word that the user spelt out in a glob was chosen on purpose."""
    heldout = _HELDOUT - _words(pattern)
    # A name that is only a split's, such as `train` or `test-00000-of-00002.parquet`, outweighs a word in a longer one.
    stems = (_words(part.partition(".")[0]) - {"of"} for part in path.split("/"))
    plain = {word for words in stems if len(words) == 1 for word in words}
    return bool(plain & heldout or (not plain & _TRAIN and _words(path) & heldout))


def _words(text: str) -> set[str]:
    return set(re.split(r"[-._ 0-9/*?]+", text.lower())) - {""}
