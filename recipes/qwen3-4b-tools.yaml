# Qwen3-4B's GRPO recipe with a calculator, called in Qwen's format. Laid out for one 80 GB GPU; not yet run on one.
extends: qwen3-4b
data:
  system_prompt: 'Solve the problem step by step. Use the calculator for arithmetic. Put the final answer in \boxed{}.'
grpo:
  tools: lora_bridge.examples.calculator
rollout:
  max_turns: 8
  max_episode_tokens: 2048
