"""Explains a lack of memory or disk space, which each library reports in its own way, and says what to change."""

import contextlib
import os
import re
import traceback
from collections.abc import Iterator

from kfp_rlhf.trainer.errors import NO_ROOM, InputError, RlhfError, first_line
from kfp_rlhf.trainer.store import cache_folder

LESS_MEMORY = "lower micro_batch_tokens, or set lora_rank, or shard the model with strategy fsdp"

_NO_MEMORY = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.IGNORECASE
)
# By the first of these frames that the traceback has. Its text also holds the frames of a remote process.
_REMEDIES = {
    r'vllm_engine\.py", line \d+, in update_weights': "while vLLM took its share. Lower vllm_gpu_memory_utilization",
    r'generation/sampler\.py"': (
        "while sampling replies. Lower sampler_batch_size, which changes no result, or max_new_tokens"
    ),
    r'parallel/\S+\.py", line \d+, in (backward|map)\b': (
        "in a pass through the model. Lower micro_batch_tokens, or in training set gradient_checkpointing: neither "
        "changes the result. If one row is too much, lower max_length"
    ),
    "": "for the weights or their optimizer. Set lora_rank, or shard them over more processes with strategy fsdp",
}


@contextlib.contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """Raises InputError for a lack of either, since a retry would end the same way."""
    try:
        yield
    except RlhfError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
            frames = "".join(traceback.format_exception(error))
            remedy = next(text for frame, text in _REMEDIES.items() if re.search(frame, frames))
            raise InputError(f"Out of memory {remedy}. ({first_line(error)[:300]}.)") from None
        for reason in map(os.strerror, NO_ROOM):
            if reason in str(error):
                raise InputError(
                    f"Cannot write in the cache, {cache_folder()}: {reason}. Make room there, or set RLHF_CACHE to "
                    "another folder. The same command then resumes."
                ) from None
        raise
