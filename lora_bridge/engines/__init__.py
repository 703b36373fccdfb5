"""Engines run the model, forward and backward, and own the optimizer."""
