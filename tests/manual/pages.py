"""Reading the manual as a Markdown renderer and a shell would."""

import functools
import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

from kfp_rlhf.pipelines.cli import build_app

ROOT = Path(__file__).parents[2]
DOCS, EXAMPLES = ROOT / "docs", ROOT / "examples"
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "tests/README.md")]
PAGES += sorted(DOCS.glob("*.md"))


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline(page, *kinds):
    return [child for token in tokens(page) for child in token.children or () if child.type in kinds]


def blocks(page, *languages):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info in languages]


def commands(script):
    """The arguments of each line that runs `rlhf`, after a prompt or in a comment too."""
    lines = re.findall(r"^(?:\$ |#? +)?(?:\.venv/bin/)?rlhf (.*)", script.replace("\\\n", " "), re.MULTILINE)
    return [shlex.split(line.partition(" | ")[0], comments=True) for line in lines]


def commands_of(page):
    return commands("".join(blocks(page, "sh", "console")))


def anchors(page):
    """As GitHub makes them of the headings."""
    titles = [tokens(page)[at + 1].content for at, token in enumerate(tokens(page)) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@functools.cache
def flags_of(*command):
    chosen = functools.reduce(lambda parent, name: parent[name], command, build_app())
    return {name for argument in chosen.assemble_argument_collection() for name in argument.names}


def parse(arguments):
    """The values that the command would get."""
    return build_app().parse_args(arguments, exit_on_error=False, print_error=False)[1].arguments
