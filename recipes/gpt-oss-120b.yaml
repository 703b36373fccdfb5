# Expert LoRA GRPO on gpt-oss-120b. Laid out for eight 80 GB GPUs and a vLLM server on others; not yet run on them.
# No GPU holds the whole model, so sampling needs the server (docs/servers.md). Point rollout.url at it.
# EP8 is the layout of Megatron-Bridge's LoRA recipe for this model. The rest is gpt-oss-20b's.
extends: gpt-oss-20b
engine: megatron
model:
  path: openai/gpt-oss-120b
lora:
  expert_rank: top_k  # rank 8, which keeps the adapter that each step sends at 2 GB
train:
  batch_size: 32
  micro_batch_size: 1
parallel:
  ep: 8
rollout:
  backend: vllm
  url: http://localhost:8000
  batch_size: 256
