"""The Megatron engine: Megatron-Bridge builds the model, and megatron-core trains it."""
