# PIPELINE DEFINITION
# Name: promote
# Description: Put the best candidate that passed its evaluations into production: "yes" or "no".
# Inputs:
#    evaluation: str
#    other_evaluation: str [Default: '']
#    root: str
#    run: str [Default: '']
#    step: str [Default: '']
# Outputs:
#    Output: str
#    summary: system.Markdown
components:
  comp-promote:
    executorLabel: exec-promote
    inputDefinitions:
      parameters:
        evaluation:
          parameterType: STRING
        other_evaluation:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        root:
          parameterType: STRING
        run:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
        step:
          defaultValue: ''
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        summary:
          artifactType:
            schemaTitle: system.Markdown
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-promote:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - promote
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef promote(\n    root: str,\n    evaluation: str,\n    summary:\
          \ Output[Markdown],\n    other_evaluation: str = '',\n    run: str = '',\n\
          \    step: str = '',\n) -> str:\n    'Put the best candidate that passed\
          \ its evaluations into production: \"yes\" or \"no\".'\n    arguments =\
          \ dict(locals(), **{'component': 'promote'})\n    from kfp_rlhf.components.container\
          \ import call_from_kfp\n\n    return call_from_kfp('kfp_rlhf.components.container:run_component',\
          \ arguments)\n\n"
        image: kfp-rlhf-launcher:0.2.0
pipelineInfo:
  name: promote
root:
  dag:
    outputs:
      artifacts:
        summary:
          artifactSelectors:
          - outputArtifactKey: summary
            producerSubtask: promote
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: promote
    tasks:
      promote:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-promote
        inputs:
          parameters:
            evaluation:
              componentInputParameter: evaluation
            other_evaluation:
              componentInputParameter: other_evaluation
            root:
              componentInputParameter: root
            run:
              componentInputParameter: run
            step:
              componentInputParameter: step
        taskInfo:
          name: promote
  inputDefinitions:
    parameters:
      evaluation:
        parameterType: STRING
      other_evaluation:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      root:
        parameterType: STRING
      run:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
      step:
        defaultValue: ''
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      summary:
        artifactType:
          schemaTitle: system.Markdown
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
