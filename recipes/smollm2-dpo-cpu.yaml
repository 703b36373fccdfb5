# DPO that learns in a minute on a CPU: a 135M model is taught to meet bad news with regret, and good news with joy.
# Each reply is as often rejected as chosen, so only the prompt tells them apart. The pairs are generated.
task: dpo
engine: transformers
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
lora:
  rank: 8
  alpha: 32
data:
  path: generated:replies
  eval_split: test
  system_prompt: Reply.
  max_length: 128
train:
  steps: 12
  batch_size: 8
  micro_batch_size: 16
  lr: 5.0e-4
  schedule: linear
  min_lr: 1.0e-4
dpo:
  beta: 0.1
