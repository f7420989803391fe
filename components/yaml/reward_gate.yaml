# PIPELINE DEFINITION
# Name: reward-gate
# Description: Whether a reward model is good enough to optimise against: "yes" or "no".
# Inputs:
#    reward_model: str
#    run: str [Default: '']
#    settings: str [Default: '{}']
#    step: str [Default: '']
# Outputs:
#    Output: str
#    summary: system.Markdown
components:
  comp-reward-gate:
    executorLabel: exec-reward-gate
    inputDefinitions:
      parameters:
        reward_model:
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
        summary:
          artifactType:
            schemaTitle: system.Markdown
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-reward-gate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - reward_gate
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef reward_gate(\n    reward_model: str,\n    summary: Output[Markdown],\n\
          \    settings: str = '{}',\n    run: str = '',\n    step: str = '',\n) ->\
          \ str:\n    'Whether a reward model is good enough to optimise against:\
          \ \"yes\" or \"no\".'\n    arguments = dict(locals(), **{'component': 'reward_gate'})\n\
          \    from kfp_rlhf.components.container import call_from_kfp\n\n    return\
          \ call_from_kfp('kfp_rlhf.components.container:run_component', arguments)\n\
          \n"
        image: kfp-rlhf-launcher:0.2.0
pipelineInfo:
  name: reward-gate
root:
  dag:
    outputs:
      artifacts:
        summary:
          artifactSelectors:
          - outputArtifactKey: summary
            producerSubtask: reward-gate
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: reward-gate
    tasks:
      reward-gate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-reward-gate
        inputs:
          parameters:
            reward_model:
              componentInputParameter: reward_model
            run:
              componentInputParameter: run
            settings:
              componentInputParameter: settings
            step:
              componentInputParameter: step
        taskInfo:
          name: reward-gate
  inputDefinitions:
    parameters:
      reward_model:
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
      summary:
        artifactType:
          schemaTitle: system.Markdown
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
