from importlib import metadata

import pytest

from kfp_rlhf.trainer.config.extras import require_extras
from kfp_rlhf.trainer.errors import InputError
from tests.stages import loose_settings, settings_of


def install_vllm(monkeypatch, version):
    def find(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", find)


@pytest.mark.parametrize(
    ("version", "message"), [(None, "not installed"), *((v, f"vLLM {v}") for v in ("0.31.0", "0.37.0", "0.3.3"))]
)
def test_vllm_is_refused_where_it_is_missing_or_another_release_and_would_run(monkeypatch, version, message):
    install_vllm(monkeypatch, version)
    inputs = dict.fromkeys(["model", "baseline", "judge", "data", "output"], "-")
    for settings in (loose_settings(rollout_engine="vllm"), settings_of("evaluate", **inputs, rollout_engine="vllm")):
        with pytest.raises(InputError, match=rf"{message}.*pip install 'vllm>=0.32,<0.37'"):
            require_extras(settings)
    require_extras(loose_settings())
    require_extras(loose_settings(rollout_engine="vllm", placement="ray", ray_address="head:6379"))
