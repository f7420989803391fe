"""Turns labelled film reviews into the data of the `sentiment` recipe.

    python examples/sentiment_data.py train.tsv.gz dev.tsv --test test.tsv --output sentiment-data

Each file has the columns `Sentiment` (Positive or Negative) and `Text`. A pair is the openings of a positive and a
negative review, with no prompt. A prompt is a review's first few tokens. A rated reply is the rest of its opening,
and is liked if the review is positive.

`test_prompts.jsonl` has the distinct prompts of the test file that are in neither of the others.
"""

import argparse
import csv
import gzip
import json
import random
from pathlib import Path

from transformers import AutoTokenizer

OPENING_TOKENS = 48
PROMPT_TOKENS = 6


def read_reviews(path: Path) -> list[tuple[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [(row["Sentiment"], " ".join(row["Text"].replace("<br />", " ").split())) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("heldout", type=Path)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--tokenizer", default="distilbert/distilgpt2")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)

    def opening(text: str, tokens: int) -> str:
        ids = tokenizer(text, add_special_tokens=False, truncation=True, max_length=tokens).input_ids
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def write(name: str, rows: list[dict]) -> None:
        target = arguments.output / f"{name}.jsonl"
        target.write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{target}: {len(rows)} rows")

    arguments.output.mkdir(parents=True, exist_ok=True)
    seen = set()
    for prefix, path in (("", arguments.train), ("heldout_", arguments.heldout)):
        reviews = read_reviews(path)
        positive, negative = (
            [opening(text, OPENING_TOKENS) for label, text in reviews if label == wanted]
            for wanted in ("Positive", "Negative")
        )
        # Neighbours in the file are rewrites of one review, whose openings are often the same text.
        random.Random(0).shuffle(negative)
        starts = [(opening(text, PROMPT_TOKENS), opening(text, OPENING_TOKENS), label) for label, text in reviews]
        files = {
            "preferences": [
                {"prompt": "", "chosen": good, "rejected": bad} for good, bad in zip(positive, negative, strict=False)
            ],
            "feedback": [
                {"prompt": prompt, "completion": text.removeprefix(prompt), "label": label == "Positive"}
                for prompt, text, label in starts
            ],
            "prompts": [{"prompt": prompt} for prompt, _, _ in starts],
        }
        for kind, rows in files.items():
            write(prefix + kind, rows)
        seen |= {prompt.casefold() for prompt, _, _ in starts}
    if arguments.test:
        prompts = dict.fromkeys(opening(text, PROMPT_TOKENS) for _, text in read_reviews(arguments.test))
        write("test_prompts", [{"prompt": prompt} for prompt in prompts if prompt.casefold() not in seen])


if __name__ == "__main__":
    main()
