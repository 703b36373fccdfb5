# GRPO on Qwen3.5-35B-A3B's language model, with competition maths. The other settings are those of qwen3-30b-a3b.
# Laid out for four 80 GB GPUs and a vLLM server on others (docs/servers.md); not yet run on them.
extends: qwen3-30b-a3b
model:
  path: Qwen/Qwen3.5-35B-A3B
lora:
  targets: [all-linear]
  exclude: [in_proj_a, in_proj_b]  # DeltaNet's gates: 32 outputs each, and SGLang has no adapter for them
