"""torchrun for any module, with its rendezvous on the loopback interface."""

import sys

from torch.distributed.run import parse_args

from kfp_rlhf.trainer.torchrun import run_ranks

run_ranks(parse_args(sys.argv[1:]))
