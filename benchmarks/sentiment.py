"""The `sentiment` recipe over several seeds: an independent classifier's positive share against KL, with best-of-n.

    python benchmarks/sentiment.py reviews --plot sentiment.svg

`reviews` is what examples/sentiment_data.py writes. The seeds are PPO's, and all have the same reward model.
Each curve is kept under the root, and is reused as a stage's output is.
"""

import argparse
import functools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import pipeline

from kfp_rlhf.components.launch import launch
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.config import Metrics
from kfp_rlhf.trainer.config.stages.ppo import PpoSettings
from kfp_rlhf.trainer.data.samples import Prompt
from kfp_rlhf.trainer.evaluation.statistics import wilson_interval
from kfp_rlhf.trainer.loop import Training, train
from kfp_rlhf.trainer.parallel import strategy_for
from kfp_rlhf.trainer.rl.kl import KlController
from kfp_rlhf.trainer.rl.ppo_models import PpoModels
from kfp_rlhf.trainer.rl.roles import Roles
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import tune_host_memory
from kfp_rlhf.trainer.stages.on_policy import read_prompts
from kfp_rlhf.trainer.stages.ppo import iterate, read_pretraining
from kfp_rlhf.trainer.store.scratch import scratch_folder

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BEST_OF_N = "Best of n"
FILES = ("preferences", "prompts", "heldout_preferences", "heldout_prompts")

Point = tuple[float, float]  # The KL in nats a reply, and the positive share.


class Experiment:
    def __init__(self, job: Job[PpoSettings]) -> None:
        settings, self.job, self.models = job.settings, job, PpoModels.open(job)
        self.classify = pipeline("text-classification", CLASSIFIER, batch_size=32)
        self.roles = Roles.colocated(self.models.role_specs(settings), settings, strategy_for(settings))
        self.roles.rewarded_by(self.models.rewards)
        records, renderer = self.job.data.records("prompts", "heldout"), self.models.policy.renderer
        self.heldout: list[Prompt] = [renderer.prompt(row["prompt"], settings.max_new_tokens) for row in records]

    def ppo(self, points: int) -> Iterator[Point]:
        """The stage's own steps, with a look at the held-out prompts now and then."""
        settings = self.job.settings
        renderer = self.models.policy.renderer
        prompts, mix = read_prompts(self.job, renderer, self.models.rewards), read_pretraining(self.job, renderer)
        kl = KlController(settings.kl_coef, settings.kl_target, settings.kl_horizon)
        update = functools.partial(iterate, self.roles, kl, mix, settings)
        training = Training(
            prompts, settings.rollout_size, update, {}, self.measure, (settings.max_steps or 0) // points
        )
        steps = train(self.job, training, self.roles.world, scratch_folder())
        return ((each["heldout_kl"], each["positive"]) for each in [*steps, self.measure()] if "positive" in each)

    def measure(self) -> Metrics:
        rollout = self.roles.actor.generate(self.heldout, (self.job.settings.seed,))
        pairs = zip(rollout.replies, self.roles.reference.logprobs(rollout), strict=True)
        kl = fmean(sum(reply.logprobs) - reference.sum().item() for reply, reference in pairs)
        return {"heldout_kl": kl, "positive": self.positive(rollout.texts)}

    def best_of(self, most: int) -> Iterator[Point]:
        """For n = 1, 2, 4 and so on. The KL is the usual upper bound, ln n - (n - 1) / n."""
        best = [(-math.inf, "")] * len(self.heldout)
        for n in range(1, most + 1):
            rollout = self.roles.actor.generate(self.heldout, (self.job.settings.seed, n))
            scores = self.roles.rewards.score(rollout.prompts, [[text] for text in rollout.texts])
            best = list(map(max, best, zip((score for [score] in scores), rollout.texts, strict=True)))
            if n.bit_count() == 1:
                yield math.log(n) - (n - 1) / n, self.positive([text for _, text in best])

    def positive(self, replies: list[str]) -> float:
        texts = [prompt.messages[-1]["content"] + reply for prompt, reply in zip(self.heldout, replies, strict=True)]
        return fmean(verdict["label"] == "POSITIVE" for verdict in self.classify(texts))


def plan(recipe: Recipe, root: Path, seed: int) -> Job[Any]:
    """PPO's job, once the stages before it have run or been reused."""
    made: dict[str, str] = {}
    for name, request in recipe.requests(str(root)).items():
        inputs = {key: made[value] for key, value in recipe.steps[name].inputs.items() if value in made}
        settings = request.settings.with_addresses(inputs)
        if name == "ppo":
            break
        made[name] = launch(Job.plan(settings, under_root=True), request.launch).artifact.uri
    return Job.plan(settings.model_copy(update={"seed": seed, "output": str(scratch_folder()), "save_interval": 0}))


def curve(job: Job[PpoSettings], method: Callable[[Experiment, int], Iterator[Point]], size: int, root: Path) -> Any:
    kept = root / "curves" / f"{job.output.manifest.fingerprint}-{method.__name__}-{size}.json"
    if not kept.exists():
        experiment = Experiment(job)
        found = {"points": list(method(experiment, size)), "prompts": len(experiment.heldout)}
        kept.parent.mkdir(exist_ok=True)
        kept.write_text(json.dumps(found))
    return json.loads(kept.read_text())


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "0"}
    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    start = curves.get(BEST_OF_N, [])[:1]  # The best of one is the policy as it began.
    for name, points in curves.items():
        line, style = (points, "ks--") if name == BEST_OF_N else (start + points, "o-")
        axes.plot(*zip(*line, strict=True), style, label=name, markersize=4)
    axes.set(xlabel="KL from distilgpt2, in nats a reply", ylabel="Positive, by the classifier", ylim=(0.4, 1))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("--root", type=Path, default=Path("artifacts"))
    parser.add_argument("--set", action="append", default=[], help="As in `rlhf run`.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--points", type=int, default=3, help="Measurements in each run.")
    parser.add_argument("--best-of", type=int, default=16, help="The largest n.")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    tune_host_memory()
    recipe = Recipe.load(
        "sentiment", [*(f"data.{name}={options.reviews}/{name}.jsonl" for name in FILES), *options.set]
    )
    jobs = {seed: plan(recipe, options.root, seed) for seed in options.seeds}
    curves = {
        f"PPO, seed {seed}": curve(job, Experiment.ppo, options.points, options.root) for seed, job in jobs.items()
    }
    if options.best_of:
        curves[BEST_OF_N] = curve(jobs[options.seeds[0]], Experiment.best_of, options.best_of, options.root)
    for name, found in curves.items():
        for kl, share in found["points"]:
            low, high = wilson_interval(share, found["prompts"])
            print(f"{name}: {share:.1%} ({low:.1%} to {high:.1%}) at {kl:.2f} nats")
    if options.plot:
        plot({name: found["points"] for name, found in curves.items()}, options.plot)


if __name__ == "__main__":
    main()
