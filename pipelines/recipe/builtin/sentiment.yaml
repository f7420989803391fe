# The classic experiment: GPT-2 learns to continue a film review in a positive way.
# examples/sentiment_data.py makes the four files that `data` needs; docs/results.md has the commands.
name: sentiment
model: distilbert/distilgpt2

data:
  preferences: []
  prompts: []
  heldout_preferences: []
  heldout_prompts: []

reward:
  model: FacebookAI/roberta-base
  chat_template: plain
  lr: 4e-5
  freeze_layer_ratio: 0.5
  eval_interval: 0

# A critic must read the policy's tokens, which RoBERTa does not.
critic:
  stage: reward
  chat_template: plain
  lr: 1e-4
  freeze_layer_ratio: 0.34
  eval_interval: 0

ppo:
  reward_model: reward
  critic_model: critic
  chat_template: plain
  max_new_tokens: 24
  temperature: 1.0
  no_stop_penalty: 0
  max_steps: 70
  rollout_size: 64
  batch_size: 32
  ppo_epochs: 1
  lora_rank: 4
  lr: 6e-4
  lr_schedule: linear
  kl_coef: 0.05
  kl_target: 3.6
  kl_horizon: 400
  # The critic reads a sentiment from half a text. Trusting it takes noise out.
  gae_lambda: 0.7
  use_kernels: false

evaluate:
  baseline: model
  max_new_tokens: 24
  temperature: 1.0
  max_kl: 8

# An experiment: each run is measured against the base model, and none goes into production.
promote: false
