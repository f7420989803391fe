"""Makes other systems agree with a root's registry, which stays the truth.

A publisher gets the whole line of models and changes only what differs. So it is safe to repeat, and it makes good
whatever an outage has left undone.
"""

import contextlib
import pkgutil
from typing import Any

from kfp_rlhf.components.launch.api import Api
from kfp_rlhf.components.release.publish.line import Line
from kfp_rlhf.components.release.publish.settings import DESTINATIONS, Destination, PublishSettings
from kfp_rlhf.trainer.errors import Damaged, RlhfError, Stopped, first_line
from kfp_rlhf.trainer.log import log
from kfp_rlhf.trainer.redact import redact
from kfp_rlhf.trainer.store import Location, Registry
from kfp_rlhf.trainer.store.history import REGISTRY
from kfp_rlhf.trainer.store.manifest import Versioned
from kfp_rlhf.trainer.store.runs import Publication

_DESTINATIONS = "publish.json"


class _Kept(Versioned):
    settings: dict[str, Any]


def with_namespace(root: Location, settings: PublishSettings) -> PublishSettings:
    """A service stays in the namespace that it was first given, whatever the kubeconfig of a later command says."""
    if not settings.kserve or settings.kserve.namespace:
        return settings
    earlier = _kept(root).get("kserve", {})
    namespace = earlier["namespace"] if earlier.get("name") == settings.kserve.name else Api().namespace
    return settings.model_copy(update={"kserve": settings.kserve.model_copy(update={"namespace": namespace})})


def keep_destinations(root: Location, settings: PublishSettings) -> None:
    """The root keeps them for the commands that change production and name no recipe."""
    if dropped := sorted(_kept(root).keys() & DESTINATIONS.keys() - settings.destinations().keys()):
        log.info(f"From now on, promotions and rollbacks do not reach {' or '.join(dropped)}.")
    if settings.destinations():
        (root / REGISTRY).write(_DESTINATIONS, _Kept(settings=settings.model_dump(exclude_none=True)).encode())
    elif (root / REGISTRY).read(_DESTINATIONS) is not None:
        (root / REGISTRY).delete([_DESTINATIONS])


def kept_destinations(root: Location) -> PublishSettings:
    kept = _Kept.read(root / REGISTRY, _DESTINATIONS)
    return PublishSettings.parse(kept.settings if kept else {}, f"{root.uri}/{REGISTRY}/{_DESTINATIONS}")


def _kept(root: Location) -> dict[str, Any]:
    """For those who are about to write it again, so it may be damaged."""
    with contextlib.suppress(Damaged):
        if kept := _Kept.read(root / REGISTRY, _DESTINATIONS):
            return kept.settings
    return {}


def publish(
    root: Location, settings: PublishSettings, *, take_over: bool = False, recreate_service: bool = True
) -> dict[str, Publication]:
    """Tells each destination, whatever becomes of the others. `Line` describes the two switches."""
    registry, told, published = Registry(root), None, dict[str, Publication]()
    # If production changes meanwhile, our older news may have been the last that a destination got.
    while settings.destinations() and registry.production and registry.production.name != told:
        told, line = registry.production.name, Line.of(registry, settings.root_uri, take_over, recreate_service)
        published = {name: _tell(name, destination, line) for name, destination in settings.destinations().items()}
        registry.reload()
    return published


def failures(published: dict[str, Publication]) -> list[str]:
    return [f"{name} was not updated: {each.error}" for name, each in published.items() if each.error]


def _tell(name: str, destination: Destination, line: Line) -> Publication:
    try:
        publication = Publication(address=pkgutil.resolve_name(destination.publisher)(destination, line))
    except Stopped:
        raise
    except RlhfError as error:
        publication = Publication(error=str(error))
    except Exception as error:  # A server may answer anything, and production has changed all the same.
        publication = Publication(error=redact(f"{type(error).__name__}: {first_line(error)}."))
    log.info(f"{name}: {publication.error or f'{line.production.name} is published as {publication.address}'}")
    return publication
