"""What differs between Transformer Engine builds and platforms."""
