"""Calls a pipeline's KFP components in this process, with the arguments that its graph gives them."""

from kfp import dsl

from kfp_rlhf.components.definitions import ARTIFACT_TYPES
from kfp_rlhf.components.kfp_component import to_kfp
from kfp_rlhf.components.steps import YES
from kfp_rlhf.pipelines.backends.graph import From, Parameter, RunId, build_graph
from kfp_rlhf.trainer.store.runs import Run


class GraphRun:
    """A step's summary and report go to files of those names in `folder`."""

    def __init__(self, recipe, root, run_id, folder, **parameters):
        self.graph, self.root, self.run_id, self.folder = build_graph(recipe, root), root, run_id, folder
        self.parameters, self.outputs = parameters, {}
        self.tasks = {task.name: task for task in (*self.graph.tasks, self.graph.last)}

    def call(self, name):
        component, arguments = self.tasks[name].component, self.tasks[name].arguments
        shown = {key: getattr(dsl, ARTIFACT_TYPES[key])(uri=str(self.folder / key)) for key in component.shows}
        values = {key: self._value(each) for key, each in arguments.items()}
        self.outputs[name] = to_kfp(component).python_func(**values, **shown)
        return self.outputs[name]

    def run(self, until=None, meanwhile=lambda: None):
        """Gives the run's result, or the outputs of the step `until`."""
        for name, task in self.tasks.items():
            if all(self._value(condition) == YES for condition in task.conditions):
                self.call(name)
            if name == until:
                return self.outputs[name]
            meanwhile()
        return Run.of(self.root, self.run_id).result()

    def _value(self, argument):
        if isinstance(argument, From):
            output = self.outputs.get(argument.task)
            return getattr(output, argument.output, output)
        if isinstance(argument, Parameter):
            return self.parameters.get(argument.name, argument.default)
        return self.run_id if isinstance(argument, RunId) else argument
