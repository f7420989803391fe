import sys

from kfp_rlhf.pipelines.cli import main

sys.exit(main())
