"""Writes the built-in data sets: `python examples/make_builtin_data.py`.

The quickstart is the help desk of an invented bicycle hire. A language model wrote the facts, the questions and the
rule for which reply is better, so the preferences are model-labelled. This script only combines them, with a seed.
"""

import itertools
import json
import random
import string
from collections.abc import Iterable
from pathlib import Path

import yaml

FOLDER = Path(__file__).parents[1] / "trainer" / "data" / "builtin"

FACTS = yaml.safe_load((Path(__file__).parent / "data" / "quickstart_questions.yaml").read_text())
GREETINGS = ["", "", "", "Hi! ", "Hello. ", "Quick question: ", "Good morning. ", "Sorry to bother you. "]
OPENINGS = ["Happy to help!", "Thanks for asking!", "Good question!"]
CLOSINGS = ["Enjoy your ride!", "See you soon!"]
BRUSH_OFFS = ["No idea.", "Read the website.", "Not my job.", "Ask someone else."]
EXCUSES = [
    " I have far too much to do today to look that up for you.",
    " People keep asking me these things all day long.",
]


def quickstart() -> dict[str, list[dict[str, str]]]:
    """The desk's logs are of mixed quality, so SFT learns the bad replies too. Preferences tell them apart."""
    draw = random.Random(0)
    asked = [(draw.choice(GREETINGS) + question, fact) for fact, ways in FACTS.items() for question in ways]
    draw.shuffle(asked)

    def friendly(fact: str) -> str:
        return f"{draw.choice(OPENINGS)} {fact} {draw.choice(CLOSINGS)}"

    instructions, preferences = [], []
    for prompt, fact in asked:
        [logged] = draw.choices([friendly(fact), fact, draw.choice(BRUSH_OFFS)], weights=[4, 4, 2])
        instructions.append({"prompt": prompt, "completion": logged})
        wrong = draw.choice([other for other in FACTS if other != fact])
        good, rude = draw.choice([fact, friendly(fact)]), draw.choice(BRUSH_OFFS)
        # Friendly and right is best. Right and bare still beats a wrong answer, or none, however long that is.
        ranked = [(friendly(fact), fact), (friendly(fact), friendly(wrong)), (fact, friendly(wrong))]
        for chosen, rejected in draw.sample([*ranked, (good, rude), (fact, rude + draw.choice(EXCUSES))], 2):
            preferences.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return {"instructions": instructions, "preferences": preferences}


def smoke() -> dict[str, list[dict[str, str]]]:
    """Three replies, of which one is always preferred: little enough for a tiny model to learn."""
    kinds = "red big old new hot wet dry low shy fat tan odd raw icy fun top"
    things = "cup hat pen box car bed map key bag jar rug fan toy net pot van"
    prompts = [f"A {kind} {thing}?" for kind, thing in itertools.product(kinds.split(), things.split())]
    replies = random.Random(0).choices(["yes", "no", "nope"], weights=[2, 1, 1], k=len(prompts))
    return {
        "instructions": [{"prompt": p, "completion": reply} for p, reply in zip(prompts, replies, strict=True)],
        "preferences": [
            {"prompt": p, "chosen": "yes", "rejected": ["no", "nope"][i % 2]} for i, p in enumerate(prompts)
        ],
    }


def noise() -> dict[str, list[dict[str, str]]]:
    """Random characters, which the built-in models read as random tokens: there is nothing in them to learn."""
    draw = random.Random(0)

    def text() -> str:
        return "".join(draw.choices(string.ascii_letters + string.digits, k=32))

    return {"instructions": [{"prompt": text(), "completion": text()} for _ in range(100)]}


def write(folder: Path = FOLDER) -> None:
    for recipe in (quickstart, smoke, noise):
        (folder / recipe.__name__).mkdir(parents=True, exist_ok=True)
        for kind, rows in recipe().items():
            (folder / recipe.__name__ / f"{kind}.jsonl").write_text(_json_lines(rows))


def _json_lines(rows: Iterable[object]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


if __name__ == "__main__":
    write()
