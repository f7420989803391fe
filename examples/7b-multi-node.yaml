# yaml-language-server: $schema=../pipelines/recipe.schema.json
# All weights of a 7B model, on two nodes of eight GPUs of 80 GB.
# NOT RUN: it passes `rlhf check` and compiles, and its rates and sizes are untuned.
#
#   rlhf submit examples/7b-multi-node.yaml --root s3://team/rlhf-7b --host https://kubeflow.example.com/pipeline
model: Qwen/Qwen2.5-7B-Instruct

data:
  instructions: s3://team/chats/
  preferences: s3://team/feedback/

sft:
  strategy: fsdp
  lr: 1.0e-5
  batch_size: 128
  max_length: 2048
  micro_batch_tokens: 8192
  gradient_checkpointing: true

reward:
  strategy: fsdp
  batch_size: 128
  max_length: 2048
  micro_batch_tokens: 8192
  gradient_checkpointing: true
  lr: 5.0e-6

ppo:
  batch_size: 128
  max_length: 2048
  micro_batch_tokens: 8192
  gradient_checkpointing: true
  # ZeRO keeps the actor's weights whole. Under fsdp, sampling would gather every block for every token.
  strategy: colossalai_zero2
  offload_inference_models: true
  lr: 1.0e-6
  max_steps: 200
  rollout_size: 512
  max_new_tokens: 512
  sampler_batch_size: 32
  save_interval: 10

evaluate:
  nodes: 1
  max_length: 2048
  max_new_tokens: 512
  max_prompts: 1000
  sampler_batch_size: 32

cluster:
  image: REGISTRY/kfp-rlhf-trainer:0.2.0
  launcher_image: REGISTRY/kfp-rlhf-launcher:0.2.0
  nodes: 2
  gpus: 8
  gpu_memory: 80G
  cpu: 64
  memory: 512Gi
  grace_period: 300  # Time for a preempted job to end its step and save.
  s3_secret: s3
