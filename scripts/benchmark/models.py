"""Models to measure, and one adapter for them that every contestant starts from."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from peft import PeftModel
from torch import nn
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec
from lora_bridge.adapters.weights import AdapterWeights, initial_factors
from lora_bridge.formats.peft import write_peft
from lora_bridge.models.adapted import find_sites, set_weights
from lora_bridge.models.huggingface.mxfp4 import pack_experts
from lora_bridge.planning.known_models import known_config
from lora_bridge.spec import plan_adapters
from scripts.benchmark.measure import Options

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT_OSS = "openai/gpt-oss-20b"
QWEN3_MOE = "Qwen/Qwen3-30B-A3B"
QWEN3_5_MOE = "Qwen/Qwen3.5-35B-A3B"
# Tokens on which contestants that sample their own answers show that they run the same policy.
PROBE = np.arange(1000, 1016)


def random_model(name: str, options: Options, *, packed: bool = False, **changes: Any) -> Any:
    """`name`'s shapes, frozen, with the same random weights at every call. `packed` makes its experts MXFP4."""
    config: Any = known_config(name)
    config = config.get_text_config()
    config.update(changes)
    with init_empty_weights(include_buffers=False):
        model = AutoModelForCausalLM.from_config(config, dtype=options.dtype)
    generator = torch.Generator(options.device).manual_seed(0)
    for experts in [module for path, module in model.named_modules() if packed and path.endswith(".experts")]:
        for leaf in ("gate_up_proj", "down_proj"):
            count, in_features, out_features = getattr(experts, leaf).shape
            shape = (count, out_features, in_features // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, device=options.device, generator=generator)
            pack_experts(experts, leaf, blocks, torch.full_like(blocks[..., 0], 120), options.dtype)
    # Drawing billions of values takes a CPU minutes, so a block of prime length is repeated.
    block = 0.02 * torch.randn(1_000_003, device=options.device, generator=generator).to(options.dtype)
    values = {}
    for index, (key, parameter) in enumerate(model.named_parameters()):
        filled = block.roll(index * 997).repeat(-(-parameter.numel() // len(block)))[: parameter.numel()]
        values[key] = filled.view(parameter.shape).clone() + 1 if "norm" in key else filled.view(parameter.shape)
    model.load_state_dict(values, strict=False, assign=True)
    model.tie_weights()
    return model.to(options.device).requires_grad_(False)


def whole_model(name: str, options: Options) -> Any:
    if options.random_weights:
        return random_model(name, options)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=options.dtype, device_map=options.device)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # out of the mapped file, whose pages would count as the work's memory
    return model.requires_grad_(False)


def starting_adapter(model: nn.Module, spec: LoraSpec) -> AdapterWeights:
    """With B not zero, so that a wrong adapter shows in the check."""
    projections = find_sites(model).projections
    plans, generator = plan_adapters(spec, projections), torch.Generator().manual_seed(0)
    weights = {p.name: initial_factors(p, plans[p.name], seed=0) for p in projections if p.name in plans}
    for factors in weights.values():
        factors.b.normal_(std=0.01, generator=generator)
    return weights


def with_ours(model: nn.Module, spec: LoraSpec) -> None:
    set_weights(model, find_sites(model), starting_adapter(model, spec), spec.backend)


def with_peft(model: nn.Module, spec: LoraSpec) -> Any:
    """PEFT's factors stay in the base's dtype, which is its faster setting."""
    with tempfile.TemporaryDirectory() as folder:
        write_peft(starting_adapter(model, spec), Path(folder), None)
        return PeftModel.from_pretrained(model, folder, is_trainable=True, autocast_adapter_dtype=False)


@torch.no_grad()
def probe_logprobs(model: Any) -> list[float]:
    """Returns the log-probabilities of `PROBE` from the model's own forward pass."""
    ids = torch.from_numpy(PROBE).to(model.device)
    return model(input_ids=ids[None]).logits[0, :-1].float().log_softmax(1).gather(1, ids[1:, None]).flatten().tolist()


def gradient_norm(model: nn.Module) -> torch.Tensor:
    return torch.nn.utils.get_total_norm([p.grad.float() for p in model.parameters() if p.grad is not None])
