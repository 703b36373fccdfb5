# GRPO that learns in minutes on two CPU cores: a 135M model is taught to add.
# The questions are generated, and a fifth of them are held out.
task: grpo
engine: transformers
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
lora:
  rank: 8
  alpha: 32
data:
  path: generated:arithmetic
  eval_split: test
  max_length: 128
train:
  steps: 16
  batch_size: 4
  micro_batch_size: 32
  lr: 3.0e-4
  schedule: linear
  min_lr: 1.0e-4
grpo:
  group_size: 8
  reward: last_number
rollout:
  max_new_tokens: 16
