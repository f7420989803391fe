"""Makes a KFP component of a definition.

KFP reads a function's signature, and copies its source into the pipeline. So this writes that source: a signature, and
a body that only imports and calls.
"""

import linecache
from typing import Any, NamedTuple

from kfp import dsl

from kfp_rlhf.components.definitions import ARTIFACT_TYPES, OUTPUT, Component
from kfp_rlhf.components.launch.settings import LAUNCHER_IMAGE

_SOURCE = """\
def {name}(
{parameters}) -> {returns}:
    {description!r}
    arguments = dict(locals(), **{constants!r})
    from kfp_rlhf.components.container import call_from_kfp

    return call_from_kfp({function!r}, arguments)
"""


def to_kfp(component: Component) -> Any:
    source = _source(component)
    file = f"<component {component.name} {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # For inspect.getsource.
    names: dict[str, Any] = {**vars(dsl), "NamedTuple": NamedTuple, "__name__": __name__}
    exec(compile(source, file, "exec"), names)
    return dsl.component(names[component.name], base_image=LAUNCHER_IMAGE, install_kfp_package=False)


def _source(component: Component) -> str:
    inputs = component.inputs.items()
    parameters = [
        *(f"{name}: {each.type}" for name, each in inputs if each.default is None),
        *(f"{name}: Output[{ARTIFACT_TYPES[name]}]" for name in component.shows),
        *(f"{name}: {each.type} = {each.default!r}" for name, each in inputs if each.default is not None),
    ]
    fields = ", ".join(f"{name}=str" for name in component.outputs)
    returns = "str" if component.outputs == (OUTPUT,) else f'NamedTuple("Outputs", {fields})'
    values = component._asdict() | {"parameters": "".join(f"    {each},\n" for each in parameters), "returns": returns}
    return _SOURCE.format(**values)
