# LoRA GRPO on Qwen2.5-0.5B-Instruct, with OpenAI's GSM8K. Laid out for one 24 GB GPU and no server; not yet run on one.
# Rank, alpha, optimizer, batch, steps and answer length follow miles' LoRA example for this model.
task: grpo
engine: transformers
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
lora:
  rank: 32
  alpha: 32
data:
  path: openai/gsm8k
  subset: main
  eval_split: test
  eval_rows: 256
  system_prompt: 'Solve the problem step by step. Put the final answer in \boxed{}.'
  max_length: 512
train:
  steps: 100
  batch_size: 32
  micro_batch_size: 8
  lr: 1.0e-5
  betas: [0.9, 0.98]
  weight_decay: 0.1
  eval_every: 20
  require_gpu: true
grpo:
  group_size: 8
  reward: gsm8k
rollout:
  max_new_tokens: 1024
