# On-policy distillation in minutes on a CPU: a 135M model learns to answer sums as its 360M sibling does.
# The questions are generated. Their answers are not used: the teacher scores what the student samples.
task: distill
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
  eval_rows: 8
  system_prompt: Answer with just the number.
  max_length: 128
train:
  steps: 10
  batch_size: 2
  micro_batch_size: 32
  lr: 5.0e-4
  schedule: linear
  min_lr: 1.0e-4
distill:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  answers_per_prompt: 6
rollout:
  max_new_tokens: 12
