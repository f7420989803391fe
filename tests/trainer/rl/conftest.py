import os
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

STAND_IN = Path(__file__).parents[2] / "vllm_stand_in"


@pytest.fixture
def vllm_stand_in(monkeypatch):
    """Installs it as `vllm`, not yet imported, for this process and those that it starts."""
    monkeypatch.syspath_prepend(STAND_IN)
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, [str(STAND_IN), os.getenv("PYTHONPATH")]))):
        yield
    for name in ("vllm", "vllm.platforms"):
        sys.modules.pop(name, None)
