# SFT of Qwen3-30B-A3B's attention and experts. The weights take 61 GB: one 80 GB GPU, or several with parallel.ep.
# The settings are those of gpt-oss-20b-sft. With 8 active experts, each expert's rank is 4.
extends: gpt-oss-20b-sft
model:
  path: Qwen/Qwen3-30B-A3B
