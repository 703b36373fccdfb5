"""The fused kernels against transformers' own layers. These run on a GPU, and in Triton's interpreter."""

import copy

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lora_bridge.models.huggingface import activation
from lora_bridge.models.huggingface.experts import use_grouped_experts
from lora_bridge.quant import mxfp4
from tests.tiny_models import relative_error, tiny_model

# Family, changes, and whether the kernel knows that activation. 1100 is more than one block, and no power of two.
ACTIVATIONS = [
    ("gpt_oss", {"intermediate_size": 1100}, True),
    ("qwen3_moe", {"moe_intermediate_size": 1100}, True),
    ("mixtral", {}, True),
    ("mixtral", {"hidden_act": "gelu"}, False),
]


def check_activation(family, changes, is_known, device):
    stock = tiny_model(family, **changes).model.layers[0].mlp.experts.requires_grad_(False)
    ours = copy.deepcopy(stock).to(device)
    use_grouped_experts(ours)
    generator = torch.Generator().manual_seed(0)
    hidden, upstream = 8 * torch.randn(2, 7, 32, generator=generator)  # large enough to meet gpt-oss's caps
    gates, chosen = torch.rand(7, 4, generator=generator).topk(2)

    def results(experts, hidden):
        where = experts.down_proj.device
        inputs = [x.to(where).requires_grad_() for x in (hidden.clone(), gates.clone())]
        output = experts(inputs[0], chosen.to(where), inputs[1])
        return [x.detach().cpu() for x in (output, *torch.autograd.grad(output, inputs, upstream.to(where)))]

    for result, expected in zip(results(ours, hidden), results(stock, hidden), strict=True):
        assert relative_error(result, expected) < 1e-5
    assert (activation._fused(ours, ours.down_proj.device) is not None) == is_known
    hidden[3, 0] = torch.nan
    assert results(ours, hidden)[0].isnan().all(1).tolist() == [row == 3 for row in range(7)]


def check_unpacking(device, dtype):
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 17, 5, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(
        *((115, 135) if dtype == torch.float16 else (100, 150)), (3, 17, 5), dtype=torch.uint8, generator=generator
    )
    assert mxfp4.UNPACKING.works(torch.device(device), dtype)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype).mT.cpu()
    assert torch.equal(mxfp4.Mxfp4Stack(blocks, scales, dtype).to(device).unpack(slice(None), dtype).cpu(), expected)
