"""A grouped GEMM against fp64 arithmetic, expert by expert."""

import torch

from lora_bridge.adapters.grouped import TokenGroups, multiply_add

# (rows per expert, input features, output features): either side may be the rank.
CASES = [
    ([5, 0, 11, 1, 0], 40, 1),
    ([5, 0, 11, 1, 0], 2, 24),
    ([0, 70, 3], 300, 4),
    ([64, 129, 0, 1], 3, 150),
    ([9], 33, 17),
    ([0, 0, 0], 16, 8),
]
# Two roundings of the result, relative to its largest entry.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def check_gemm(gemm, counts, in_features, out_features, device, dtype):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    x, add, upstream = (draw(sum(counts), size) for size in (in_features, out_features, out_features))
    weight = draw(len(counts), out_features, in_features).float()
    ours = [each.to(device, copy=True).requires_grad_() for each in (x, weight, add)]
    exact = [each.double().requires_grad_() for each in (x, weight, add)]
    experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    expected = exact[2] + torch.einsum("ti,toi->to", exact[0], exact[1][experts])
    expected.backward(upstream.double())
    groups = TokenGroups.from_counts(torch.tensor(counts), torch.device(device))
    output = multiply_add(gemm, ours[0], ours[1], groups, ours[2])
    output.backward(upstream.to(device))

    assert output.dtype == dtype
    for actual, wanted in [(output, expected), *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]:
        size = float(wanted.detach().abs().max()) if wanted.numel() else 0.0
        torch.testing.assert_close(actual.cpu().double(), wanted, atol=TOLERANCES[dtype] * size, rtol=0)
    assert not ours[1].grad[torch.tensor(counts) == 0].any()
