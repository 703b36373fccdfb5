# The demo: attention and expert adapters on a real 32-expert model, in minutes on a CPU.
# It learns to turn a shop order into one line of a fixed format. The rows are generated.
engine: transformers
model:
  path: ibm-granite/granite-3.1-1b-a400m-instruct
  dtype: bfloat16
lora:
  rank: 8
  alpha: 32
  targets: [attention, experts]
data:
  path: generated:orders
  eval_rows: 16
  system_prompt: You take orders.
train:
  steps: 24
  batch_size: 8
  micro_batch_size: 8
  lr: 5.0e-4
  warmup_steps: 3
  schedule: linear
  eval_every: 4
  stop_at: 0.01    # the held-out loss at which it has learnt the format
log:
  sample_answer: true
