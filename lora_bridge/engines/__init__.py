"""Engines hold a base model with named adapters, and score, train and sample with them. Start at `base.py`."""
