"""Results, on standard output."""

import re
import sys
import textwrap
from collections.abc import Sequence

from kfp_rlhf.components.summary import headline
from kfp_rlhf.trainer.store.artifact import SAMPLES, Artifact
from kfp_rlhf.trainer.store.jsonfiles import to_json

_SAMPLES_SHOWN = 4


def print_json(result: object) -> None:
    print(to_json(result, indent=2))


def printable(text: str) -> str:
    """Users' and models' text, without the control characters that a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", text)


def print_results(results: Sequence[tuple[Artifact, bool]]) -> None:
    """Sample replies if there are any, and then a line for each artifact and whether it was reused."""
    for artifact, _ in results:
        if artifact.files(SAMPLES):
            _print_samples(artifact)
    for artifact, reused in results:
        stage, metrics = artifact.manifest.stage, artifact.metrics
        took = "reused" if reused else f"{metrics['seconds']:.0f} s"
        print(f"{stage:<9}{took:>7}  {headline(stage, metrics)}")


def _print_samples(artifact: Artifact) -> None:
    from rich import box, console, table, text

    def cell(words: str) -> text.Text:
        return text.Text(textwrap.shorten(printable(words), 200, placeholder=" ..."))

    replies = table.Table("Prompt", "Before (baseline)", "After (candidate)", box=box.ROUNDED, show_lines=True)
    rows = artifact.rows(SAMPLES)
    for row in rows[:: max(1, len(rows) // _SAMPLES_SHOWN)][:_SAMPLES_SHOWN]:
        replies.add_row(cell(row["prompt"][-1]["content"]), cell(row["baseline"]), cell(row["candidate"]))
    console.Console(width=None if sys.stdout.isatty() else 120).print(replies)
