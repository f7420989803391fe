"""Teaches a small chat model to call tools with `rlhf sft`, and counts its valid calls under plain transformers.

    python benchmarks/tool_calls.py FOLDER

The data is the conversations with tools among LLaMA-Factory's Glaive sample, from $RLHF_TEST_ASSETS. They are few, so
they are split in two by their tools, and a model is tuned on each half and asked the other half's prompts. A call is
valid if it is JSON between the template's tags, names an offered tool, and has arguments that fit the tool's schema.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = "data/llama-factory/glaive_toolcall_en_demo.head50.json"
TEMPLATE = Path(__file__).parents[1] / "examples" / "chatml_tools.jinja"  # The model's own has no place for tools.
SETTINGS = {"lr": 1e-4, "batch_size": 2, "heldout_fraction": 0, "precision": "fp32", "save_interval": 0}
MEASURES = ("valid", "right tool", "same arguments")
_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_AT_ONCE = 10

Row = dict[str, Any]


class Question(NamedTuple):
    messages: list[Row]
    tools: list[Row]
    call: Row


def halves(rows: list[Row]) -> list[list[Row]]:
    """No tool's name is in both."""
    groups: list[tuple[set[str], list[Row]]] = []
    for row in rows:
        names = {tool["name"] for tool in json.loads(row["tools"])}
        joined = [group for group in groups if group[0] & names]
        groups = [group for group in groups if group not in joined]
        groups.append((names.union(*(each for each, _ in joined)), [row, *(x for _, each in joined for x in each)]))
    parts: list[list[Row]] = [[], []]
    for _, group in sorted(groups, key=lambda group: -len(group[1])):
        min(parts, key=len).extend(group)
    return parts


def questions(rows: list[Row]) -> list[Question]:
    """Each prompt that the data answers with a call."""
    found = []
    for row in rows:
        tools, messages = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])], []
        for turn in row["conversations"]:
            if turn["from"] == "function_call":
                found.append(Question(list(messages), tools, call := json.loads(turn["value"])))
                messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": call}]})
            else:
                messages.append({"role": _ROLES[turn["from"]], "content": turn["value"]})
    return found


def marks(question: Question, reply: str) -> list[str]:
    """Those of the MEASURES that the reply meets."""
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in question.tools}
    try:
        [text] = re.findall(r"<tool_call>(.*?)</tool_call>", reply, re.DOTALL)
        call = json.loads(text)
        schema = {"type": "object", "additionalProperties": False} | schemas[call["name"]]
        jsonschema.validate(call["arguments"], schema)
    except (ValueError, KeyError, TypeError, jsonschema.ValidationError):
        return []
    return list(MEASURES[: 1 + (call["name"] == question.call["name"]) + (call == question.call)])


@torch.no_grad()
def measure(model_name: str, asked: list[Question], new_tokens: int, template: str | None = None) -> Counter[str]:
    """Decodes greedily. Without `template`, the model's folder gives it."""
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    options = {"chat_template": template, "add_generation_prompt": True, "tokenize": False}
    prompts = [(tokenizer.apply_chat_template(each.messages, each.tools, **options), each) for each in asked]
    prompts.sort(key=lambda each: len(each[0]))
    met = Counter[str]()
    for start in range(0, len(prompts), _AT_ONCE):
        texts, part = zip(*prompts[start : start + _AT_ONCE], strict=True)
        batch = tokenizer(list(texts), padding=True, add_special_tokens=False, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=new_tokens, do_sample=False)[:, batch.input_ids.shape[1] :]
        replies = tokenizer.batch_decode(ids, skip_special_tokens=True)
        met.update(mark for question, reply in zip(part, replies, strict=True) for mark in marks(question, reply))
        print(f"  {part[0].messages[-1]['content'][:70]!r} -> {replies[0][:160]!r}", flush=True)
    return met


def tune(rows: list[Row], folder: Path, model: str, epochs: int) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "rows.json").write_text(json.dumps(rows))
    values = SETTINGS | {"model": model, "data": folder / "rows.json", "chat_template": TEMPLATE, "epochs": epochs}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    subprocess.run(
        [sys.executable, "-m", "kfp_rlhf.pipelines", "sft", f"--output={folder / 'sft'}", *flags], check=True
    )
    return str(folder / "sft" / "model")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--rows", type=int, help="Use only the first so many conversations with tools.")
    parser.add_argument("--max-new-tokens", type=int, default=96)
    options, started = parser.parse_args(), time.monotonic()
    rows = json.loads(Path(os.environ.get("RLHF_TEST_ASSETS", "../shared"), DATA).read_text())
    parts = halves([row for row in rows if json.loads(row["tools"])][: options.rows])

    print("Before:", flush=True)
    everything = questions(parts[0] + parts[1])
    before, after = measure(options.model, everything, options.max_new_tokens, TEMPLATE.read_text()), Counter[str]()
    for number, (trained, heldout) in enumerate((parts, parts[::-1]), 1):
        tuned = tune(trained, options.folder / f"half-{number}", options.model, options.epochs)
        print(f"After {len(trained)} conversations:", flush=True)
        after += measure(tuned, questions(heldout), options.max_new_tokens)

    print(f"\n| Calls for {len(everything)} held-out prompts | Before | After |\n|---|---|---|")
    for name in MEASURES:
        print(f"| {name} |", *(f"{met[name]} ({met[name] / len(everything):.0%}) |" for met in (before, after)))
    print(f"\n{time.monotonic() - started:.0f} seconds on {torch.get_num_threads()} threads.")
    return int(after["valid"] <= before["valid"])


if __name__ == "__main__":
    sys.exit(main())
