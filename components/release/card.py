"""The model card of a promoted model."""

from kfp_rlhf.components.summary import SAME_JUDGE, markdown, table
from kfp_rlhf.trainer.store import Artifact
from kfp_rlhf.trainer.store.lineage import ancestry, judge_was_optimised, parent


def model_card(evaluation: Artifact, version: int) -> str:
    candidate, baseline, judge = map(evaluation.input, ("model", "baseline", "judge"))
    metrics, model = evaluation.metrics, Artifact.at(candidate.uri)
    ancestors = list(ancestry(model)) if model else []
    origins = {
        (setting, entry.uri, entry.content): None
        for each in ancestors
        for setting, entries in each.manifest.inputs.items()
        for entry in entries
        if setting != "chat_template" and parent(setting, entry) is None
    }
    rows = [(name, metrics["candidate"][name], metrics["baseline"][name]) for name in metrics["candidate"]]
    sections = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [rlhf, kfp-rlhf]\n---",
        f"# Production model, version {version}",
        table(["Model", "Content"], [(candidate.uri, candidate.content)]),
        "## Why it was promoted",
        markdown(f"Against {baseline.uri}, judged by {judge.uri}: {evaluation.headline}."),
        table(["Metric", "This model", "The one before"], [*rows, ("KL, nats a reply", metrics["kl"], None)]),
        "## How it was made",
        table(
            ["Stage", "Result", "Artifact"],
            [(a.manifest.stage, a.headline, a.uri) for a in ancestors],
        ),
        "## What it was made from",
        table(["Input", "Address", "Content"], list(origins)),
        "## Limits",
        "It was measured only on held-out prompts from its own data, by the judge above. Nothing here measures its "
        "safety or its accuracy. The licences of its base model and of its data apply to it.",
        *([SAME_JUDGE] if judge_was_optimised(evaluation) else []),
    ]
    return "\n\n".join(sections) + "\n"
