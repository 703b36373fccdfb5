"""The training command for a GPU without Transformer Engine: TE's own Python runs, and torch replaces its kernels."""

import sys

from lora_bridge.cli import main
from lora_bridge.cpu_runtime import enable_cpu_runtime

if __name__ == "__main__":
    import torch

    enable_cpu_runtime(on_gpu=torch.cuda.is_available())
    sys.exit(main(["train", *sys.argv[1:]]))
