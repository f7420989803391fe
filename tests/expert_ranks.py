"""As `tests.ranks`, for the moe stage's plugins. It notes what each rank holds, computes and sends.

A case has its settings, and may have `meddling`, and `per_node`, which simulates several nodes.
"""

import contextlib
import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from kfp_rlhf.trainer import loop
from kfp_rlhf.trainer.models import grouped
from kfp_rlhf.trainer.parallel import World
from kfp_rlhf.trainer.parallel.experts import exchange
from kfp_rlhf.trainer.parallel.experts.engine import ExpertLearner
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import execute
from tests.meddling import meddling
from tests.stages import settings_of


def before(owner, name, spy):
    real = getattr(owner, name)

    def spied(*arguments, **options):
        spy(*arguments, **options)
        return real(*arguments, **options)

    return mock.patch.object(owner, name, spied)


@contextlib.contextmanager
def watched(**meddled):
    """Gives a list with what happened in each step."""
    steps, outside = [], {"events": [], "rows": [], "peers": []}
    now = outside

    def start(*_):
        nonlocal now
        steps.append(now := {"events": [], "rows": [], "peers": []})

    def update(learner, lr):
        nonlocal now
        experts = {w for layer in learner.layers for w in layer.module.parameters()}
        now["expert_bytes"] = sum(weight.untyped_storage().nbytes() for weight in experts)
        now["moments"] = sum(len(first) for first, _ in learner.moments.values())
        now["whole_gradients"] = sum(w.grad.numel() for w in learner.network.parameters() if w.grad is not None)
        now = outside

    def multiply(rows, weight, ends):
        now["rows"].append(len(rows))
        now["events"].append("compute")
        if rows.requires_grad:
            rows.register_hook(lambda _: now["events"].append("compute"))

    def send(output, rows, received=None, sent=None, group=None, **_):
        peers = dist.get_process_group_ranks(group)
        now["peers"] += [peer for peer, count in zip(peers, sent or [1] * len(peers), strict=True) if count]

    with (
        before(loop, "learning_rate", start),
        before(ExpertLearner, "step", update),
        before(grouped, "_grouped_mm", multiply),
        before(dist, "all_to_all_single", send),
        before(exchange._AllToAll, "start", lambda *_, **__: now["events"].append("start")),
        before(exchange._AllToAll, "wait", lambda _: now["events"].append("wait")),
        meddling(**meddled),
    ):
        yield steps


def main(path):
    world, seen = World.join(), {}
    gc.freeze()
    for name, values in json.loads(path.read_text()).items():
        os.environ["LOCAL_WORLD_SIZE"] = str(values.pop("per_node", world.size))
        with watched(**values.pop("meddling", {})) as seen[name]:
            execute(Job.plan(settings_of("moe", **{"output": path.parent / name} | values)))
        # An idle group's thread still polls, and each case forms several.
        for group in set(dist.distributed_c10d._world.pg_map) - {dist.group.WORLD}:
            dist.destroy_process_group(group)
        gc.collect()
    (path.parent / f"rank-{world.rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
