"""Each module in this folder declares the stage of its name. Nothing else is needed to register one."""

import importlib
import pkgutil

from kfp_rlhf.trainer.config.declaration import StageSettings


def _declared_in(name: str) -> type[StageSettings]:
    classes = [each for each in vars(importlib.import_module(f"{__name__}.{name}")).values() if isinstance(each, type)]
    found = [each for each in classes if issubclass(each, StageSettings) and vars(each).get("stage") == name]
    if len(found) != 1:
        raise TypeError(f"{__name__}.{name} must have one subclass of StageSettings whose `stage` is '{name}'.")
    return found[0]


_DECLARED = [_declared_in(module.name) for module in pkgutil.iter_modules(__path__)]
STAGES = {settings.stage: settings for settings in sorted(_DECLARED, key=lambda settings: settings.phase)}
