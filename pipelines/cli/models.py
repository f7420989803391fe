"""`rlhf generate` and `rlhf score`. torch is imported only once it is needed."""

from typing import Annotated, Any

from cyclopts import Parameter

from kfp_rlhf.pipelines.cli.flags import Json, with_flags
from kfp_rlhf.pipelines.cli.results import print_json, print_result
from kfp_rlhf.pipelines.recipe.wiring import PRODUCTION
from kfp_rlhf.pipelines.run.roots import default_root
from kfp_rlhf.trainer.config.commands import GenerateSettings, ScoreSettings
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.store import Registry, locate


@with_flags(GenerateSettings)
def generate(
    prompt: Annotated[str, Parameter(help="The user's turn, or the text to continue.")],
    /,
    *,
    root: Annotated[str | None, Parameter(help="Where `--model production` is looked up.")] = None,
    as_json: Json = False,
    **values: Any,
) -> None:
    if values.get("model") == PRODUCTION:
        values["model"] = Registry(locate(root or default_root())).require_production().artifact
    settings = GenerateSettings.parse(values, "rlhf generate")
    from kfp_rlhf.trainer.tools import inference

    result = inference.generate(settings, prompt)
    print_result(result, result["reply"], as_json)


@with_flags(ScoreSettings)
def score(*, as_json: Json = False, **values: Any) -> None:
    settings = ScoreSettings.parse(values, "rlhf score")
    from kfp_rlhf.trainer.tools import inference

    result = inference.score(settings)
    if as_json:
        print_json(result)
        return
    for row in result.pop("rows"):
        print(*(f"{value:.4f}" if isinstance(value, float) else value for value in row.values()), sep="\t")
    log.info("  ".join(f"{name} {value:.4g}" for name, value in result.items() if isinstance(value, int | float)))
