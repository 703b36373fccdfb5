"""Grouped GEMMs, attention and other fused operations, each with a plain torch version that it is checked against."""
