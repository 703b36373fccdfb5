"""The command line, with the sums of replicated factors' gradients taken out."""

import sys

from lora_bridge.adapters.sharding import Sharding
from lora_bridge.cli import main

Sharding.with_summed_gradient = lambda self, weight, factor, shared: weight
sys.exit(main())
