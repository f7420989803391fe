"""A short LoRA run of a real mixture of experts on two ranks, held to plain transformers.

    python benchmarks/granite.py TRAIN.jsonl HELDOUT.jsonl FOLDER

The files hold conversations. Memory is the proportional set size, summed over the run's processes and read each second.

The manual's figures are one run with seed 0, on 400 training and 50 held-out rows of Dolly, which Databricks' employees
wrote. The rows are `code/chapter05/data/dolly_subset` of bahree/ModelAdaptationBook, and 45 of the held-out ones fit.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kfp_rlhf.trainer.config.stages.moe import MoeSettings
from kfp_rlhf.trainer.data.dataset import Dataset
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages.supervised import open_model
from kfp_rlhf.trainer.store.artifact import Artifact

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SETTINGS = {"model": MODEL, "ep_size": 2, "lora_rank": 8, "lr": 3e-4, "batch_size": 4, "max_steps": 12}
SETTINGS |= {"max_length": 256, "micro_batch_tokens": 256, "precision": "fp32"}
QUESTION = "Why is the sky blue?"


def rlhf(stage: str, **values: object) -> int:
    """Runs the command, and returns the most bytes that its processes held at once."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]
    command, peak = subprocess.Popen([sys.executable, "-m", "kfp_rlhf.pipelines", stage, *flags]), 0
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [parent := psutil.Process(command.pid), *parent.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in family))
        time.sleep(1)
    if command.returncode:
        sys.exit(command.returncode)
    return peak


@torch.no_grad()
def plain_first_loss(settings: MoeSettings) -> float:
    """Of the first step's samples, one at a time, with a loop over the experts."""
    job = Job.plan(settings)
    renderer = open_model(job).renderer
    data = Dataset("rows", job.data.records("instructions", "train"), lambda row: renderer.example(row["messages"]))
    examples = data.batch(1, settings.batch_size, settings.seed)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, experts_implementation="eager")
    nats = 0.0
    for example in examples:
        ids = torch.tensor([example.ids])
        nats += model(ids, labels=ids.where(torch.tensor([example.mask]), -100)).loss.item() * example.targets
    return nats / sum(example.targets for example in examples)


def reply(folder: Path) -> str:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    return str(tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("train", "heldout", "folder"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    places = {"data": str(options.folder / "data"), "output": str(options.folder / "moe")}
    rlhf("prepare", instructions=options.train, heldout_instructions=options.heldout, output=places["data"])
    print(f"Peak memory: {rlhf('moe', nproc=2, **SETTINGS, **places) / 1e9:.1f} GB", flush=True)

    trained = Artifact.open(places["output"])
    ours = trained.rows("steps.jsonl")[0]["lm_loss"]
    plain = plain_first_loss(MoeSettings.parse(SETTINGS | places, "The benchmark"))
    before, after = trained.metrics["heldout_loss_before"], trained.metrics["heldout_loss"]
    print(f"First lm_loss: {ours:.6f}, and {plain:.6f} in plain transformers")
    print(f"Held-out loss: {before:.4f}, then {after:.4f}, on {trained.metrics['rows']['heldout']['used']} rows")
    print(f"Export: {', '.join(sorted(trained.files('model/')))}")
    print(f"{QUESTION} {reply(trained.fetch('model/'))!r}")
    return int(abs(ours - plain) > 1e-4 or after >= before)


if __name__ == "__main__":
    sys.exit(main())
