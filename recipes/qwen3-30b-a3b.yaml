# Attention and expert LoRA GRPO on Qwen3-30B-A3B, with competition maths.
# Laid out for four 80 GB GPUs and a vLLM server on another (docs/servers.md); not yet run on them.
# Rank, alpha and learning rate follow verl's LoRA example for this size; data, batch and answer length follow miles'.
task: grpo
engine: megatron
model:
  path: Qwen/Qwen3-30B-A3B
lora:
  rank: 32
  alpha: 64
  targets: [attention, experts]
  expert_rank: top_k
data:
  path: open-r1/DAPO-Math-17k-Processed  # ByteDance and Tsinghua's DAPO-Math-17k, without its repeats
  subset: en
  columns: {prompt: prompt, label: solution}
  eval_rows: 128
  system_prompt: 'Solve the problem. Put the final answer in \boxed{}.'
  max_length: 1024
train:
  steps: 200
  batch_size: 32
  lr: 3.0e-6
  betas: [0.9, 0.98]
  weight_decay: 0.1
  recompute: true
  eval_every: 20
  save_every: 10
  require_gpu: true
parallel:
  ep: 4
grpo:
  group_size: 8
  reward: math
rollout:
  backend: vllm
  url: http://localhost:8000
  max_new_tokens: 8192
  timeout: 3600
