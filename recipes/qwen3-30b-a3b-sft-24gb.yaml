# SFT of Qwen3-30B-A3B's attention and experts on one 24 GB GPU, with the experts in NF4 (docs/memory.md).
# Its memory is counted on meta tensors; it has not been run on such a card. With 8 active experts, each has rank 2.
extends: qwen3-30b-a3b-sft
engine: transformers
model:
  quantize: nf4
lora:
  rank: 16
train:
  micro_batch_size: 1
