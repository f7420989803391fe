"""A KFP pipeline of your own: your step exports conversations, two of ours train on them, and yours gets the model.

    python examples/own_pipeline.py pipeline.yaml

The tests compile it, and run it through kfp.local on a tiny model. The cluster suite runs its steps under KFP.
"""

import json
import sys
from typing import cast

from kfp import compiler, dsl, kubernetes

from kfp_rlhf.components import prepare, sft

LAUNCHER_IMAGE = "REGISTRY/kfp-rlhf-launcher:0.2.0"
# A step starts its stage as a job, and follows it. With no `launcher`, the stage would train in the step's own pod.
JOB = {"launcher": "auto", "image": "REGISTRY/kfp-rlhf-trainer:0.2.0", "s3_secret": "s3"}
# A step reads RLHF_STEP_NAME as NAME. Under their own names, the keys would reach KFP's launcher too.
KEYS = {key: f"RLHF_STEP_{key}" for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
# Settings travel as JSON text, since KFP turns the integers in a dictionary into floats.
PREPARE_SETTINGS = json.dumps(JOB | {"heldout_fraction": 0.05})
SFT_SETTINGS = json.dumps(JOB | {"gpus": 1, "lora_rank": 16, "lr": 2e-4})


@dsl.component(base_image=LAUNCHER_IMAGE, install_kfp_package=False)
def export(chats: dsl.Output[dsl.Dataset]) -> None:
    """Stands for a query of your warehouse. It may write any format that `prepare` reads, or a folder of files."""
    import json
    from pathlib import Path

    rows = [{"prompt": f"What is {n} and {n}?", "completion": f"{2 * n}."} for n in range(100)]
    Path(chats.path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@dsl.component(base_image=LAUNCHER_IMAGE, install_kfp_package=False)
def deploy(model: dsl.Input[dsl.Model]) -> str:
    """Stands for your deployment. It gets the folder's address, and no weights pass through its pod."""
    return str(model.metadata["model_folder"])


def tune(
    root: str,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    prepare_settings: str = PREPARE_SETTINGS,
    sft_settings: str = SFT_SETTINGS,
) -> str:
    """Fine-tune a model on conversations, and give the address of its folder."""
    data = prepare(root=root, instructions=export().outputs["chats"], settings=prepare_settings)
    tuned = sft(root=root, model=model, data=data.outputs["output_data"], settings=sft_settings)
    for step in (data, tuned):
        step.set_container_image(LAUNCHER_IMAGE)
        step.set_caching_options(False)  # KFP's cache cannot see new bytes behind an old address.
        kubernetes.use_secret_as_env(step, "s3", KEYS)
    return cast("str", deploy(model=tuned.outputs["output_model"]).output)


pipeline = dsl.pipeline(tune)

if __name__ == "__main__":
    compiler.Compiler().compile(pipeline, sys.argv[1] if sys.argv[1:] else "pipeline.yaml")
