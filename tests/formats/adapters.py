"""Trained-looking adapters on the tiny models, and plain access to their files."""

import json
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from lora_bridge import LoraSpec, inject
from tests.tiny_models import VOCABULARY, randomise_b, tiny_model

IDS = torch.randint(VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(0))
PREFIX = "base_model.model."
# Where a projection is square, a transposed factor fits without complaint.
SHAPES = {
    "gpt_oss": ("gpt_oss", {}),
    "gpt_oss_wide": ("gpt_oss", {"intermediate_size": 64}),
    "qwen3_moe": ("qwen3_moe", {}),
    "qwen3_moe_square": ("qwen3_moe", {"moe_intermediate_size": 32}),
    "mixtral": ("mixtral", {}),
    "granitemoe": ("granitemoe", {}),
    "granitemoe_square_gate_up": ("granitemoe", {"intermediate_size": 16}),
}
MODELS = SHAPES | {"dense_layer": ("qwen3_moe", {"mlp_only_layers": [0]})}
EXPERT_MODES = ["per_expert", "shared", "shared_outer"]


def base(name):
    family, changes = MODELS.get(name, (name, {}))
    return tiny_model(family, **changes)


def adapted(name, **options):
    model = inject(base(name), LoraSpec(**{"rank": 4, "alpha": 5, **options}))
    return model, randomise_b(model)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def assert_same_logits(actual, expected):
    torch.testing.assert_close(logits(actual), logits(expected), atol=1e-5, rtol=0)


def update(factors):
    if factors.projection.num_experts:
        return factors.plan.scale * factors.per_expert("b") @ factors.per_expert("a")
    return factors.plan.scale * factors.b @ factors.a


def with_updates(model, updates):
    """The oracle: `model` with plain additions to its weights. Experts' updates are [experts, out, in]."""
    with torch.no_grad():
        for name, value in updates.items():
            if value.dim() == 2:
                model.get_parameter(f"{name}.weight").add_(value)
            else:
                model.get_parameter(name).add_(value.mT if model.config.model_type == "gpt_oss" else value)
    return model


def write(folder, tensors, config, *, pickled=False):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    if pickled:
        torch.save(tensors, folder / "adapter_model.bin")
    else:
        save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / "adapter_model.safetensors")
    return folder


def read(folder):
    tensors = {key: x.clone() for key, x in load_file(folder / "adapter_model.safetensors").items()}
    return tensors, json.loads((folder / "adapter_config.json").read_text())


@contextmanager
def edited(folder):
    """Rewrites an adapter as another program would, without our metadata."""
    tensors, config = read(folder)
    yield tensors, config
    write(folder, tensors, config)
