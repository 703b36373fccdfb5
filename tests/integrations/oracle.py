"""Reads an export as its consumer would, into plain transformers with W + s·B·A, and compares the results.

Shapes: E experts, O output features, I input features.
"""

import re
import tempfile
from pathlib import Path
from unittest import mock

import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from tests.tiny_models import VOCABULARY, relative_error, tiny_model

_TOLERANCE = 1e-5


def assert_same(actual, expected):
    assert relative_error(actual, expected) < _TOLERANCE


def assert_same_steps(actual, expected):
    """Compares each step's loss and gradient norm on its own."""
    assert float((actual / expected - 1).abs().max()) < _TOLERANCE, (actual, expected)


def assert_differs(adapted, base):
    """Requires the adapter to have an effect far above the tolerance, or a comparison with it would prove nothing."""
    assert relative_error(adapted, base) > 100 * _TOLERANCE


def assert_computes(model, expected_losses):
    assert_same(token_losses(model), expected_losses)


def tokens(step):
    """Returns two sequences, longer than the sliding window."""
    return torch.randint(VOCABULARY, (2, 13), generator=torch.Generator().manual_seed(step))


@torch.no_grad()
def token_losses(model, step=99):
    ids = tokens(step)
    return -model(input_ids=ids[:, :-1]).logits.float().log_softmax(2).gather(2, ids[:, 1:, None]).squeeze(2)


def from_peft_folder(family, folder):
    # In a process group, PEFT 0.19 looks for tensor-parallel weights, and fails on fused experts.
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
        return PeftModel.from_pretrained(tiny_model(family), folder)


def from_checkpoint_tensors(family, tensors):
    """Loads the model that a full export describes. Every tensor must be used, and none may be missing."""
    with tempfile.TemporaryDirectory() as folder:
        tiny_model(family).config.save_pretrained(folder)
        save_file(
            {key: value.float().clone().contiguous() for key, value in tensors.items()},
            Path(folder, "model.safetensors"),
        )
        model, report = AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
        )
    assert not any(report.values()), report
    return model


@torch.no_grad()
def from_adapter_stream(family, tensors, format, rank, alpha):
    """Adds every pair of `tensors` to the base, as a server does that knows one rank and one alpha."""
    model, scale = tiny_model(family), alpha / rank
    modules = {key.rpartition(".lora_")[0] for key in tensors}
    assert len(tensors) == 2 * len(modules)
    for module in modules:
        a, b = (tensors[f"{module}.lora_{factor}.weight"].float() for factor in "AB")
        if ".experts" not in module:
            assert len(a) == rank
            model.get_parameter(f"{module}.weight").add_(scale * b @ a)
            continue
        block, _, rest = module.partition(".experts")
        experts = model.get_submodule(f"{block}.experts")
        gate_up_EOI, down_EOI = (w.mT if family == "gpt_oss" else w for w in (experts.gate_up_proj, experts.down_proj))
        if found := re.fullmatch(r"\.(\d+)\.(gate|up|down)_proj", rest):
            assert family != "gpt_oss"
            assert len(a) == rank
            weight_EOI = down_EOI if found[2] == "down" else gate_up_EOI.chunk(2, 1)[found[2] == "up"]
            weight_EOI[int(found[1])] += scale * b @ a
        elif format == "vllm":  # PEFT's fused pairs, which it reads for gpt-oss alone
            assert family == "gpt_oss"
            update_EOI = b.unflatten(1, (rank, -1)).permute(2, 0, 1) @ a.unflatten(0, (-1, rank))
            {".base_layer": gate_up_EOI, "": down_EOI}[rest].add_(scale * update_EOI)
        else:
            assert a.shape[1] == rank
            update_EOI = scale * b @ a
            if (format, family, rest) == ("sglang", "gpt_oss", ".gate_up_proj"):  # it interleaves the rows itself
                update_EOI = torch.stack(update_EOI.chunk(2, 1), 2).flatten(1, 2)
            {".gate_up_proj": gate_up_EOI, ".down_proj": down_EOI}[rest].add_(update_EOI)
    return model
