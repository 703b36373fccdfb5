# gpt-oss-20b's GRPO recipe with a calculator, called in harmony. Laid out for one 80 GB GPU; not yet run on one.
extends: gpt-oss-20b
data:
  system_prompt: 'Solve the problem. Use the calculator for arithmetic. Put the final answer in \boxed{}.'
grpo:
  tools: lora_bridge.examples.calculator
rollout:
  max_turns: 8
  max_episode_tokens: 4096
