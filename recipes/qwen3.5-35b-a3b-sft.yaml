# SFT of Qwen3.5-35B-A3B's language model: attention, Gated DeltaNet, experts and shared experts. Not yet run on a GPU.
# The weights take 69 GB: one 141 GB GPU, or several smaller ones with parallel.ep.
# The other settings are those of gpt-oss-20b-sft. With 8 active experts, each expert's rank is 4.
extends: gpt-oss-20b-sft
model:
  path: Qwen/Qwen3.5-35B-A3B
lora:
  targets: [all-linear]
  exclude: [in_proj_a, in_proj_b]  # DeltaNet's gates: 32 outputs each, and SGLang has no adapter for them
