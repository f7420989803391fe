"""`rlhf init`."""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from kfp_rlhf.pipelines.recipe.schema import SCHEMA
from kfp_rlhf.trainer.errors import InputError
from kfp_rlhf.trainer.log import log

TEMPLATE = SCHEMA.parent / "recipe" / "template.yaml"


def init(file: Annotated[Path, Parameter(help="The file to write.")] = Path("recipe.yaml"), /) -> None:
    if file.is_dir():
        raise InputError(f"{file} is a folder. Name the file to write, as in: rlhf init {file / 'recipe.yaml'}")
    if file.exists() or file.is_symlink():
        raise InputError(f"{file} exists already, and is left as it is. Name another file.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as recipe:
            recipe.write(f"# yaml-language-server: $schema={SCHEMA.as_uri()}\n{TEMPLATE.read_text(encoding='utf-8')}")
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}.") from None
    print(file)
    log.info(f"Put your model and your data in it, and then run: rlhf check {shlex.quote(str(file))}")
