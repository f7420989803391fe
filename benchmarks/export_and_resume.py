"""Peak memory and bytes read, rank by rank, while a model resumes from a checkpoint and while it is exported.

    python benchmarks/export_and_resume.py [--ranks 4] [--output s3://BUCKET/PREFIX]

One launch saves a checkpoint under `fsdp`. A second, in which each rank has a cache of its own as on a node of its own,
resumes from it under each layout and exports. It needs Linux, and uses no GPU.

Memory is the most that the process's own grew. Bytes are those that the kernel gave the process from files, and with
`--output` those in S3's answers.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from experts import peak_growth
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

from kfp_rlhf.trainer.config import STAGES
from kfp_rlhf.trainer.config.uris import scheme
from kfp_rlhf.trainer.data.samples import Example
from kfp_rlhf.trainer.models.language import LanguageModel
from kfp_rlhf.trainer.models.pretrained import Pretrained
from kfp_rlhf.trainer.models.source import ModelSource
from kfp_rlhf.trainer.models.tiny import build_tiny_llama
from kfp_rlhf.trainer.parallel import Learner, World, strategy_for
from kfp_rlhf.trainer.runtime.checkpoints import Checkpoints
from kfp_rlhf.trainer.stages.sft import cross_entropy
from kfp_rlhf.trainer.store import s3
from kfp_rlhf.trainer.store.location import locate
from kfp_rlhf.trainer.store.manifest import Manifest
from kfp_rlhf.trainer.store.output import Output
from kfp_rlhf.trainer.store.scratch import scratch_folder

_SIZES: dict[str, Any] = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
SHAPES = {
    "llama": LlamaConfig(**_SIZES, num_hidden_layers=24),
    "mixtral": MixtralConfig(**_SIZES, num_hidden_layers=4, num_key_value_heads=8, num_local_experts=8),
}
LAYOUTS: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"strategy": "fsdp"}),
    ("llama", {"strategy": "ddp"}),
    ("llama", {"strategy": "colossalai_zero2"}),
    ("llama", {"strategy": "colossalai_gemini"}),
    ("mixtral", {"plugin": "ep"}),
    ("mixtral", {"plugin": "hybrid", "pp_size": 2}),
]
_answered: list[int] = []  # The size of each of S3's answers.


def build(folder: Path, output: str, name: str, layout: dict[str, Any]) -> tuple[Pretrained, Learner, Checkpoints]:
    given = {"model": "-", "data": "-", "output": "-", "precision": "bf16", **layout}
    settings: Any = STAGES["moe" if "plugin" in layout else "sft"].parse(given, "The benchmark")
    strategy, pretrained = strategy_for(settings), Pretrained(ModelSource.find(str(folder / name)), 16)
    with strategy.loading():
        model = LanguageModel.load(pretrained)
    learner = strategy.learner(model, settings)
    manifest = Manifest(stage="sft", stage_version=1, fingerprint=name, settings={}, inputs={})
    place = Output(locate(output) / name, manifest)
    return pretrained, learner, Checkpoints(place, strategy.world, {"model": learner}, {})


def save(folder: Path, output: str) -> None:
    for name in SHAPES:
        _, learner, checkpoints = build(folder, output, name, {"strategy": "fsdp"})
        examples = [Example.of([1], [2])] * learner.world.size
        learner.backward(cross_entropy(examples, learner.world.device), examples)
        learner.step(1e-4)
        checkpoints.save([{"step": 1}])
        checkpoints.close()


def measured(world: World, work: Callable[[], object]) -> dict[str, list[float]]:
    def bytes_read() -> int:
        return sum(_answered) if _answered else int(psutil.Process().io_counters().read_chars)

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    world.any(True)
    started, before = time.perf_counter(), bytes_read()
    with peak_growth() as growth:
        work()
        figures = {"memory": growth(), "read": bytes_read() - before, "seconds": time.perf_counter() - started}
    return {name: world.gather(float(value)) for name, value in figures.items()}


def resume_and_export(folder: Path, output: str, name: str, layout: dict[str, Any]) -> dict[str, Any]:
    pretrained, learner, checkpoints = build(folder, output, name, layout)
    model: Any = learner.network
    with contextlib.closing(checkpoints):
        resume = measured(learner.world, checkpoints.restore)
    export = measured(learner.world, lambda: learner.export(lambda w: model.export(pretrained, scratch_folder(), w)))
    return {"model": name, "layout": " ".join(map(str, layout.values())), "resume": resume, "export": export}


def one_rank(folder: Path, output: str, saving: bool) -> None:
    os.environ["RLHF_CACHE"] = str(folder / f"cache-{os.environ['RANK']}")
    world = World.join()
    if scheme(output) == "s3":
        _answered.append(0)
        events = s3.server().client.meta.events
        events.register("after-call.s3.GetObject", lambda parsed, **_: _answered.append(parsed.get("ContentLength", 0)))
    if saving:
        save(folder, output)
    else:
        rows = [resume_and_export(folder, output, name, layout) for name, layout in LAYOUTS]
        if world.is_leader:
            (folder / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()


def report(rows: list[dict[str, Any]], weights: dict[str, int], saved: dict[str, int]) -> bool:
    """Returns whether no rank read much over its share, and no export took a third of the model's size."""
    for name, size in weights.items():
        print(f"{name}: {size / 1e6:.0f} MB in fp32, and a checkpoint of {saved[name] / 1e6:.0f} MB")
    print(f"{'':28}{'resume: MB read by rank':>26}{'peak MB':>9}{'s':>6}{'export: peak MB by rank':>26}{'s':>6}")
    fits = True
    for row in rows:
        name, resume, export = row["model"], row["resume"], row["export"]
        read, memory = (" ".join(f"{n / 1e6:4.0f}" for n in each) for each in (resume["read"], export["memory"]))
        resumed = f"{read:>26}{max(resume['memory']) / 1e6:9.0f}{max(resume['seconds']):6.1f}"
        print(f"{name:8}{row['layout']:20}{resumed}{memory:>26}{max(export['seconds']):6.1f}")
        fits &= max(resume["read"]) < 1.5 * saved[name] / len(resume["read"])
        fits &= max(export["memory"]) < weights[name] / 3
    return fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--output", help="Where the checkpoints go, in a new folder that is removed afterwards.")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--save", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        one_rank(options.folder, options.output, options.save)
        return 0

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        weights, output = {}, locate(options.output or scratch) / uuid.uuid4().hex
        stack.callback(lambda: output.delete(output.names()))
        for name, shape in SHAPES.items():
            model = AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16)
            model.save_pretrained(build_tiny_llama(Path(scratch, name)))  # That gives it a tokenizer.
            weights[name] = 4 * model.num_parameters()
        command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command += [f"--nproc-per-node={options.ranks}", __file__, f"--folder={scratch}", f"--output={output.uri}"]
        # With a low threshold, the allocator gives each freed tensor back to the system.
        variables = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        for flags in (["--save"], []):
            subprocess.run(command + flags, env=os.environ | variables | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
        saved = {name: sum(file.size for file in (output / name).files().values()) for name in SHAPES}
        return int(not report(json.loads(Path(scratch, "rows.json").read_text()), weights, saved))


if __name__ == "__main__":
    sys.exit(main())
