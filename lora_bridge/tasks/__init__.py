"""What a run trains for: SFT and GRPO."""
