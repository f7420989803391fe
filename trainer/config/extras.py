"""The packages that only some settings need. This imports none of them."""

from importlib import metadata
from importlib.util import find_spec

from kfp_rlhf.trainer.config import StageSettings
from kfp_rlhf.trainer.errors import InputError

_COLOSSALAI = ("colossalai", "einops", "galore_torch", "bitsandbytes")
_VLLM_FROM, _VLLM_BELOW = 32, 37  # Releases 0.N. Its interface changes between them.


def require_extras(settings: StageSettings) -> None:
    """Refuse a stage that this machine lacks a package for."""
    if "ray" in settings.extras() and find_spec("ray") is None:
        raise InputError("The placement `ray` needs Ray, which is not installed: pip install 'ray>=2.61,<2.62'")
    if "qlora" in settings.extras() and find_spec("bitsandbytes") is None:
        raise InputError("load_in_4bit needs bitsandbytes, which is not installed: pip install bitsandbytes")
    if "vllm" in settings.extras():
        require_vllm()
    if "colossalai" in settings.extras():
        require_colossalai()
    if "lm-eval" in settings.extras() and find_spec("lm_eval") is None:
        raise InputError("A suite is a task of lm-eval, which is not installed: pip install 'lm-eval>=0.4.13,<0.5'")


def require_vllm() -> None:
    remedy = f"pip install 'vllm>=0.{_VLLM_FROM},<0.{_VLLM_BELOW}'"
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise InputError(f"The rollout engine `vllm` needs vLLM, which is not installed: {remedy}") from None
    if not version.startswith(tuple(f"0.{minor}." for minor in range(_VLLM_FROM, _VLLM_BELOW))):
        raise InputError(f"The rollout engine `vllm` was not written for vLLM {version}, which is installed: {remedy}")


def require_colossalai() -> None:
    if missing := [name for name in _COLOSSALAI if find_spec(name) is None]:
        raise InputError(
            f"The colossalai strategies need ColossalAI, and {missing[0]} is missing. Install it without its own pins, "
            "which would downgrade torch: pip install --no-deps colossalai==0.5.0 einops galore_torch bitsandbytes"
        )
