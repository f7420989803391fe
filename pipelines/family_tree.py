"""A model's ancestors, as nested records and as indented lines."""

from collections.abc import Iterator
from typing import Any

from kfp_rlhf.components.summary import headline
from kfp_rlhf.trainer.config import STAGES, Use
from kfp_rlhf.trainer.store.artifact import Artifact
from kfp_rlhf.trainer.store.lineage import evaluations, parent
from kfp_rlhf.trainer.store.location import Location
from kfp_rlhf.trainer.store.registry import Registry

Node = dict[str, Any]


def family_tree(artifact: Artifact, root: Location) -> Node:
    """An ancestor that several lines share is spelt out once, and named by its address after that."""
    history, judged = list(Registry(root).history()), list(evaluations(root))
    seen: set[str] = set()

    def node(artifact: Artifact) -> Node:
        seen.add(artifact.uri)
        manifest, content = artifact.manifest, f"sha256:{artifact.content('model/')}"
        inputs, unshown = [], set(STAGES[manifest.stage].marked(*Use))
        for setting, entries in manifest.inputs.items():
            for entry in entries:
                found = parent(setting, entry)
                if found and found.manifest.stage == "prepare":  # It keeps its own split.
                    unshown.add("heldout_fraction")
                made = {"made_by": node(found)} if found and found.uri not in seen else {}
                inputs.append({"setting": setting, **entry.model_dump(), **made})
        verdicts = [
            {"evaluation": each.uri, **{name: each.metrics[name] for name in ("passed", "win_rate", "reasons")}}
            | {"promoted_as": [e.version for e in history if e.evaluation == each.uri and e.action == "promote"]}
            for each in judged
            if each.input("model").content == content
        ]
        return {
            "stage": manifest.stage,
            "uri": artifact.uri,
            "result": headline(manifest.stage, artifact.metrics),
            "image": manifest.image,
            "libraries": manifest.libraries,
            "settings": {name: value for name, value in manifest.settings.items() if name not in unshown},
            "verdicts": verdicts,
            "inputs": inputs,
        }

    return node(artifact)


def tree_lines(node: Node) -> Iterator[str]:
    yield f"{node['stage']}  {node['uri']}"
    yield f"  result: {node['result']}"
    for verdict in node["verdicts"]:
        promoted = "".join(f", promoted as version {version}" for version in verdict["promoted_as"])
        yield " ".join(
            [f"  verdict: {'passed' if verdict['passed'] else 'not passed'}{promoted}.", *verdict["reasons"]]
        )
    yield f"  image: {node['image'] or 'none (a local run)'}"
    yield "  settings: " + " ".join(f"{name}={value}" for name, value in node["settings"].items())
    for each in node["inputs"]:
        yield f"  {each['setting']}: {each['uri']}  {each['content']}"
        yield from (f"    {line}" for line in (tree_lines(each["made_by"]) if "made_by" in each else ()))
