"""GRPO: sample groups of answers, grade them, and move towards the better ones of each group. See docs/grpo.md."""
