"""Writes the built-in data sets: `python examples/make_builtin_data.py`.

The quickstart is the help desk of an invented bicycle hire. A language model wrote the facts, the questions and the
rule for which reply is better, so the preferences are model-labelled. This script only combines them, with a seed.
"""

import json
import random
import string
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "trainer" / "data" / "builtin"

# An answer, and the ways to ask for it.
FACTS = {
    "A day of riding costs 9 euros.": [
        "How much does it cost to hire a bike?", "What is the price for one day?", "What do you charge for a bike?",
        "How expensive is a day of riding?", "What are your prices?", "How much will I pay for a day?",
    ],
    "We are open every day from 8 to 20.": [
        "When are you open?", "What are your opening hours?", "What time do you close?",
        "Are you open on Sundays?", "How early do you open?", "Are you open in the evening?",
    ],
    "You will find us at Pier 4, beside the ferry.": [
        "Where is your shop?", "What is your address?", "Where do I pick up the bike?",
        "How do I find you?", "Where are you located?", "Where is the shop, exactly?",
    ],
    "A helmet comes free with every bike.": [
        "Do you have helmets?", "Is a helmet included?", "Do I need to bring a helmet?",
        "Can I borrow a helmet?", "Do helmets cost extra?", "Will I get a helmet?",
    ],
    "Call us, and we will fix a flat tyre for free.": [
        "What if I get a flat tyre?", "My tyre is flat, what now?", "Who repairs a puncture?",
        "What do I do about a puncture?", "Can you fix a flat tyre?", "The tyre has lost its air, what should I do?",
    ],
    "You can cancel for free until the day before.": [
        "Can I cancel my booking?", "Is there a fee for cancelling?", "How late can I cancel?",
        "What if I need to cancel?", "Do I get a refund if I cancel?", "How do cancellations work?",
    ],
    "We take cards and cash.": [
        "Can I pay by card?", "Do you take cash?", "How can I pay?",
        "Which ways to pay do you accept?", "Is a credit card fine?", "Do you accept cards?",
    ],
    "We have small bikes and child seats for all ages.": [
        "Do you have bikes for children?", "Can my daughter ride too?", "Do you have child seats?",
        "Can I bring my kids?", "Is there a bike for a small child?", "What do you have for kids?",
    ],
    "Electric bikes go about 60 km on one charge.": [
        "Do you have electric bikes?", "How far does an e-bike go?", "How long does the battery last?",
        "Can I hire an e-bike?", "What is the range of your electric bikes?", "Will the battery last all day?",
    ],
    "Every bike has a lock under the saddle.": [
        "Does the bike come with a lock?", "Where is the lock?", "How do I lock the bike?",
        "Should I bring my own lock?", "Is a lock included?", "How do I keep the bike from being stolen?",
    ],
}  # fmt: skip
GREETINGS = [
    "",
    "Hi! ",
    "Hello. ",
    "Quick question: ",
    "Good morning. ",
    "Sorry to bother you. ",
    "Hey, ",
    "One thing: ",
]
OPENINGS = ["Happy to help!", "Thanks for asking!", "Good question!"]
CLOSINGS = ["Enjoy your ride!", "See you soon!"]
BRUSH_OFFS = ["No idea.", "Read the website.", "Not my job.", "Ask someone else."]


def quickstart() -> dict[str, list[dict[str, str]]]:
    """The desk's logs are of mixed quality, so SFT learns the bad replies too. Preferences tell them apart."""
    draw = random.Random(0)
    asked = [(hello + question, fact) for fact, ways in FACTS.items() for question in ways for hello in GREETINGS]
    draw.shuffle(asked)

    def friendly(fact: str) -> str:
        return f"{draw.choice(OPENINGS)} {fact} {draw.choice(CLOSINGS)}"

    instructions, preferences = [], []
    for prompt, fact in asked:
        [logged] = draw.choices([friendly(fact), fact, draw.choice(BRUSH_OFFS)], weights=[4, 4, 2])
        instructions.append({"prompt": prompt, "completion": logged})
        wrong = draw.choice([other for other in FACTS if other != fact])
        # Friendly and right is best. Right and bare still beats a wrong answer, or none.
        ranked = [(friendly(fact), fact), (friendly(fact), friendly(wrong)), (fact, friendly(wrong))]
        chosen, rejected = draw.choice([*ranked, (draw.choice([fact, friendly(fact)]), draw.choice(BRUSH_OFFS))])
        preferences.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return {"instructions": instructions, "preferences": preferences}


def smoke() -> dict[str, list[dict[str, str]]]:
    """Two replies in equal parts, of which one is always preferred: little enough for a tiny model to learn."""
    prompts = [f"Is {number} ok?" for number in range(200)]
    return {
        "instructions": [{"prompt": prompt, "completion": ["yes", "no"][i % 2]} for i, prompt in enumerate(prompts)],
        "preferences": [{"prompt": prompt, "chosen": "yes", "rejected": "no"} for prompt in prompts],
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
