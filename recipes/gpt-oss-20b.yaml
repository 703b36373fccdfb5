# Expert LoRA GRPO on gpt-oss-20b, with competition maths. Laid out for one 80 GB GPU and no server; not yet run on one.
# The experts stay in MXFP4: 14 GB of weights and 6 GB of adapter state, then up to 14 GB of KV cache.
# More GPUs: torchrun --nproc-per-node N. A server: rollout.backend=vllm rollout.url=http://HOST:8000 (docs/servers.md).
# Rank, alpha, targets, optimizer, clipping, group size and answer length follow miles' LoRA example for this model.
task: grpo
engine: transformers  # it samples from the weights that it trains; Megatron would need a second copy, or a server
model:
  path: openai/gpt-oss-20b
lora:
  rank: 32
  alpha: 32
  targets: [experts]
data:
  path: open-r1/DAPO-Math-17k-Processed  # ByteDance and Tsinghua's DAPO-Math-17k, without its repeats
  subset: en
  columns: {prompt: prompt, label: solution}
  eval_rows: 128
  system_prompt: 'Solve the problem. Put the final answer in \boxed{}.'
  template_args: {reasoning_effort: low}  # so that more answers end within the limit
  max_length: 1024
train:
  steps: 200
  batch_size: 16
  micro_batch_size: 4
  lr: 1.0e-5
  betas: [0.9, 0.98]
  weight_decay: 0.1
  recompute: true
  eval_every: 20
  save_every: 10
  require_gpu: true
grpo:
  group_size: 8
  reward: math
rollout:
  max_new_tokens: 4096
  batch_size: 128
