"""torchrun [--nproc-per-node N] scripts/train_lora.py --recipe NAME|FILE [--rehearse] [--show] [key=value ...]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This checkout, whether or not it is installed.
    from lora_bridge.cli import main

    sys.exit(main(["train", *sys.argv[1:]]))
