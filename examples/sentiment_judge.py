"""Asks a classifier that training never saw how many of an evaluation's texts are positive.

    python examples/sentiment_judge.py runs/evaluate/FINGERPRINT

It uses plain transformers on the whole text, prompt and reply, so nothing of the trainer takes part in the verdict.
"""

import argparse

from transformers import pipeline

from kfp_rlhf.trainer import Artifact
from kfp_rlhf.trainer.evaluation.statistics import wilson_interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("evaluation", help="the artifact of the evaluate stage")
    parser.add_argument("--classifier", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    parser.add_argument("--label", default="POSITIVE", help="the classifier's name for the positive class")
    arguments = parser.parse_args()

    evaluation = Artifact.open(arguments.evaluation)
    rows = evaluation.rows("samples.jsonl")
    classify = pipeline("text-classification", arguments.classifier, batch_size=32)
    if arguments.label not in (classes := classify.model.config.id2label.values()):
        parser.error(f"--label must be one of the classifier's classes: {', '.join(classes)}")
    for side in ("baseline", "candidate"):
        verdicts = classify([row["prompt"][-1]["content"] + row[side] for row in rows])
        share = sum(verdict["label"] == arguments.label for verdict in verdicts) / len(rows)
        low, high = wilson_interval(share, len(rows))
        print(f"{side}: {share:.1%} of {len(rows)} texts are positive (95% interval {low:.1%} to {high:.1%})")
    print(f"KL from the baseline: {evaluation.metrics['kl']:.2f} nats a reply")


if __name__ == "__main__":
    main()
