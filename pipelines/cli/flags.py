"""Gives a command one flag for each field of a settings class."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter, Token

from kfp_rlhf.trainer.config import Settings, anchored, read_yaml, with_underscores

F = TypeVar("F", bound=Callable[..., None])

Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print the result as JSON.")]
Config = Annotated[Path | None, Parameter(help="A YAML file of settings. Flags override it.")]


def with_flags(settings: type[Settings]) -> Callable[[F], F]:
    """The command takes the flags that were given as `**values`, and leaves defaults and checks to the class."""

    def decorate(command: F) -> F:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        flags = []
        for name, field in sorted(settings.model_fields.items(), key=lambda item: not item[1].is_required()):
            # To the parser nothing is required, since --config may give it.
            help_text = f"{field.description} [required]" if field.is_required() else field.description
            default = None if field.is_required() or field.default in ([], {}) else field.default
            kind: Any = field.annotation
            parameter = Parameter(help=help_text, converter=_whole if kind in (int, int | None) else None)
            annotation: Any = Annotated[kind | None if default is None else kind, parameter]
            flags.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
            )
        positional = [parameter for parameter in own if parameter.kind is not parameter.KEYWORD_ONLY]
        signature = inspect.Signature([*positional, *flags, *own[len(positional) :]])
        command.__signature__ = signature  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return command

    return decorate


def _whole(_: object, tokens: Sequence[Token]) -> int:
    """The parser's own conversion would round 2.7, and read 2.000 as 2."""
    try:
        return int(tokens[0].value)
    except ValueError:
        raise ValueError("It should be a whole number.") from None


def read_config(path: Path | None, settings: type[Settings]) -> dict[str, Any]:
    if path is None:
        return {}
    return anchored(with_underscores(read_yaml(path), str(path)), settings, path.absolute().parent)
