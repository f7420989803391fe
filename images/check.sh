#!/bin/sh
# Runs both images as their own user, and checks what each must have and lack. `make check-images` calls it.
# RUN_FLAGS goes to the engine.
set -eu
engine=$1 trainer=$2 launcher=$3

inside() {
    image=$1
    shift
    if [ "$(basename "$engine")" != buildah ]; then
        # shellcheck disable=SC2086
        "$engine" run --rm --network none ${RUN_FLAGS:-} "$image" "$@"
        return
    fi
    # shellcheck disable=SC2086
    container=$("$engine" from --pull=never ${RUN_FLAGS:-} "$image")
    status=0
    "$engine" run "$container" -- "$@" || status=$?
    "$engine" rm "$container" >/dev/null
    return $status
}

echo "The launcher: not root, no torch, under 400 MB, and able to plan a job."
inside "$launcher" sh -euc '
    [ "$(id -u)" != 0 ]
    python3 -c "import importlib.util as u; assert not u.find_spec(\"torch\")"
    python3 -c "import kfp.dsl.executor_main, kubernetes, kfp_rlhf.pipelines.backends.argo_step, kfp_rlhf.components.container"
    python3 -c "import kfp_rlhf.trainer.store.gcs, kfp_rlhf.trainer.store.azure_blob"
    python3 -c "
from kfp_rlhf.components.launch import Request
from kfp_rlhf.trainer.runtime.job import Job
values = dict(model=\"builtin://tiny-llama\", data=\"builtin://smoke/instructions.jsonl\", output=\"out\")
Job.plan(Request.parse(\"sft\", values, \"check\").settings)"
    rlhf sft --model org/model --data s3://b/data --output s3://b/out --launcher pytorchjob --dry-run | grep "^kind:"
    rlhf compile smoke --output pipeline.yaml
    megabytes=$(du --summarize --one-file-system --apparent-size --block-size=MB / 2>/dev/null | tr -dc 0-9)
    echo "$megabytes MB"
    [ "$megabytes" -lt 400 ]'

echo "The trainer: not root, and able to run stages by a pod's command, with fused kernels, ColossalAI and Ray."
inside "$trainer" sh -euc '
    [ "$(id -u)" != 0 ]
    export PET_NNODES=1 PET_NODE_RANK=0 PET_MASTER_ADDR=127.0.0.1 PET_MASTER_PORT=23456
    export GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 RAY_USAGE_STATS_ENABLED=0 AWS_EC2_METADATA_DISABLED=true
    stage() {
        PET_NPROC_PER_NODE=$2 python -m kfp_rlhf.trainer.torchrun "$1" \
            "{\"model\": \"builtin://tiny-llama\", \"data\": \"builtin://smoke/preferences.jsonl\",
              \"max_steps\": 2, \"output\": \"$1\", $3}"
        cat "$1/metrics.json"
    }
    stage sft 2 "\"use_kernels\": true"
    stage reward 2 "\"strategy\": \"colossalai_zero2\""
    stage ppo 1 "\"placement\": \"ray\", \"reward_model\": \"reward\", \"max_new_tokens\": 4"'
