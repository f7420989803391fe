"""Replaying a step as a CUDA graph, so that its hundreds of small kernels take one launch."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphStep:
    """A step that reads the same tensors each time, and is safe to repeat. Each call overwrites the last result.

    The first call runs the step, so that it compiles and allocates what it keeps. The second looks whether it ever
    waits for the GPU, as dynamic rotary scaling and some experts' kernels do. Such a step cannot be recorded, and goes
    on running from Python. Any other is recorded by the third call.
    """

    def __init__(self) -> None:
        self.calls, self.waits = 0, False
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[], Tensor]) -> Tensor:
        self.calls += 1
        if self.calls == 1 or self.waits:
            return step()
        if self.calls == 2:
            return self._watched(step)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            # Other threads go on using the GPU: NCCL's watchdog, for one.
            with torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
                self.result = step()
        self.graph.replay()
        return self.result

    def _watched(self, step: Callable[[], Tensor]) -> Tensor:
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # It says that it is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            return step()
        except RuntimeError:  # An error of another kind comes again below.
            self.waits = True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        return step()
