"""Grades answers for GRPO with built-in checkers and users' functions (see docs/rewards.md). It imports no torch."""

from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.reward import Reward, Score, load_reward

__all__ = ["Answer", "Reward", "Score", "load_reward"]
