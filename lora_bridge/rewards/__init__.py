"""Rewards for GRPO: built-in checkers, users' functions and weighted sums. No torch. See docs/rewards.md."""

from lora_bridge.rewards.answer import Answer
from lora_bridge.rewards.reward import Reward, Score, load_reward

__all__ = ["Answer", "Reward", "Score", "load_reward"]
