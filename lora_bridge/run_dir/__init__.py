"""Checkpoints that any engine and layout can resume. docs/checkpoints.md describes the format.

Only `state` imports torch, so a recipe can be held against an earlier run at once.
"""
