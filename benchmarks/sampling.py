"""Our sampler beside transformers' `generate` and its continuous batching, on replies of very uneven length.

Each side answers the same prompts with the same model, temperature and stop tokens, and at most as many at once. Only
the tokens up to a reply's end count. A first call on fewer prompts warms each side up.

By default the prompts are from the `helpful-base` test split of Anthropic's HH data.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from kfp_rlhf.trainer.config.commands import GenerateSettings
from kfp_rlhf.trainer.data.inputs import DataInput
from kfp_rlhf.trainer.generation.sampler import Sampler
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.parallel import Strategy, strategy_for

Prompts = Sequence[list[int]]
Side = Callable[[Prompts], list[int]]  # Gives the length of each reply.
_PAGE = 256


class Task(NamedTuple):
    model: str
    prompts: Prompts
    stop_ids: Sequence[int]
    at_once: int
    max_new_tokens: int


def ours(task: Task, settings: GenerateSettings, strategy: Strategy) -> Side:
    pretrained = Pretrained(ModelSource.find(task.model), settings.max_length)
    sampler = Sampler(strategy.frozen(LanguageModel.load(pretrained)), task.stop_ids, settings, strategy)
    return lambda prompts: [len(reply.ids) for reply in sampler.sample(prompts, (0,))]


def generate(task: Task, settings: GenerateSettings, strategy: Strategy) -> Side:
    model, config = _plain(task, settings, strategy)

    def lengths(prompts: Prompts) -> list[int]:
        found, stops = [], torch.tensor(task.stop_ids, device=strategy.device)
        by_length = sorted(prompts, key=len)  # For the least padding.
        for start in range(0, len(prompts), task.at_once):
            some = by_length[start : start + task.at_once]
            width = len(some[-1])
            ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in some], device=strategy.device)
            output = model.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), generation_config=config)
            before_a_stop = torch.isin(output[:, width:], stops).cumsum(1) == 0
            found += (before_a_stop.sum(1) + 1).clamp(max=task.max_new_tokens).tolist()
        return found

    return lengths


def continuous_batching(task: Task, settings: GenerateSettings, strategy: Strategy) -> Side:
    model, config = _plain(task, settings, strategy)
    pages = task.at_once * -(-settings.max_length // _PAGE)
    batching = ContinuousBatchingConfig(num_blocks=pages, max_requests_per_batch=task.at_once, max_batch_tokens=2048)

    def lengths(prompts: Prompts) -> list[int]:
        outputs = model.generate_batch(list(prompts), config, batching, progress_bar=False).values()
        if len(outputs) != len(prompts) or any(output.error for output in outputs):
            raise RuntimeError("Transformers' continuous batching lost some requests.")
        return [len(output.generated_tokens) for output in outputs]

    return lengths


SIDES = {"ours": ours, "generate": generate, "continuous_batching": continuous_batching}


def measure(task: Task, sides: Sequence[str] = tuple(SIDES)) -> dict[str, dict[str, float]]:
    values = {"model": task.model, "max_length": max(map(len, task.prompts)) + task.max_new_tokens, "temperature": 1.0}
    values |= {"max_new_tokens": task.max_new_tokens, "sampler_batch_size": task.at_once}
    settings, figures = GenerateSettings.parse(values, "the benchmark"), {}
    for name in sides:
        side = SIDES[name](task, settings, strategy_for(settings))
        torch.manual_seed(0)
        side(task.prompts[:2])
        started = time.perf_counter()
        lengths = side(task.prompts)
        figures[name] = {
            "tokens_per_second": sum(lengths) / (time.perf_counter() - started),
            "median_length": statistics.median(lengths),
            "mean_length": statistics.fmean(lengths),
            "longest": max(lengths),
        }
    return figures


def _plain(task: Task, settings: GenerateSettings, strategy: Strategy) -> tuple[Any, GenerationConfig]:
    model = AutoModelForCausalLM.from_pretrained(task.model, dtype=strategy.dtype).to(strategy.device)
    sampling = {"do_sample": True, "temperature": settings.temperature, "top_k": 0, "top_p": 1.0}
    ends = {"eos_token_id": list(task.stop_ids), "pad_token_id": task.stop_ids[0]}
    return model, GenerationConfig(max_new_tokens=task.max_new_tokens, **sampling, **ends)


def main() -> None:
    assets = Path(os.environ.get("RLHF_TEST_ASSETS", "../shared"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=str(assets / "data/hh-rlhf-helpful/helpful-base-test.jsonl.gz"))
    parser.add_argument("--prompts", type=int, default=48, help="The first of up to 64 tokens.")
    parser.add_argument("--at-once", type=int, default=16)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    options = parser.parse_args()
    pretrained = Pretrained(ModelSource.find(options.model), 2048)
    renderer = pretrained.renderer
    pairs = DataInput.find(options.data, ("preferences",), 0).records("preferences", "train")
    rendered = (renderer.prompt(pair["prompt"], options.max_new_tokens).ids for pair in pairs)
    prompts = list(islice((ids for ids in rendered if len(ids) <= 64), options.prompts))
    # A small model runs on to the limit, which makes lengths even. So the end of a paragraph ends a reply too.
    breaks = {id_ for text in ("\n", "\n\n") for id_ in pretrained.tokenizer(text, add_special_tokens=False).input_ids}
    task = Task(options.model, prompts, [*renderer.stop_ids, *sorted(breaks)], options.at_once, options.max_new_tokens)
    for side in options.sides:
        print(json.dumps(measure(task, [side])), flush=True)


if __name__ == "__main__":
    main()
