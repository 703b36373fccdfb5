import pytest
import torch

from lora_bridge.models.huggingface import paths
from lora_bridge.models.huggingface.attention import AttentionLayer, masked_attention
from lora_bridge.models.huggingface.paths import TreeAttention
from lora_bridge.ops import paged
from tests.devices import DEVICES
from tests.ops.decode_checks import check_attention
from tests.tiny_models import relative_error

LENGTHS = [150, 1, 200, 33, 70, 5]
FLAT = [[run] for run in range(6)]
TREE = [[0], [0, 1], [0, 2], [0, 2, 3], [0, 2, 4], [5]]


def full_matrix_attention(layer, run_paths, query, key, value):
    rows = torch.arange(sum(LENGTHS)).split(LENGTHS)
    visible = torch.zeros(sum(LENGTHS), sum(LENGTHS), dtype=torch.bool)
    for path in run_paths:
        seen = torch.cat([rows[run] for run in path])
        for position in range(len(seen) - LENGTHS[path[-1]], len(seen)):
            visible[seen[position], seen[: position + 1][-(layer.window or len(seen)) :]] = True
    key, value = (x.repeat_interleave(3, dim=1) for x in (key, value))
    weights = (query @ key.mT * layer.scale).exp() * visible
    sinks = 0 if layer.sinks_N is None else layer.sinks_N.cpu().double().exp().view(-1, 1, 1)
    return (weights / (weights.sum(3, keepdim=True) + sinks) @ value).transpose(1, 2)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("run_paths", [FLAT, TREE])
@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (None, True), (3, True), (128, False)])
def test_a_pack_attends_as_the_full_matrix_does(window, has_sinks, run_paths, device):
    """On a GPU this is the flash kernel, which takes nothing wider than 16 bits."""
    dtype, tolerance = (torch.float16, 2e-3) if device == "cuda" else (torch.float32, 1e-5)
    generator = torch.Generator().manual_seed(0)
    *inputs, upstream = (torch.randn(1, n, sum(LENGTHS), 24, generator=generator).to(dtype) for n in (6, 2, 2, 6))
    layer = AttentionLayer(0, 0.3, window, torch.linspace(-2, 6, 6, device=device) if has_sinks else None)

    def results(attend, *to):
        leaves = [x.to(*to).requires_grad_() for x in inputs]
        output = attend(*leaves)
        return [
            x.detach().cpu() for x in (output, *torch.autograd.grad(output, leaves, upstream.transpose(1, 2).to(*to)))
        ]

    pattern = TreeAttention(LENGTHS, run_paths, torch.device(device))
    ours = results(lambda *x: pattern(layer, *x), device)
    expected = results(lambda *x: full_matrix_attention(layer, run_paths, *x), torch.float64)
    assert max(map(relative_error, ours, expected)) < tolerance
    if device == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability() >= (8, 0):
        assert paths.FLASH_ATTENTION.works(torch.device("cuda", 0), dtype, 24)
        assert paths.FLASH_ATTENTION.works(torch.device("cuda", 0), torch.bfloat16, 64)


class AsIfOnCuda(torch.Tensor):
    """A CPU tensor that takes the branches written for CUDA."""

    is_cuda = True
    is_cpu = False


@pytest.mark.parametrize(
    ("dtype", "head_size", "has_mask", "key_heads"),
    [
        (torch.float16, 256, False, 2),
        (torch.float16, 512, False, 6),
        (torch.float16, 24, True, 6),
        (torch.float32, 24, False, 6),
    ],
)
def test_cuda_gets_grouped_keys_only_where_its_flash_kernel_applies(dtype, head_size, has_mask, key_heads, monkeypatch):
    calls = []
    attend = torch.nn.functional.scaled_dot_product_attention

    def recorded(query, key, *others, **options):
        calls.append((key.shape[1], options["enable_gqa"]))
        return attend(query, key, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", recorded)
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, n, 33, head_size, generator=generator).to(dtype) for n in (6, 2, 2)]
    layer = AttentionLayer(0, head_size**-0.5, None, None)
    causal = torch.ones(33, 33, dtype=torch.bool).tril()
    ours = masked_attention(layer, *(x.as_subclass(AsIfOnCuda) for x in inputs), causal if has_mask else None)

    query, key, value = (x.double()[:, [head * x.shape[1] // 6 for head in range(6)]] for x in inputs)
    expected = (query @ key.mT * layer.scale).masked_fill(~causal, -torch.inf).softmax(3) @ value
    assert calls == [(key_heads, key_heads < 6)]
    assert relative_error(ours.as_subclass(torch.Tensor), expected) < (2e-3 if dtype == torch.float16 else 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_plain_paged_attention_equals_exact_arithmetic(device, monkeypatch):
    monkeypatch.setattr(paged, "_GATHERED_ELEMENTS", dict.fromkeys(("cpu", "other"), 9000))
    for dtype in (torch.float32, torch.bfloat16):
        check_attention(paged.plain_attend, device, dtype)
