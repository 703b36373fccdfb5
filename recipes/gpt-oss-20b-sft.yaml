# SFT of gpt-oss-20b's attention and experts. One 80 GB GPU; for more, add processes and parallel.ep.
# Rank, alpha, learning rate, schedule and length follow Megatron-Bridge's LoRA recipe for this model.
# Each expert has an adapter of its own, at rank / active experts, as "LoRA Without Regret" advises.
model:
  path: openai/gpt-oss-20b
lora:
  rank: 32
  alpha: 32
  targets: [attention, experts]
  expert_rank: top_k
data:
  path: openai/gsm8k
  subset: main
  eval_rows: 64
  max_length: 2048
train:
  steps: 200
  batch_size: 64
  micro_batch_size: 8
  lr: 1.0e-4
  betas: [0.9, 0.98]
  schedule: cosine
  warmup_steps: 10
  recompute: true
  eval_every: 50
  require_gpu: true
