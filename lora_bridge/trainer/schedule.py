"""The learning rate of each step."""

import math

from lora_bridge.recipe.schema import TrainSection


def learning_rate(train: TrainSection, step: int) -> float:
    """Steps count from 1. Warm-up ends on the full rate, and decay reaches `min_lr` just after the last step."""
    if step <= train.warmup_steps:
        return train.lr * step / train.warmup_steps
    progress = (step - 1 - train.warmup_steps) / (train.steps - train.warmup_steps)
    remaining = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    floor = min(train.min_lr, train.lr)
    return floor + (train.lr - floor) * remaining[train.schedule]
