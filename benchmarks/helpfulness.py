"""Measures the `hh-helpful` recipe with a judge that shares no data with it, and compares DPO, KTO and PPO.

    python benchmarks/helpfulness.py helpful-base-test.jsonl.gz helpful-rejection-sampled-test.jsonl.gz --output out

The recipe gets the first rows of the first file. The judge is a reward model that starts from another model, and learns
from the rest and from the first rows of the second file. The prompts are those that the judge held out, less any that
the recipe was given. All three methods start from the recipe's `sft`, and PPO's time includes its reward model's.

Length is controlled as in AlpacaEval 2: the wins are regressed on the difference in length, and read where that is
zero. Its interval is a bootstrap over the prompts. Everything is kept under the output, and is reused.
"""

import argparse
import gzip
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet

from kfp_rlhf.components import run_stage
from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.evaluation.statistics import wilson_interval

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES_ROWS, JUDGES_FURTHER_ROWS = 900, 1000
JUDGE = {"model": INSTRUCT, "max_length": 256, "freeze_layer_ratio": 0.75, "lr": 1e-4, "eval_interval": 0}
# Their steps are set to take about as long as the recipe's DPO.
KTO = {"max_length": 224, "lr": 3e-5, "max_steps": 36}
PPO = {"max_length": 224, "lr": 3e-5, "max_new_tokens": 96, "rollout_size": 32, "ppo_epochs": 1, "max_steps": 8}
SAMPLING = ("--max-length=256", "--max-new-tokens=128", "--temperature=0.7")
_RESAMPLES = 2000


def rlhf(*arguments: object) -> Any:
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "kfp_rlhf.pipelines", *map(str, arguments), "--json"])
    )


def write(path: Path, rows: list[Any]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path: Path) -> list[Any]:
    with gzip.open(path, "rt") as file:
        return [json.loads(line) for line in file]


def train_policies(rows: Path, judge: Artifact, folder: Path) -> dict[str, Artifact]:
    data = (f"--set=data.{kind}={rows}" for kind in ("instructions", "preferences"))
    stages = rlhf("run", "hh-helpful", "--root", folder / "root", *data, f"--set=evaluate.judge={judge.uri}")["stages"]
    made = {name: Artifact.open(stages[name]["uri"]) for name in ("prepare", "sft", "dpo", "reward")}
    start = {"model": made["sft"], "data": made["prepare"]}
    made["kto"] = run_stage("kto", **start | {"data": rows}, **KTO, output=folder / "kto")
    made["ppo"] = run_stage("ppo", **start, reward_model=made["reward"], **PPO, output=folder / "ppo")
    return made


def unseen_prompts(judges_data: Artifact, recipes_rows: list[Any]) -> list[Any]:
    given = "".join(row["chosen"] for row in recipes_rows)
    rows = pyarrow.parquet.read_table(judges_data.fetch("prompts/") / "heldout.parquet", columns=["prompt"]).to_pylist()
    by_question = {row["prompt"][0]["content"]: row for row in rows}  # One prompt of each conversation.
    return [row for question, row in by_question.items() if f"Human: {question}\n\nAssistant:" not in given]


def judged_replies(name: str, model: str, prompts: Path, judge: Artifact) -> list[Any]:
    """A reply that the judge cannot read, such as an empty one, has the lowest score."""
    kept = prompts.with_name(f"replies-{name}.json")
    if not kept.exists():
        rows = rlhf("generate", "--model", model, "--prompts", prompts, *SAMPLING)["rows"]
        chats = [{"messages": [*row["prompt"], {"role": "assistant", "content": row["reply"]}]} for row in rows]
        chats_file = write(prompts.with_name(f"chats-{name}.jsonl"), chats)
        scores = rlhf("score", "--model", judge.uri, "--data", chats_file, "--max-length=256")["rows"]
        kept.write_text(
            json.dumps([row | {"score": x.get("score", -1e9)} for row, x in zip(rows, scores, strict=True)])
        )
    return json.loads(kept.read_text())


def at_equal_length(wins: np.ndarray, longer: np.ndarray) -> float:
    """A logistic regression by Newton's method, read at a difference of zero."""
    features, weights = np.stack([np.ones_like(longer), np.tanh(longer / longer.std())], axis=1), np.zeros(2)
    for _ in range(25):
        chance = 1 / (1 + np.exp(-features @ weights))
        weights += np.linalg.solve(features.T * (chance * (1 - chance)) @ features, features.T @ (wins - chance))
    return float(1 / (1 + np.exp(-weights[0])))


def compare(ours: list[Any], theirs: list[Any]) -> str:
    margin, longer = (
        np.array([a[key] - b[key] for a, b in zip(ours, theirs, strict=True)], float) for key in ("score", "tokens")
    )
    same = np.array([a["reply"] == b["reply"] for a, b in zip(ours, theirs, strict=True)])
    wins = np.where(same, 0.5, (np.sign(margin) + 1) / 2)
    resamples = np.random.default_rng(0).integers(len(wins), size=(_RESAMPLES, len(wins)))
    raw = (wins.mean(), *wilson_interval(wins.mean(), len(wins)))
    spread = np.quantile([at_equal_length(wins[each], longer[each]) for each in resamples], [0.025, 0.975])
    return " | ".join(
        "{:.1%} ({:.1%} to {:.1%})".format(*each) for each in (raw, (at_equal_length(wins, longer), *spread))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("helpful_base", type=Path)
    parser.add_argument("rejection_sampled", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()
    (folder := options.output).mkdir(parents=True, exist_ok=True)
    first, second = read(options.helpful_base), read(options.rejection_sampled)
    pairs = write(folder / "judge.jsonl", first[RECIPES_ROWS:] + second[:JUDGES_FURTHER_ROWS])
    data = run_stage("prepare", preferences=[pairs], heldout_fraction=0.17, output=folder / "judge-data")
    judge = run_stage("reward", data=data, **JUDGE, output=folder / "judge")
    made = train_policies(write(folder / "recipe.jsonl", first[:RECIPES_ROWS]), judge, folder)

    prompts = write(folder / "prompts.jsonl", unseen_prompts(data, first[:RECIPES_ROWS]))
    models = {"base": BASE} | {name: made[name].uri for name in ("sft", "dpo", "kto", "ppo")}
    replies = {name: judged_replies(name, model, prompts, judge) for name, model in models.items()}

    print("The judge:", {key: judge.metrics[key] for key in judge.metrics if "accuracy" in key or "pairs" in key})
    print("Seconds:", {name: round(each.metrics["seconds"]) for name, each in made.items()})
    for name, rows in replies.items():
        tokens, stopped = (np.mean([row[key] for row in rows]) for key in ("tokens", "stopped"))
        print(f"{name}: {len(rows)} replies of {tokens:.0f} tokens, of which {stopped:.0%} stop")
    print("| Model | Against | Wins | At equal length |\n|---|---|---|---|")
    for name, rival in (("sft", "base"), ("dpo", "base"), ("dpo", "sft"), ("kto", "sft"), ("ppo", "sft")):
        print(f"| {name} | {rival} | {compare(replies[name], replies[rival])} |")


if __name__ == "__main__":
    main()
