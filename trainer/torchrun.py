"""torchrun for the trainer: `python -m kfp_rlhf.trainer.torchrun [TORCHRUN OPTIONS] STAGE SETTINGS_AS_JSON`.

A worker that fails says why. This leaves out the page of tracebacks that torchrun would print after it.
"""

import logging
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError


def main(arguments: list[str]) -> None:
    *options, stage, settings = arguments
    logging.disable(logging.ERROR)
    # torchrun would read `$$` and `${local_rank}` in an argument as its own macros.
    settings = settings.replace("$", "\\u0024")
    try:
        run.run(run.parse_args([*options, "--module", "kfp_rlhf.trainer", stage, settings]))
    except ChildFailedError:
        sys.exit(1)
    except SignalException as signal:
        sys.exit(128 + signal.sigval)


if __name__ == "__main__":
    main(sys.argv[1:])
