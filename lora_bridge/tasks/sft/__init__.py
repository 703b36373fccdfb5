"""Supervised fine-tuning: lower the mean negative log-likelihood of each step's supervised tokens."""
