"""Draws the reward of several GRPO runs in one picture. Needs matplotlib.

python scripts/plot_rewards.py docs/grpo-reward.png runs/seed-0 runs/seed-1
"""

import sys
from pathlib import Path

from lora_bridge.run_dir.curves import draw_curves
from lora_bridge.run_dir.metrics import read_metrics


def main(picture: str, *folders: str) -> None:
    runs = {folder.name: read_metrics(folder) for folder in map(Path, folders)}
    Path(picture).write_bytes(draw_curves(runs, ["reward"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
