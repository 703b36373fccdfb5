"""verl imports this module, in every one of its processes, through the `verl.plugins` entry point."""

from lora_bridge.integrations.verl import install

install()
