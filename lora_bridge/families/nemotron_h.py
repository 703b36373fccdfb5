"""Nemotron-H: each layer is one `mixer`, which is Mamba-2, attention, an MLP, or experts that have no gate."""

from lora_bridge.families.family import Family

NEMOTRON_H = Family(model_type="nemotron_h")
