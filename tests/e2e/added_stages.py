"""As `sitecustomize`, it has Python find the files in $E2E_STAGES as if they were in `trainer/config/stages`."""

import os
import sys
from importlib.machinery import PathFinder


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "kfp_rlhf.trainer.config.stages":
            return None
        spec = PathFinder.find_spec(name, path, target)
        spec.submodule_search_locations.append(os.environ["E2E_STAGES"])
        return spec


sys.meta_path.insert(0, Finder)
