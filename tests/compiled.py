"""What a compiled file says, read back with no help from the code that wrote it."""

import re


def kfp_steps(pipeline):
    """For each step: where each argument comes from, the conditions on it, and the steps that it waits for."""
    steps = {}

    def walk(dag, inputs, conditions, waits):
        def origin(parameter):
            if "taskOutputParameter" in parameter:
                source = parameter["taskOutputParameter"]
                return f"{name_of(source['producerTask'])}.{source['outputParameterKey']}"
            if "componentInputParameter" in parameter:
                return inputs[parameter["componentInputParameter"]]
            return parameter["runtimeValue"]["constant"].replace("{{$.pipeline_job_uuid}}", "run id")

        def name_of(key):
            return dag["tasks"][key]["taskInfo"]["name"].replace("_", "-")

        for key, task in dag["tasks"].items():
            arguments = {name: origin(each) for name, each in task.get("inputs", {}).get("parameters", {}).items()}
            policy = task.get("triggerPolicy", {})
            own = [arguments[name] for name in re.findall(r"\['(.*?)'\] == 'yes'", policy.get("condition", ""))]
            before = waits | {name_of(each) for each in task.get("dependentTasks", [])}
            component = pipeline["components"][task["componentRef"]["name"]]
            if "dag" in component:
                walk(component["dag"], arguments, conditions + own, before)
                continue
            steps[name_of(key)] = {
                "arguments": {
                    name: each
                    for name, each in arguments.items()
                    if name in component["inputDefinitions"]["parameters"]
                },
                "conditions": conditions,
                "after": "anything" if policy.get("strategy") == "ALL_UPSTREAM_TASKS_COMPLETED" else before,
            }

    parameters = pipeline["root"]["inputDefinitions"]["parameters"]
    walk(pipeline["root"]["dag"], {name: f"parameter {name}" for name in parameters}, [], set())
    return _with_ancestors(steps)


def argo_steps(spec):
    def origin(text):
        text = re.sub(r"^\{\{workflow\.parameters\.(\w+)\}\}$", r"parameter \1", text)
        return re.sub(r"^\{\{tasks\.(.+)\.outputs\.parameters\.(\w+)\}\}$", r"\1.\2", text).replace(
            "{{workflow.uid}}", "run id"
        )

    steps = {}
    for template in (spec["entrypoint"], spec["onExit"]):
        for task in argo_template(spec, template)["dag"]["tasks"]:
            waits = set(re.findall(r"([\w-]+)\.Succeeded", task.get("depends", "")))
            steps[task["name"]] = {
                "arguments": {each["name"]: origin(each["value"]) for each in task["arguments"]["parameters"]},
                "conditions": [origin(each) for each in re.findall(r"(\S+) == yes", task.get("when", ""))],
                "after": "anything" if template == spec["onExit"] else waits,
            }
    return _with_ancestors(steps)


def argo_template(spec, name):
    [template] = [each for each in spec["templates"] if each["name"] == name]
    return template


def _with_ancestors(steps):
    def ancestors(name):
        return {each for parent in steps[name]["after"] for each in (parent, *ancestors(parent))}

    return {
        name: step if step["after"] == "anything" else step | {"after": ancestors(name)} for name, step in steps.items()
    }
