# LoRA GRPO on Qwen3-4B, with competition maths. Laid out for one 80 GB GPU and no server; not yet run on one.
# The KV cache takes up to 41 GB: halve rollout.batch_size on a 48 GB GPU.
# Rank, alpha, optimizer, batch and answer length follow miles' LoRA example for this model.
task: grpo
engine: transformers
model:
  path: Qwen/Qwen3-4B
lora:
  rank: 32
  alpha: 32
data:
  path: open-r1/DAPO-Math-17k-Processed  # ByteDance and Tsinghua's DAPO-Math-17k, without its repeats
  subset: en
  columns: {prompt: prompt, label: solution}
  eval_rows: 128
  system_prompt: 'Solve the problem step by step. Put the final answer in \boxed{}.'
  template_args: {enable_thinking: false}  # thinking that the limit cuts off earns nothing; raise the limit to allow it
  max_length: 1024
train:
  steps: 200
  batch_size: 16
  micro_batch_size: 8
  lr: 1.0e-5
  betas: [0.9, 0.98]
  weight_decay: 0.1
  recompute: true
  eval_every: 20
  save_every: 20
  require_gpu: true
grpo:
  group_size: 8
  reward: math
rollout:
  max_new_tokens: 2048
  batch_size: 128
