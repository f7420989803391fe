"""A run's report: one HTML page that needs no script, no font and no other file."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import jinja2

from kfp_rlhf.components.summary import SAME_JUDGE, figure, headline, spread
from kfp_rlhf.pipelines.report import charts
from kfp_rlhf.pipelines.report.charts import Chart, chart
from kfp_rlhf.trainer.config import KINDS
from kfp_rlhf.trainer.store.artifact import DROPPED, SAMPLES, STEPS, Artifact
from kfp_rlhf.trainer.store.jsonfiles import from_json_lines
from kfp_rlhf.trainer.store.lineage import candidate_name, judge_was_optimised
from kfp_rlhf.trainer.store.runs import Result

_CURVES = {
    "sft": {"loss": "SFT loss"},
    "reward": {"loss": "Reward model loss"},
    "ppo": {"reward": "PPO reward", "kl": "PPO KL, nats a reply", "loss": "PPO loss"},
    "moe": {"loss": "MoE loss"},
}
_REPLIES_SHOWN = 12
_DROPPED_SHOWN = 10


def render_report(result: Result) -> str:
    artifacts = {name: Artifact.open(stage.uri) for name, stage in result.stages.items()}
    metrics = {name: artifact.metrics for name, artifact in artifacts.items()}
    evaluations = {name: each for name, each in artifacts.items() if each.manifest.stage == "evaluate"}
    chosen = next((each for each in evaluations.values() if each.model_folder("model") == result.model), None)
    shown = chosen or next(iter(evaluations.values()), None)

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = figure
    return environment.from_string((Path(__file__).parent / "page.html").read_text(encoding="utf-8")).render(
        result=result,
        metrics=metrics,
        headlines={name: headline(each.manifest.stage, metrics[name]) for name, each in artifacts.items()},
        candidates={name: candidate_name(each) for name, each in evaluations.items()},
        same_judge=SAME_JUDGE if any(map(judge_was_optimised, evaluations.values())) else None,
        curves=list(_curves(artifacts)),
        calibration=_calibration(artifacts["reward"]) if "reward" in artifacts else None,
        kinds=[kind for kind in KINDS if kind in metrics.get("prepare", {})],
        dropped=_first_dropped(artifacts["prepare"]) if "prepare" in artifacts else [],
        replies=spread(shown.rows(SAMPLES), _REPLIES_SHOWN) if shown else [],
        replies_of=candidate_name(shown) if shown else None,
        frame=charts,
    )


def _curves(artifacts: Mapping[str, Artifact]) -> Iterator[Chart]:
    for stage, titles in _CURVES.items():
        steps = artifacts[stage].rows(STEPS) if stage in artifacts else []
        for name, title in titles.items():
            if points := [(step["step"], step[name]) for step in steps if step[name] is not None]:
                yield chart(title, "step", points)


def _calibration(reward: Artifact) -> Chart | None:
    points = [(row["confidence"], row["accuracy"]) for row in reward.metrics["calibration_table"] if row["pairs"]]
    return chart("Accuracy by confidence", "confidence", points, guide=[(0.5, 0.5), (1, 1)]) if points else None


def _first_dropped(prepared: Artifact) -> list[dict[str, object]]:
    lines = prepared.read(DROPPED).split(b"\n", _DROPPED_SHOWN)
    return from_json_lines(b"\n".join(lines[:_DROPPED_SHOWN]))
