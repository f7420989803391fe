# yaml-language-server: $schema=../pipelines/recipe.schema.json
# The quickstart's SFT, judged by the function in judge.py. No reward model is needed for that.
# It has been run only with a tiny model in place of this one.
model: HuggingFaceTB/SmolLM2-135M

data:
  instructions: builtin://quickstart/instructions.jsonl

sft:
  lr: 3.0e-4
  max_steps: 40

evaluate:
  judge: judge.py:score  # For a cluster, put the file in S3: s3://team/judge.py:score
  max_new_tokens: 32
