"""Draws the reward of GRPO runs against the step. Needs matplotlib.

python scripts/plot_rewards.py docs/grpo-reward.png runs/seed-0 runs/seed-1
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure


def main(picture: str, *runs: str) -> None:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for run in map(Path, runs):
        steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        (curve,) = axes.plot([step["step"] for step in steps], [step["reward"] for step in steps], label=run.name)
        held_out = [(step["step"], step["eval_reward"]) for step in steps if "eval_reward" in step]
        if held_out:
            held_out.append((0, steps[0]["initial_eval_reward"]))
            axes.plot(*zip(*held_out, strict=True), "o", color=curve.get_color())
    axes.plot([], [], "o", color="grey", label="held out, greedy")
    axes.set(xlabel="step", ylabel="mean reward")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
