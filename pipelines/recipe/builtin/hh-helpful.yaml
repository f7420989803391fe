# A base model learns from Anthropic's helpfulness comparisons, on a CPU. Give the transcripts as both kinds:
#   rlhf run hh-helpful --set data.instructions=FILE --set data.preferences=FILE
name: hh-helpful
model: HuggingFaceTB/SmolLM2-135M

data:
  instructions: []
  preferences: []

sft:
  # Only the last reply of a transcript was chosen by anyone.
  train_on: last
  max_length: 224
  lr: 1e-4
  max_steps: 25

dpo:
  max_length: 224
  lr: 3e-5
  sft_coef: 0.2
  max_steps: 45

# The judge, unless `evaluate.judge` names a better one. No training reads it.
reward:
  max_length: 224
  lr: 1e-4
  freeze_layer_ratio: 0.75
  eval_interval: 0

# On a slice's few held-out pairs the gate's verdict is luck. Remove this line when you train on all the data.
reward_gate: false

evaluate:
  max_length: 256
  max_new_tokens: 128
