"""A recipe's graph as a Kubeflow pipeline. The recipe's values are the defaults of its parameters."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

from kfp import compiler, dsl, kubernetes

from kfp_rlhf.components.step import YES
from kfp_rlhf.pipelines.graph import ALL_COMPONENTS, From, Graph, Parameter, RunId, Task, build_graph
from kfp_rlhf.pipelines.recipe import Recipe


def compile_pipeline(recipe: Recipe, path: Path, root: str | None = None, in_pods: bool = True) -> None:
    """The stages run as PyTorchJobs, unless the recipe's `cluster` names another launcher.

    Steps that are not `in_pods` keep the environment of whoever runs them.
    """
    graph = build_graph(recipe.on(None), root)

    def pipeline(*values: Any) -> None:
        builder = _Builder(graph, dict(zip(graph.parameters, values, strict=True)), in_pods)
        with dsl.ExitHandler(builder.add(graph.last), name="run"), contextlib.ExitStack() as scopes:
            previous, entered = None, 0
            for task in graph.tasks:
                for condition in task.conditions[entered:]:
                    scopes.enter_context(dsl.If(builder.value(condition) == YES, name=f"{condition.task} says yes"))
                added, entered = builder.add(task), len(task.conditions)
                previous = added.after(previous) if previous else added

    # KFP reads the parameters from a function's signature, and their descriptions from its docstring.
    pipeline.__signature__ = inspect.Signature(list(map(_declared, graph.parameters.values())))  # type: ignore[attr-defined]
    described = "".join(f"    {each.name}: {each.description}\n" for each in graph.parameters.values())
    pipeline.__doc__ = f"kfp-rlhf: {', '.join(recipe.steps)}.\n\nArgs:\n{described}"
    compiler.Compiler().compile(dsl.pipeline(pipeline, name=graph.name), str(path))


def _declared(parameter: Parameter) -> inspect.Parameter:
    default = parameter.default
    return inspect.Parameter(
        parameter.name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=inspect.Parameter.empty if default is None else default,
        annotation=list[str] if isinstance(default, list) else int if isinstance(default, int) else str,
    )


class _Builder:
    def __init__(self, graph: Graph, parameters: dict[str, Any], in_pods: bool) -> None:
        self.graph, self.parameters, self.in_pods = graph, parameters, in_pods
        self.tasks: dict[str, dsl.PipelineTask] = {}

    def value(self, argument: object) -> Any:
        if isinstance(argument, Parameter):
            return self.parameters[argument.name]
        if isinstance(argument, From):
            return self.tasks[argument.task].outputs[argument.output]
        return dsl.PIPELINE_JOB_ID_PLACEHOLDER if isinstance(argument, RunId) else argument

    def add(self, task: Task) -> dsl.PipelineTask:
        added = ALL_COMPONENTS[task.component](**{name: self.value(each) for name, each in task.arguments.items()})
        added.set_display_name(task.name).set_container_image(self.parameters["launcher_image"])
        # KFP's cache cannot see new bytes behind an old URI. Fingerprints can, and a stage reuses its own output.
        added.set_caching_options(False)
        if self.in_pods:
            self._configure_pod(added, task)
        self.tasks[task.name] = added
        return added

    def _configure_pod(self, added: dsl.PipelineTask, task: Task) -> None:
        # KFP sets the rest of what the `restricted` Pod Security level asks for.
        kubernetes.set_security_context(added, run_as_non_root=True)
        for name, value in self.graph.variables().items():
            added.set_env_variable(name, value)
        for secret, keys in task.secrets.items():
            kubernetes.use_secret_as_env(added, secret, keys)
        if self.graph.cluster.image_pull_secrets:
            kubernetes.set_image_pull_secrets(added, self.graph.cluster.image_pull_secrets)
        for volume in self.graph.claims():
            claim = volume["persistentVolumeClaim"]["claimName"]
            kubernetes.mount_pvc(added, claim, volume["mountPath"], volume.get("subPath", ""))
