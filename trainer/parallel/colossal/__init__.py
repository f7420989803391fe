"""ColossalAI's ZeRO and Gemini, through its Booster. These files reach into release 0.5.0, which is pinned."""

import logging
import warnings

import torch

from kfp_rlhf.trainer.errors import InputError

try:
    with warnings.catch_warnings(action="ignore"):  # It lists each optional package that it did not find.
        import colossalai.booster.plugin  # noqa: F401
except ModuleNotFoundError as error:
    raise InputError(
        f"The colossalai strategies need ColossalAI, and {error.name} is missing. Install it without its own pins, "
        "which would downgrade torch: pip install --no-deps colossalai==0.5.0 einops galore_torch bitsandbytes"
    ) from None

logging.getLogger("colossalai").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", "TypedStorage is deprecated")
warnings.filterwarnings("ignore", "`torch.distributed.(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated")

if not torch.cuda.is_available():
    from kfp_rlhf.trainer.parallel.colossal.cpu import stand_in_for_a_gpu

    stand_in_for_a_gpu()
