# GRPO over two turns that learns in minutes on two CPU cores: a 135M model must open a box to say what is in it.
# The prompt does not hold the answer. Only the environment does, and tells it if the first turn names the right box.
task: grpo
engine: transformers
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: float32
lora:
  rank: 8
  alpha: 32
data:
  path: generated:boxes
  eval_split: test
  max_length: 128
train:
  steps: 12
  batch_size: 3
  micro_batch_size: 24
  lr: 3.0e-4
grpo:
  group_size: 8
  environment: lora_bridge.examples.boxes:Boxes
  reward: null
rollout:
  max_new_tokens: 12
  max_turns: 2
