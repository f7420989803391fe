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
  chat_template: plain
  lr: 5e-5
  epochs: 2
  eval_interval: 0

ppo:
  chat_template: plain
  max_new_tokens: 24
  temperature: 1.0
  no_stop_penalty: 0
  max_steps: 24
  rollout_size: 64
  batch_size: 16
  ppo_epochs: 1
  lr: 4e-5
  lr_schedule: linear
  kl_coef: 0.08
  # The critic starts as the reward model, and reads a sentiment from half a text. Trusting it takes noise out.
  gae_lambda: 0.6

evaluate:
  baseline: model
  max_new_tokens: 24
  temperature: 1.0
  max_kl: 8

# An experiment: each run is measured against the base model, and none goes into production.
promote: false
