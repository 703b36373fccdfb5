"""Small checkpoints in each layout and format, and their dequantised models, made with none of our code."""

import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.tiny_models import tiny_model

CPU = torch.device("cpu")
# The 16 levels as quantiles of the normal distribution, which is how the QLoRA paper constructs them.
_NORMAL = torch.distributions.Normal(0.0, 1.0)
_QUANTILES = torch.cat(
    [-_NORMAL.icdf(torch.linspace(0.9677083, 0.5, 8)[:-1]), _NORMAL.icdf(torch.linspace(0.5, 0.9677083, 9))]
)
NF4_LEVELS = _QUANTILES / _QUANTILES.max()


def nearest_nf4(weight_EOI):
    blocks = weight_EOI.float().reshape(-1, 64)
    largest = blocks.abs().amax(1, keepdim=True)
    nearest = ((blocks / largest)[..., None] - NF4_LEVELS).abs().argmin(2)
    return (NF4_LEVELS[nearest] * largest).view(weight_EOI.shape)


def to_fp8(weight, block):
    """Returns FP8 numbers, their scales and the values that they stand for. Edge blocks may be smaller."""
    rows, columns = weight.shape[-2:]
    largest = F.max_pool2d(weight.float().abs().reshape(-1, rows, columns), block, ceil_mode=True)
    multipliers = (448 / largest).view(*weight.shape[:-2], *largest.shape[1:])
    spread = multipliers.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)[..., :rows, :columns]
    codes = (weight.float() * spread).to(torch.float8_e4m3fn)
    return codes, 1 / multipliers, codes.float() * (1 / spread)


def write_plain(folder, family, *, fused=False, **changes):
    """Writes the family's published layout or, if `fused`, the one that transformers holds in memory."""
    tiny_model(family, **changes).save_pretrained(folder, save_original_format=not fused)
    return str(folder)


def rewrite(folder, change, **config_changes):
    """Replaces the checkpoint's tensors by what `change` makes of them."""
    tensors = change({key: x.clone() for key, x in load_file(folder / "model.safetensors").items()})
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))


def write_fp8(folder, family, block=(16, 8), **options):
    """Writes an FP8 checkpoint to `folder / "fp8"`, and the values that it stands for to `folder / "plain"`."""

    def is_quantized(key, tensor):
        return tensor.dim() > 1 and any(part in key for part in ("_proj", ".w1.", ".w2.", ".w3.")) and "bias" not in key

    def quantized(tensors):
        for key, tensor in list(tensors.items()):
            if is_quantized(key, tensor):
                tensors[key], tensors[f"{key}_scale_inv"], _ = to_fp8(tensor, block)
        return tensors

    def rounded(tensors):
        return {key: to_fp8(x, block)[2] if is_quantized(key, x) else x for key, x in tensors.items()}

    paths = [write_plain(folder / name, family, **options) for name in ("fp8", "plain")]
    rewrite(folder / "fp8", quantized, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    rewrite(folder / "plain", rounded)
    return paths


def stock_model(path, dtype=torch.float32):
    options = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options).requires_grad_(False)


def rounded_model(path, method):
    """Returns stock transformers' model, with each expert rounded as `model.quantize=method` should round it."""
    model = stock_model(path)
    for name, stack in model.named_parameters():
        if stack.dim() == 3 and ".experts." in name:
            experts = model.get_submodule(name.rpartition(".")[0])
            stack_EOI = stack.mT if getattr(experts, "is_transposed", True) else stack  # Llama 4's do not say
            for part in stack_EOI.chunk(2 if name.endswith("gate_up_proj") else 1, dim=1):
                block = torch.tensor(part.shape[1:]).gcd(torch.tensor(128)).tolist()
                part.copy_(nearest_nf4(part) if method == "nf4" else to_fp8(part, block)[2])
    return model
