# yaml-language-server: $schema=../pipelines/recipe.schema.json
# A 1.5B model on one GPU of 24 GB, with LoRA.
# NOT RUN: it passes `rlhf check` and compiles, and its rates and sizes are untuned.
#
#   rlhf run examples/one-gpu-lora.yaml --set data.instructions=chats.jsonl --set data.preferences=votes.csv
model: Qwen/Qwen2.5-1.5B-Instruct

data:
  instructions: s3://team/chats/
  preferences: s3://team/feedback/

sft:
  lora_rank: 16
  max_length: 1024
  gradient_checkpointing: true

reward:
  lora_rank: 16
  max_length: 1024
  gradient_checkpointing: true
  lr: 1.0e-4

ppo:
  # The reference is the actor with its adapter off, so the GPU holds three models and not four.
  lora_rank: 16
  max_length: 1024
  gradient_checkpointing: true
  lr: 2.0e-5
  max_steps: 100
  max_new_tokens: 256
  sampler_batch_size: 32

evaluate:
  max_length: 1024
  max_new_tokens: 256
  sampler_batch_size: 32

# `rlhf run` takes this machine's GPU whatever this says. `rlhf check` holds its estimate to gpu_memory.
cluster:
  gpus: 1
  gpu_memory: 24G
