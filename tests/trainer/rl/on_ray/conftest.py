import functools
import tempfile

import psutil
import pytest

from tests import tiny
from tests.stages import run


@pytest.fixture(scope="module", autouse=True)
def _private_ray():
    """Ray's sockets need a short path. With a folder of its own, `auto` finds no one else's cluster."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture(scope="session")
def ppo(tiny_model, reward_model, tmp_path_factory):
    """The settings of three steps, of which the last has one prompt, so that some rank has none. Clipping binds."""
    model = tiny_model("llama")
    data = tiny.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.conversations(9, seed=1))
    values = {"model": str(model), "reward_model": reward_model(model).uri, "data": str(data), "heldout_fraction": 0}
    values |= {"rollout_size": 4, "batch_size": 3, "max_new_tokens": 6, "lr": 1e-3, "max_grad_norm": 0.02}
    return values | {"ptx_coef": 0.1, "kl_target": 1.0, "kl_horizon": 8, "save_interval": 1, "precision": "fp32"}


@pytest.fixture(scope="session")
def colocated(ppo, tmp_path_factory):
    """Gives the result in one process, which is the measure for Ray."""
    return functools.cache(lambda **values: run("ppo", tmp_path_factory.mktemp("colocated") / "out", **ppo | values))


@pytest.fixture(scope="module")
def started():
    """Gives the living processes that this module's tests have started."""
    before = set(psutil.Process().children(recursive=True))
    return lambda: [each for each in psutil.Process().children(recursive=True) if each not in before]
