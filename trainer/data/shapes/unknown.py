"""What to tell the user about a row in no known shape: the columns found, and the mapping to write."""

from kfp_rlhf.trainer.config.columns import KNOWN, LEADS, as_flags
from kfp_rlhf.trainer.data.records import Fields
from kfp_rlhf.trainer.data.shapes.dialects import recognise, richest_kind
from kfp_rlhf.trainer.errors import InputError

_SHOWN = 100
_REPLY_NAMES = {"prompts": (), "instructions": ("completion",), "preferences": ("chosen", "rejected")}


def unknown_shape(place: str, fields: Fields, kind: str | None) -> InputError:
    found = ", ".join(f"{name!r:.60}" for name in list(fields)[:_SHOWN]) or "none"
    found += f" and {len(fields) - _SHOWN:,} more" if len(fields) > _SHOWN else ""
    held = richest_kind(fields)
    needed = [] if fields.keys() & LEADS else ["prompt"]
    if not recognise({"prompt": "?"} | fields, kind or "prompts"):
        needed += [name for name in _REPLY_NAMES[kind or "prompts"] if name not in fields]
    spare = [name for name in fields if name not in KNOWN]
    guesses = spare if len(spare) == len(needed) else ["COLUMN"] * len(needed)
    return InputError(
        f"{place}: this is no known shape of {kind or 'data'}{f', though it can be read as {held}' if held else ''}. "
        f"Columns found: {found}. Tell `rlhf prepare` which is which, as in "
        f"{as_flags(*map('{}={}'.format, needed, guesses))}, or set `prepare.columns` in a recipe."
        + (
            " For two replies and a verdict, map response_a, response_b and winner. For a list, map ranked, or "
            "responses and scores. For one scored reply to a row, map completion and score."
            if kind == "preferences"
            else ""
        )
    )
