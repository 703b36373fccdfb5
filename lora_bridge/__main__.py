"""`python -m lora_bridge`, and `torchrun -m lora_bridge`."""

import sys

from lora_bridge.cli import main

if __name__ == "__main__":
    sys.exit(main())
