"""The settings of the parts of a recipe that are no stage's."""

from typing import Annotated, Literal

from pydantic import Field

from kfp_rlhf.components.launch.settings import LAUNCHER_IMAGE, LaunchSettings
from kfp_rlhf.components.launch.shapes import Endpoint, Image, Name, matching
from kfp_rlhf.trainer.config import Settings
from kfp_rlhf.trainer.config.base import Uri


class Head(Settings):
    """The keys of a recipe that are not sections."""

    name: Annotated[
        str, matching(r"[a-z0-9]([a-z0-9-]{0,38}[a-z0-9])?", "a name has up to 40 lower-case letters, digits and '-'")
    ]
    """The name of the pipeline and of its schedule. By default the file's."""
    model: Uri | None = None
    """The base model: a hub name (`NAME` or `NAME@REVISION`), a folder or an artifact."""
    approval: Literal["auto", "manual"] = "auto"
    """With `manual`, a run that would promote ends as `held`, and its candidate waits for `rlhf approve`."""


class ClusterSettings(LaunchSettings):
    """Where the stages run. All but the last two are also flags, and keys of a stage's own section."""

    launcher_image: Image = LAUNCHER_IMAGE
    """The image of the pipeline's own steps."""
    argo_initless: bool = False
    """Whether Argo's controller has `initlessPod` enabled, which gives its own containers other names."""


class NotifySettings(Settings):
    """Where a run's outcome goes."""

    webhook: Endpoint | None = Field(None, repr=False)
    """For `rlhf run`, an address to POST the outcome to, as JSON. The variable RLHF_WEBHOOK overrides it."""
    secret: Name | None = Field(None, repr=False)
    """For a compiled pipeline, a Secret whose key RLHF_WEBHOOK holds the address."""
