# PIPELINE DEFINITION
# Name: evaluate
# Description: Compare a candidate with a baseline on held-out prompts.
# Inputs:
#    base: str [Default: '']
#    baseline: str
#    data: str
#    judge: str
#    model: str
#    root: str
#    run: str [Default: '']
#    settings: str [Default: '{}']
#    step: str [Default: '']
# Outputs:
#    Output: str
#    metrics: system.Metrics
#    summary: system.Markdown
components:
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      parameters:
        base:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        baseline:
          parameterType: STRING
        data:
          parameterType: STRING
        judge:
          parameterType: STRING
        model:
          parameterType: STRING
        root:
          parameterType: STRING
        run:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        settings:
          defaultValue: '{}'
          isOptional: true
          parameterType: STRING
        step:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        summary:
          artifactType:
            schemaTitle: system.Markdown
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    root: str,\n    data: str,\n    model: str,\n\
          \    baseline: str,\n    judge: str,\n    metrics: Output[Metrics],\n  \
          \  summary: Output[Markdown],\n    base: str = '',\n    settings: str =\
          \ '{}',\n    run: str = '',\n    step: str = '',\n) -> str:\n    'Compare\
          \ a candidate with a baseline on held-out prompts.'\n    arguments = dict(locals(),\
          \ **{'component': 'evaluate'})\n    from kfp_rlhf.components.container import\
          \ call_from_kfp\n\n    return call_from_kfp('kfp_rlhf.components.container:run_component',\
          \ arguments)\n\n"
        image: kfp-rlhf-launcher:0.2.0
pipelineInfo:
  name: evaluate
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: evaluate
        summary:
          artifactSelectors:
          - outputArtifactKey: summary
            producerSubtask: evaluate
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        inputs:
          parameters:
            base:
              componentInputParameter: base
            baseline:
              componentInputParameter: baseline
            data:
              componentInputParameter: data
            judge:
              componentInputParameter: judge
            model:
              componentInputParameter: model
            root:
              componentInputParameter: root
            run:
              componentInputParameter: run
            settings:
              componentInputParameter: settings
            step:
              componentInputParameter: step
        taskInfo:
          name: evaluate
  inputDefinitions:
    parameters:
      base:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      baseline:
        parameterType: STRING
      data:
        parameterType: STRING
      judge:
        parameterType: STRING
      model:
        parameterType: STRING
      root:
        parameterType: STRING
      run:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      settings:
        defaultValue: '{}'
        isOptional: true
        parameterType: STRING
      step:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      summary:
        artifactType:
          schemaTitle: system.Markdown
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
