"""A recipe's graph as a WorkflowTemplate or a CronWorkflow for plain Argo Workflows."""

import json
from typing import Any

from kfp_rlhf.components.launch.settings import POD_NAME_VARIABLE, STEP_ACCOUNT
from kfp_rlhf.components.step import YES
from kfp_rlhf.pipelines.argo_step import INPUTS, OUTPUTS
from kfp_rlhf.pipelines.graph import ALL_COMPONENTS, From, Graph, Parameter, RunId, Task, build_graph
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.trainer.errors import InputError

try:
    from hera.workflows import CronWorkflow, WorkflowTemplate
    from hera.workflows import models as argo
except ImportError:
    raise InputError("The target argo needs Hera: pip install hera") from None

# The `restricted` Pod Security level. It goes on every container, Argo's own two included.
_LOCKED_DOWN = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_POD_SECURITY = {"runAsNonRoot": True, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}}


def workflow_template(recipe: Recipe, root: str | None) -> str:
    return str(WorkflowTemplate(**_workflow(recipe, root)).to_yaml())


def cron_workflow(recipe: Recipe, root: str, schedule: str) -> str:
    """With no starting deadline, Argo makes up no run that it missed."""
    cron = CronWorkflow(**_workflow(recipe, root), schedules=[schedule], timezone="UTC", concurrency_policy="Forbid")
    return str(cron.to_yaml())


def _workflow(recipe: Recipe, root: str | None) -> dict[str, Any]:
    graph = build_graph(recipe.on(None), root)
    chain = zip([None, *graph.tasks], graph.tasks, strict=False)
    return {
        "name": graph.name,
        "namespace": graph.cluster.namespace,
        "entrypoint": "run",
        "on_exit": "exit",
        "service_account_name": STEP_ACCOUNT,
        "arguments": argo.Arguments(parameters=list(map(_declared, graph.parameters.values()))),
        "image_pull_secrets": graph.cluster.image_pull_secrets or None,
        "security_context": argo.PodSecurityContext.model_validate(_POD_SECURITY),
        "pod_spec_patch": json.dumps(
            {
                "initContainers": [{"name": "init", "securityContext": _LOCKED_DOWN}],
                "containers": [{"name": "wait", "securityContext": _LOCKED_DOWN}],
            }
        ),
        "pod_metadata": argo.Metadata(annotations={"sidecar.istio.io/inject": "false"}),
        "volumes": [argo.Volume.model_validate(volume) for volume, _ in _shared_volumes(graph)] or None,
        "templates": [
            argo.Template(name="run", dag=argo.DAGTemplate(tasks=[_task(task, before) for before, task in chain])),
            argo.Template(name="exit", dag=argo.DAGTemplate(tasks=[_task(graph.last, None)])),
            *(_container(task, graph) for task in (*graph.tasks, graph.last)),
        ],
    }


def _declared(parameter: Parameter) -> argo.Parameter:
    default = parameter.default
    value = default if isinstance(default, str | None) else json.dumps(default)
    return argo.Parameter(name=parameter.name, value=value, description=parameter.description)


def _task(task: Task, before: Task | None) -> argo.DAGTask:
    # A task whose condition fails is skipped, and those that wait for its success are then left out.
    return argo.DAGTask(
        name=_name(task.name),
        template=_name(task.name),
        depends=f"{_name(before.name)}.Succeeded" if before else None,
        when=" && ".join(f"{_value(condition)} == {YES}" for condition in task.conditions) or None,
        arguments=argo.Arguments(
            parameters=[argo.Parameter(name=name, value=_value(each)) for name, each in task.arguments.items()]
        ),
    )


def _container(task: Task, graph: Graph) -> argo.Template:
    """Arguments reach the step as files, since Kubernetes rewrites `$(NAME)` in a command line and in variables."""
    outputs = ALL_COMPONENTS[task.component].component_spec.outputs
    return argo.Template(
        name=_name(task.name),
        inputs=argo.Inputs(
            parameters=[argo.Parameter(name=name) for name in task.arguments],
            artifacts=[
                argo.Artifact(
                    name=name, path=f"{INPUTS}/{name}", raw=argo.RawArtifact(data=f"{{{{inputs.parameters.{name}}}}}")
                )
                for name in task.arguments
            ],
        ),
        outputs=argo.Outputs(
            parameters=[
                argo.Parameter(name=name, value_from=argo.ValueFrom(path=f"{OUTPUTS}/{name}"))
                for name, output in outputs.items()
                if output.type == "String"
            ]
        ),
        # Only a lost pod is an error to Argo. The launcher that starts again finds its job.
        retry_strategy=argo.RetryStrategy(limit=argo.IntOrString(2), retry_policy="OnError"),
        container=argo.Container.model_validate(
            {
                "image": "{{workflow.parameters.launcher_image}}",
                "command": ["python3", "-m", "kfp_rlhf.pipelines.argo_step", task.component, INPUTS, OUTPUTS],
                "env": _environment(task, graph),
                "securityContext": _LOCKED_DOWN,
                "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
                "volumeMounts": [mount for _, mount in _shared_volumes(graph)] or None,
            }
        ),
    )


def _environment(task: Task, graph: Graph) -> list[dict[str, Any]]:
    return [
        {"name": POD_NAME_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        *({"name": name, "value": text} for name, text in graph.variables().items()),
        *(
            {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}
            for secret, keys in task.secrets.items()
            for key, name in keys.items()
        ),
    ]


def _shared_volumes(graph: Graph) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """Each claim as a volume and its mount."""
    return [
        (
            {"name": f"shared-{number}", "persistentVolumeClaim": volume["persistentVolumeClaim"]},
            {"name": f"shared-{number}", "mountPath": volume["mountPath"], "subPath": volume.get("subPath")},
        )
        for number, volume in enumerate(graph.claims())
    ]


def _value(argument: object) -> str:
    if isinstance(argument, Parameter):
        return f"{{{{workflow.parameters.{argument.name}}}}}"
    if isinstance(argument, From):
        return f"{{{{tasks.{_name(argument.task)}.outputs.parameters.{argument.output}}}}}"
    return "{{workflow.uid}}" if isinstance(argument, RunId) else str(argument)


def _name(task: str) -> str:
    return task.replace("_", "-")
