# Every stage on a tiny random model, with no network. It shows that the machinery works, and little else.
name: smoke
model: builtin://tiny-llama

data:
  instructions: builtin://smoke/instructions.jsonl
  preferences: builtin://smoke/preferences.jsonl

sft: {lr: 5e-3, max_steps: 60, precision: fp32}
reward: {lr: 1e-3, max_steps: 10, precision: fp32}
ppo: {lr: 1e-3, max_steps: 6, rollout_size: 32, max_new_tokens: 8, precision: fp32}
moe: {lr: 1e-4, max_steps: 4, num_experts: 4, top_k: 2, precision: fp32}
evaluate: {max_new_tokens: 8, precision: fp32}
