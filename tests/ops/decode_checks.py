"""The decode kernels against fp64 arithmetic at awkward sizes. These run on a GPU, and in Triton's interpreter."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lora_bridge.adapters.grouped import LowRank, TokenGroups
from lora_bridge.ops import dispatch, frozen, norm, paged, recurrent
from lora_bridge.quant import mxfp4
from tests.adapters.gemm_cases import TOLERANCES
from tests.ops.recurrences import scan_inputs, token_by_token

# Query heads, key heads, head size, value size, window, sinks, and each sequence's number of keys.
ATTENTION = [
    (6, 2, 24, 24, None, False, [1, 16, 17, 70]),
    (3, 3, 40, 20, None, True, [600, 2]),  # split in three, of which the short sequence leaves two empty
    (18, 1, 16, 16, 5, True, [1, 5, 6, 100]),
    (4, 2, 8, 8, 300, True, [299, 420]),  # a window that is split
]
# Rows of each expert, input features, output features, rank, and whether B is shared.
GEMMS = [([5, 0, 11, 1, 0], 96, 40, 3, False), ([0, 300, 3], 32, 160, 40, True), ([9], 160, 33, 1, False)]


class Random:
    def __init__(self, device, dtype):
        self.device, self.dtype, self.generator = torch.device(device), dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def integers(self, low, high, *shape, dtype=torch.uint8):
        return torch.randint(low, high, shape, generator=self.generator, dtype=dtype).to(self.device)


def assert_close(actual, expected, dtype):
    assert actual.dtype == dtype
    size = float(expected.abs().max())
    torch.testing.assert_close(actual.double().cpu(), expected.cpu(), atol=TOLERANCES[dtype] * size, rtol=0)


def paged_sequences(draw, lengths, key_shape, value_shape, window):
    """Sequences that start in mid-page, in shuffled pages. Every slot that they cannot see holds NaN."""
    firsts = [(5 * row + 3) % 16 for row in range(len(lengths))]
    width = (max(lengths) + 31) // 16
    table = torch.randperm(len(lengths) * width, generator=draw.generator).view(-1, width)
    cache = paged.LayerCache(*(draw(16 * table.numel(), *shape).fill_(torch.nan) for shape in (key_shape, value_shape)))
    slots = []
    for pages, first, length in zip(table, firsts, lengths, strict=True):
        slots.append((16 * pages[:, None] + torch.arange(16)).flatten()[first : first + length][-(window or length) :])
        for stored in cache:
            stored[slots[-1]] = draw(len(slots[-1]), *stored.shape[1:])
    first_B = torch.tensor(firsts, device=draw.device)
    end_B = first_B + torch.tensor(lengths, device=draw.device)
    return cache, paged.PageTable(table.int().to(draw.device), first_B, end_B, 16, window, lengths), slots


def check_attention(attend, device, dtype):
    draw = Random(device, dtype)
    for heads, key_heads, size, value_size, window, has_sinks, lengths in ATTENTION:
        cache, pages, slots = paged_sequences(draw, lengths, (key_heads, size), (key_heads, value_size), window)
        query, sinks = draw(len(lengths), heads, size), 3 * draw(heads) if has_sinks else None
        output = attend(query, cache, pages, 0.3, sinks)
        for row, own in enumerate(slots):
            key, value = (x[own].double().repeat_interleave(heads // key_heads, dim=1) for x in cache)
            weights = (0.3 * torch.einsum("nd,knd->nk", query[row].double(), key)).exp()
            total = weights.sum(1) + (sinks.double().exp() if has_sinks else 0)
            assert_close(output[row], torch.einsum("nk,knv->nv", weights, value) / total[:, None], dtype)


def check_paged_attention(device, dtype):
    check_attention(paged.attend, device, dtype)
    assert all(paged.PAGED_ATTENTION.works(torch.device(device), dtype, *case[:4]) for case in ATTENTION)


def check_rotation(device, dtype):
    draw = Random(device, dtype)
    assert paged.ROTATE_AND_STORE.works(draw.device, dtype)
    for num_angles in (10, 20):  # gpt-oss gives each angle once, and Llama twice
        cache, pages, slots = paged_sequences(draw, [1, 13, 40], (3, 20), (3, 20), None)
        expected = [x.double() for x in cache]
        query, key, value, cos, sin = draw(3, 9, 20), draw(3, 3, 20), draw(3, 3, 20), *draw(2, 3, num_angles)
        turn = torch.complex(cos.double(), sin.double())[:, None, :10]
        turned = (torch.complex(*x.double().chunk(2, dim=2)) * turn for x in (query, key))
        turned_query, turned_key = (torch.cat([x.real, x.imag], dim=2) for x in turned)
        last = torch.stack([own[-1] for own in slots])
        expected[0][last], expected[1][last] = turned_key, value.double()
        assert_close(paged.rotate_and_store(query, key, value, cos, sin, cache, pages), turned_query, dtype)
        for stored, wanted in zip(cache, expected, strict=True):
            assert_close(stored.nan_to_num(), wanted.nan_to_num(), dtype)


def check_add_norm(device, dtype):
    draw = Random(device, dtype)
    assert norm.ADD_RMS_NORM.works(draw.device, dtype)
    residual, update, weight = draw(5, 1100), draw(5, 1100), draw(1100)
    total, normed = norm.add_rms_norm(residual, update, weight, 0.3)
    assert torch.equal(total, residual + update)
    exact = total.double()
    assert_close(normed, exact / (exact.square().mean(1, keepdim=True) + 0.3).sqrt() * weight.double(), dtype)


@torch.no_grad()
def check_dispatch(device, dtype):
    draw = Random(device, dtype)
    for num_tokens, top_k, width, has_bias in ((1, 1, 1100, True), (5, 3, 20, False), (150, 7, 3, True)):
        gates, chosen = draw(num_tokens, 9).topk(top_k)
        ours = dispatch.Dispatch.of(chosen, gates, 11, dtype)
        assert ours.is_fused
        experts, order = chosen.flatten().sort(stable=True)
        assert torch.equal(ours.expert_T, experts)
        assert torch.equal(ours.token_T, order // top_k)
        assert torch.equal(ours.gates_T, gates.flatten()[order])
        assert ours.groups.counts == chosen.flatten().bincount(minlength=11).tolist()
        rows, bias = draw(len(order), width), draw(11, width) if has_bias else None
        terms = rows.double() + (ours.gates_T.double()[:, None] * bias.double()[experts] if has_bias else 0)
        assert_close(
            ours.combine(rows, bias), terms.new_zeros(num_tokens, width).index_add(0, order // top_k, terms), dtype
        )


def check_frozen_gemm(device, dtype):
    """MXFP4 as transformers decodes it, and plain weights in both orientations: forward, backward, and with B."""
    draw = Random(device, dtype)
    for counts, in_features, out_features, rank, is_shared in GEMMS:
        blocks = draw.integers(0, 256, len(counts), out_features, in_features // 32, 16)
        scales = draw.integers(120, 128, *blocks.shape[:3])
        values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.to(device)
        experts = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        offsets = TokenGroups.from_counts(counts, draw.device).offsets_E
        x, upstream, hidden = (draw(sum(counts), size) for size in (in_features, out_features, rank))
        b = draw(1 if is_shared else len(counts), out_features, rank).float()
        expected = torch.einsum("ti,toi->to", x.double(), values.double()[experts])
        gradient = torch.einsum("to,toi->ti", upstream.double(), values.double()[experts])
        update = 0.7 * torch.einsum("tr,tor->to", hidden.double(), b.double()[experts * (not is_shared)])
        for weight in (
            mxfp4.Mxfp4Stack(blocks, scales, dtype),
            values.to(dtype).contiguous(),
            values.to(dtype).mT.contiguous().mT,
        ):
            forward, backward = (frozen._kernel(x, weight, transposed) for transposed in (False, True))
            assert_close(forward(x, offsets, LowRank(hidden, b, 0.7)), expected + update, dtype)
            assert_close(backward(upstream, offsets, None), gradient, dtype)
            groups, leaf = TokenGroups(offsets), x.clone().requires_grad_()
            output = frozen.frozen_gemm(leaf, weight, groups)  # the second case times the methods, and takes either
            assert_close(output.detach(), expected, dtype)
            assert_close(torch.autograd.grad(output, leaf, upstream)[0], gradient, dtype)
            assert dtype == torch.float32 or "counts" not in vars(groups), "the host read the offsets"


def check_recurrent_step(device, dtype):
    draw = Random(device, dtype)
    for has_beta in (True, False):
        inputs = scan_inputs(lambda *shape: draw(*shape).float(), 2, has_beta, key_size=20, value_size=40)
        inputs = inputs._replace(value_TNV=inputs.value_TNV.to(dtype))
        assert recurrent.RECURRENT_STEP.works(draw.device, dtype, *inputs.sizes)
        states, slots = draw(4, *inputs.state_shape).float(), torch.tensor([3, 1], device=device)
        expected_states = states.double()
        expected, expected_states[slots] = token_by_token(inputs, [1, 1], states[slots])
        assert_close(recurrent.step(inputs, states, slots), expected, dtype)
        assert_close(states, expected_states, torch.float32)


CHECKS = [
    check_recurrent_step,
    check_paged_attention,
    check_rotation,
    check_add_norm,
    check_dispatch,
    check_frozen_gemm,
]
