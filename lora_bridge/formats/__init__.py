"""Adapter files: reading them, writing them for each consumer, verifying them, and merging them into a checkpoint."""
