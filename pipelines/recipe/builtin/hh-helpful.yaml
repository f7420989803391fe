# All five stages on Anthropic's helpfulness comparisons, sized to finish on a CPU. Give the transcripts as both kinds:
#   rlhf run hh-helpful --set data.instructions=FILE --set data.preferences=FILE
name: hh-helpful
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  instructions: []
  preferences: []

sft:
  # Only the last reply of a transcript was chosen by anyone.
  train_on: last
  max_length: 384
  lr: 5e-5
  max_steps: 20

reward:
  max_length: 384
  lr: 3e-5
  freeze_layer_ratio: 0.5

# On a slice's few held-out pairs the gate's verdict is luck. Remove this line when you train on all the data.
reward_gate: false

ppo:
  max_length: 256
  max_new_tokens: 64
  rollout_size: 32
  ppo_epochs: 1
  max_steps: 8

moe:
  train_on: last
  max_length: 384
  lr: 5e-6
  max_steps: 5

evaluate:
  max_length: 256
  max_new_tokens: 64
