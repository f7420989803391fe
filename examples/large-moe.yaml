# yaml-language-server: $schema=../pipelines/recipe.schema.json
# All 47B weights of Mixtral 8x7B, on four nodes of eight GPUs of 80 GB.
# NOT RUN: it passes `rlhf check` and compiles, and its rates and sizes are untuned.
#
#   rlhf submit examples/large-moe.yaml --root s3://team/rlhf-moe --host https://kubeflow.example.com/pipeline
#
# It has no `evaluate`, whose processes each hold a whole model. So it promotes nothing: read the held-out loss.
model: mistralai/Mixtral-8x7B-Instruct-v0.1

data:
  instructions: s3://team/chats/

moe:
  # 2 stages x 2 copies x 8 = 32 ranks. A rank has one expert of each of 16 layers, and tokens stay within a node.
  plugin: hybrid
  pp_size: 2
  dp_size: 2
  ep_size: 8
  microbatch_size: 2  # 16 ranks a stage share 256 samples, so each has 8 passes to keep the pipeline busy.
  comm_overlap: true
  lr: 5.0e-6
  batch_size: 256
  max_length: 2048
  micro_batch_tokens: 4096
  gradient_checkpointing: true
  nodes: 4
  gpus: 8
  gpu_memory: 80G
  cpu: 64
  memory: 1000Gi  # Each rank copies its share of a checkpoint to host memory.

cluster:
  image: REGISTRY/kfp-rlhf-trainer:0.2.0
  launcher_image: REGISTRY/kfp-rlhf-launcher:0.2.0
  grace_period: 900
  s3_secret: s3
  hub_secret: hub
