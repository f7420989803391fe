"""Runs a component's own function in an Argo pod: `python -m kfp_rlhf.pipelines.argo_step COMPONENT INPUTS OUTPUTS`.

Each file in the first folder is an argument, and each output becomes a file in the second.
"""

import json
import sys
from pathlib import Path
from typing import Any

from kfp import dsl

from kfp_rlhf.components.step import recorded
from kfp_rlhf.pipelines.graph import ALL_COMPONENTS
from kfp_rlhf.trainer.errors import InputError

INPUTS, OUTPUTS = "/tmp/inputs", "/tmp/outputs"
_ARTIFACTS = {"metrics": dsl.Metrics, "summary": dsl.Markdown, "report": dsl.HTML}


def main(name: str, inputs: Path, outputs: Path) -> None:
    component = ALL_COMPONENTS[name]
    spec = component.component_spec
    with recorded():
        arguments = {file.name: _read(file, spec.inputs[file.name].type) for file in inputs.iterdir()}
    outputs.mkdir(parents=True, exist_ok=True)
    artifacts = {key: kind(uri=str(outputs / key)) for key, kind in _ARTIFACTS.items() if key in spec.outputs}
    result = component.python_func(**arguments, **artifacts)
    for key, text in ({"Output": result} if isinstance(result, str) else result._asdict()).items():
        (outputs / key).write_text(text, encoding="utf-8")


def _read(file: Path, kind: str) -> Any:
    """To Argo every parameter is text."""
    text = file.read_text(encoding="utf-8")
    if kind == "String":
        return text
    if kind == "Integer":
        if not text.strip().isdecimal():
            raise InputError(f"The parameter {file.name} is '{text}', but it should be a whole number.")
        return int(text)
    try:
        return json.loads(text) if text.lstrip().startswith("[") else [text] * bool(text)
    except ValueError:
        raise InputError(f'The parameter {file.name} should be one address, or a list such as ["a", "b"].') from None


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
