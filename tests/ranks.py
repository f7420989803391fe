"""Runs many stages in one torchrun launch, since starting the processes takes longer than the training.

torchrun --nproc-per-node N -m tests.ranks CASES.json [--real-chunks] [--vllm-stand-in]
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from kfp_rlhf.trainer.generation import sampler
from kfp_rlhf.trainer.models import language
from kfp_rlhf.trainer.parallel import World
from kfp_rlhf.trainer.rl import ppo_losses
from kfp_rlhf.trainer.rl.experience import Buffer
from kfp_rlhf.trainer.runtime.job import Job
from kfp_rlhf.trainer.stages import execute
from tests.meddling import meddling
from tests.stages import VLLM_STAND_IN, settings_of


def launch(folder, processes, cases, program=__name__, flags=()):
    """Each case is a stage, its settings and any `meddling`, and writes `folder / name` unless it names its output.

    Returns what each rank did in PPO.
    """
    (folder / "cases.json").write_text(json.dumps(cases))
    command = [sys.executable, "-m", "tests.torchrun", f"--nproc-per-node={processes}", "-m", program]
    subprocess.run([*command, folder / "cases.json", *flags], check=True, timeout=600, cwd=Path(__file__).parents[1])
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(processes)]


@contextlib.contextmanager
def counting_gathers():
    """Gives a list that gets an entry for each all-gather of tensors."""
    calls = []

    def counted(real):
        return lambda *arguments, **options: calls.append(real) or real(*arguments, **options)

    names = [name for name in ("all_gather", "all_gather_into_tensor", "all_gather_single") if hasattr(dist, name)]
    with mock.patch.multiple(dist, **{name: counted(getattr(dist, name)) for name in names}):
        yield calls


def share_one_group_for_checkpoints():
    """An idle group's thread still polls, and each case would leave one behind."""
    World.for_another_thread = functools.cache(World.for_another_thread)


def main(path, real_chunks):
    World.join()
    share_one_group_for_checkpoints()
    if not real_chunks:  # As with a real vocabulary, the ranks' logits then come in unequal numbers of chunks.
        language._LOGITS_AT_ONCE = 1000
    seen = {}
    decode, joined, minibatches = sampler.Sampler._decode, ppo_losses._joined, Buffer.minibatches

    def spy_on_generation(self, decoder, prompts, *rest):
        seen[name]["generated"] += [prompts] if prompts else []
        with counting_gathers() as gathers:
            yield from decode(self, decoder, prompts, *rest)
        seen[name]["gathers_while_sampling"] += len(gathers)

    def spy_on_learning(episodes, field, device):
        if field == "advantages":
            seen[name]["learned"].append([episode.example.ids for episode in episodes])
        return joined(episodes, field, device)

    def spy_on_experience(self, *arguments):
        for episode in self.episodes:
            tensors = {field: value.tolist() for field, value in vars(episode).items() if hasattr(value, "tolist")}
            seen[name]["experience"].append({"ids": episode.example.ids, "score": episode.score, **tensors})
        return minibatches(self, *arguments)

    sampler.Sampler._decode, ppo_losses._joined, Buffer.minibatches = (
        spy_on_generation,
        spy_on_learning,
        spy_on_experience,
    )
    for name, (stage, values, *rest) in json.loads(path.read_text()).items():
        seen[name] = {"generated": [], "gathers_while_sampling": 0, "learned": [], "experience": []}
        with meddling(**rest[0] if rest else {}) as seen[name]["steps"]:
            execute(Job.plan(settings_of(stage, **{"output": path.parent / name} | values)))
        World.join().any(True)  # The next case may read what the leader is still publishing.
    (path.parent / f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    if "--vllm-stand-in" in sys.argv:
        sys.path.insert(0, str(VLLM_STAND_IN))
    main(Path(sys.argv[1]), "--real-chunks" in sys.argv)
