"""Compares Transformer Engine's real modules, on the CPU runtime's kernels, with plain torch."""

from itertools import product

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch.testing import assert_close
from transformer_engine.pytorch.attention.rope import apply_rotary_pos_emb
from transformer_engine.pytorch.optimizers import FusedAdam, multi_tensor_applier


def randomized(layer):
    for parameter in layer.parameters():
        parameter.data.normal_(std=0.5)
    return layer


def assert_same_function(got, want, inputs):
    assert_close(got, want)
    grad = torch.randn_like(want)
    assert_close(torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, inputs, grad))


def check_linear_layers():
    x = torch.randn(5, 3, 14, requires_grad=True)
    layer = randomized(te.Linear(14, 6))
    assert_same_function(layer(x), F.linear(x, layer.weight, layer.bias), [x, layer.weight, layer.bias])

    for norm, zero_centered in product(["LayerNorm", "RMSNorm"], [False, True]):
        layer = randomized(te.LayerNormLinear(14, 6, eps=1e-3, normalization=norm, zero_centered_gamma=zero_centered))
        gain = layer.layer_norm_weight + zero_centered
        if norm == "RMSNorm":
            normed = F.rms_norm(x, [14], gain, 1e-3)
        else:
            normed = F.layer_norm(x, [14], gain, layer.layer_norm_bias, 1e-3)
        assert_same_function(layer(x), F.linear(normed, layer.weight, layer.bias), [x, *layer.parameters()])

    layer = te.Linear(14, 6, bias=False, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True)
    layer.weight.main_grad = torch.ones(6, 14)
    layer(x.bfloat16()).sum().backward()
    assert_close(layer.weight.main_grad, 1 + x.bfloat16().float().sum((0, 1)).expand(6, 14))


def check_grouped_linear():
    layer = randomized(te.GroupedLinear(3, 10, 6))
    for splits in ([4, 0, 7], [0, 0, 0]):
        x = torch.randn(sum(splits), 10, requires_grad=True)
        parameters = dict(layer.named_parameters())
        want = [
            F.linear(x_e, parameters[f"weight{e}"], parameters[f"bias{e}"]) for e, x_e in enumerate(x.split(splits))
        ]
        assert_same_function(layer(x, splits), torch.cat(want), [x, *layer.parameters()])


def check_optimizer():
    for decoupled, reference in ((True, torch.optim.AdamW), (False, torch.optim.Adam)):
        ours = [torch.randn(3, 5, requires_grad=True), torch.randn(7, requires_grad=True)]
        theirs = [parameter.detach().clone().requires_grad_() for parameter in ours]
        settings = {"lr": 0.1, "betas": (0.8, 0.95), "eps": 1e-3, "weight_decay": 0.3}
        optimizers = FusedAdam(ours, adam_w_mode=decoupled, **settings), reference(theirs, **settings)
        for _ in range(4):
            for mine, other in zip(ours, theirs, strict=True):
                mine.grad = torch.randn_like(mine)
                other.grad = mine.grad.clone()
            grads, flag = [parameter.grad for parameter in ours], torch.zeros(1, dtype=torch.int)
            norm, _ = multi_tensor_applier(tex.multi_tensor_l2norm, flag, [grads], False)
            multi_tensor_applier(tex.multi_tensor_scale, flag, [grads, grads], 0.5 / norm.item())
            assert_close(norm[0], torch.nn.utils.clip_grad_norm_(theirs, 0.5))
            for optimizer in optimizers:
                optimizer.step()
            assert_close(ours, theirs)


def check_rope():
    shapes = {"sbhd": (6, 3, 2, 12), "bshd": (3, 6, 2, 12), "thd": (12, 2, 12)}
    cuts = [(1, 0), (2, 0), (2, 1), (4, 2)]
    # Unrelated angles in the two halves, so that a transposed rotation cannot pass as the inverse one.
    freqs = torch.randn(40, 1, 1, 8)
    for layout, interleaved, (cp_size, cp_rank), offset in product(shapes, [False, True], cuts, [False, True]):
        x = torch.randn(shapes[layout], requires_grad=True)
        options = {"tensor_format": layout, "interleaved": interleaved, "cp_size": cp_size, "cp_rank": cp_rank}
        options["start_positions"] = torch.tensor([5, 0, 11], dtype=torch.int32) if offset else None
        if layout == "thd":
            options["cu_seqlens"] = torch.tensor([0, 2, 8, 12], dtype=torch.int32) * cp_size
        fused, unfused = (apply_rotary_pos_emb(x, freqs, fused=fused, **options) for fused in (True, False))
        assert_same_function(fused, unfused, [x])
