# A base model becomes the help desk of an invented bicycle hire, on two cores.
# The desk's logs hold brush-offs as well as answers. SFT learns both, and the preferences tell them apart.
name: quickstart
model: HuggingFaceTB/SmolLM2-135M

data:
  instructions: builtin://quickstart/instructions.jsonl
  preferences: builtin://quickstart/preferences.jsonl

sft:
  lr: 3e-4
  max_steps: 40

reward:
  lr: 1e-4
  max_steps: 44
  freeze_layer_ratio: 0.5

ppo:
  lr: 5e-5
  lr_schedule: linear
  max_steps: 10
  rollout_size: 32
  ppo_epochs: 1
  max_new_tokens: 32
  temperature: 1.0

moe:
  # Read as instructions, preferences give their chosen replies. The logs would teach the brush-offs again.
  data: builtin://quickstart/preferences.jsonl
  num_experts: 3
  top_k: 2
  lr: 5e-6
  max_steps: 4

evaluate:
  max_new_tokens: 32
