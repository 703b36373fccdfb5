"""Our adapters inside other trainers: Megatron-Bridge, verl and miles."""
