import os

from torch.distributed import run

from kfp_rlhf.trainer import torchrun


def test_the_grace_period_reaches_any_supported_torchrun(monkeypatch):
    configs = []
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torchrun.logging, "disable", lambda level: None)
    monkeypatch.setattr(run, "run", lambda arguments: configs.append(run.config_from_args(arguments)[0]))
    torchrun.main(["--nproc-per-node=2", "--shutdown-timeout=90", "sft", "{}"])
    [config] = configs
    assert config.nproc_per_node == 2
    assert getattr(config, "shutdown_timeout", None) == (90 if hasattr(type(config), "shutdown_timeout") else None)
