"""Checks that a stage has the GPUs that it asked for. Without them it would silently train on the CPU, for weeks."""

from kfp_rlhf.trainer.errors import RlhfError, first_line

GPUS_VARIABLE = "RLHF_GPUS"


def require_gpus(asked: int) -> None:
    """Missing GPUs are no InputError, since a job that starts again may get a working node."""
    if not asked:
        return
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # The second is that of a torch built for the CPU.
        raise RlhfError(
            f"gpus is {asked}, but CUDA does not start: {first_line(error).partition('. ')[0]}. The node needs an "
            f"NVIDIA driver for torch {torch.__version__}, where the loader finds it. To use the CPU, set gpus to 0."
        ) from None
    if (found := torch.cuda.device_count()) < asked:
        raise RlhfError(f"gpus is {asked}, but CUDA finds {found}. Check the node, and CUDA_VISIBLE_DEVICES.")
