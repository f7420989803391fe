"""A recipe's graph as a WorkflowTemplate or a CronWorkflow for plain Argo Workflows."""

import json
from typing import Any

from kfp_rlhf.components.launch.manifest import secret_variable
from kfp_rlhf.components.launch.settings import POD_NAME_VARIABLE, STEP_ACCOUNT
from kfp_rlhf.components.launch.shapes import MOUNT_KEYS
from kfp_rlhf.components.steps import YES
from kfp_rlhf.pipelines.backends import argo_step
from kfp_rlhf.pipelines.backends.argo_step import INPUTS, OUTPUTS
from kfp_rlhf.pipelines.backends.graph import From, Graph, Parameter, RunId, Task, build_graph
from kfp_rlhf.pipelines.recipe import Recipe
from kfp_rlhf.pipelines.run.lost_steps import RETRY_STRATEGY
from kfp_rlhf.pipelines.run.step_pods import STEP_REQUESTS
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
    """With no starting deadline, Argo makes up no run that it missed, in an outage or during the run before."""
    cron = CronWorkflow(**_workflow(recipe, root), schedules=[schedule], timezone="UTC", concurrency_policy="Forbid")
    return str(cron.to_yaml())


def _workflow(recipe: Recipe, root: str | None) -> dict[str, Any]:
    recipe.require_no_credentials(root)
    graph = build_graph(recipe.on(None), root)
    cluster = graph.pods.cluster
    own = {"containers": "supervisor"} if cluster.argo_initless else {"initContainers": "init", "containers": "wait"}
    return {
        "name": graph.name,
        "namespace": cluster.namespace,
        "entrypoint": "run",
        "on_exit": "exit",
        "service_account_name": STEP_ACCOUNT,
        "arguments": argo.Arguments(parameters=list(map(_declared, graph.parameters.values()))),
        "image_pull_secrets": cluster.image_pull_secrets or None,
        "node_selector": cluster.node_selector or None,
        "tolerations": list(map(argo.Toleration.model_validate, cluster.tolerations)) or None,
        "pod_priority_class_name": cluster.priority_class,
        "security_context": argo.PodSecurityContext.model_validate(_POD_SECURITY),
        "pod_spec_patch": json.dumps({key: [{"name": own[key], "securityContext": _LOCKED_DOWN}] for key in own}),
        "pod_metadata": argo.Metadata(
            labels=cluster.labels() or None, annotations={"sidecar.istio.io/inject": "false"}
        ),
        "volumes": list(map(argo.Volume.model_validate, _volumes(graph, as_mounts=False))) or None,
        "templates": [
            argo.Template(name="run", dag=argo.DAGTemplate(tasks=list(map(_task, graph.tasks)))),
            argo.Template(name="exit", dag=argo.DAGTemplate(tasks=[_task(graph.last)])),
            *(_template(task, graph) for task in (*graph.tasks, graph.last)),
        ],
    }


def _declared(parameter: Parameter) -> argo.Parameter:
    default = parameter.default
    value = default if isinstance(default, str | None) else json.dumps(default)
    return argo.Parameter(name=parameter.name, value=value, description=parameter.description)


def _task(task: Task) -> argo.DAGTask:
    """A task whose condition fails is skipped, and those that wait for its success are then left out."""
    return argo.DAGTask(
        name=_name(task.name),
        template=_name(task.name),
        depends=" && ".join(f"{_name(before)}.Succeeded" for before in task.after) or None,
        when=" && ".join(f"{_value(condition)} == {YES}" for condition in task.conditions) or None,
        arguments={"parameters": [{"name": name, "value": _value(each)} for name, each in task.arguments.items()]},
    )


def _template(task: Task, graph: Graph) -> argo.Template:
    """Arguments reach the step as files, since Kubernetes rewrites `$(NAME)` in a command line and in variables."""
    texts = {name: f"{{{{inputs.parameters.{name}}}}}" for name in task.arguments}
    files = [{"name": name, "path": f"{INPUTS}/{name}", "raw": {"data": text}} for name, text in texts.items()]
    outputs = [{"name": name, "valueFrom": {"path": f"{OUTPUTS}/{name}"}} for name in task.component.outputs]
    environment = [
        {"name": POD_NAME_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        *({"name": name, "value": text} for name, text in graph.pods.variables().items()),
        *(secret_variable(name, secret, key) for secret, keys in task.secrets.items() for name, key in keys.items()),
    ]
    return argo.Template(
        name=_name(task.name),
        inputs={"parameters": [{"name": name} for name in task.arguments], "artifacts": files},
        outputs={"parameters": outputs},
        retry_strategy=RETRY_STRATEGY,
        container={
            "image": "{{workflow.parameters.launcher_image}}",
            "command": ["python3", "-m", argo_step.__name__, task.component.name, INPUTS, OUTPUTS],
            "env": environment,
            "securityContext": _LOCKED_DOWN,
            "resources": {"requests": STEP_REQUESTS},
            "volumeMounts": _volumes(graph, as_mounts=True) or None,
        },
    )


def _volumes(graph: Graph, as_mounts: bool) -> list[dict[str, Any]]:
    """A recipe gives a volume and its mount as one mapping, and Kubernetes takes them apart."""
    return [
        {key: value for key, value in volume.items() if (key in MOUNT_KEYS) == as_mounts} | {"name": f"shared-{number}"}
        for number, volume in enumerate(graph.pods.volumes)
    ]


def _value(argument: object) -> str:
    if isinstance(argument, Parameter):
        return f"{{{{workflow.parameters.{argument.name}}}}}"
    if isinstance(argument, From):
        return f"{{{{tasks.{_name(argument.task)}.outputs.parameters.{argument.output}}}}}"
    return "{{workflow.uid}}" if isinstance(argument, RunId) else str(argument)


def _name(task: str) -> str:
    return task.replace("_", "-")
