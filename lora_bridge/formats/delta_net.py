"""Splits and joins the factors of Gated DeltaNet's `in_proj_qkv`, which SGLang takes only as three layers."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from lora_bridge.adapters.weights import Factors
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.names import parent_of

JOINED_INPUT = "in_proj_qkv"
_PARTS = ("in_proj_q", "in_proj_k", "in_proj_v")


def split_input(factors: Factors, key_features: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the module name, A and B of q, k and v. They have the same A, and q and k have `key_features` rows."""
    parts = factors.b.tensor_split([key_features, 2 * key_features])
    for leaf, b in zip(_PARTS, parts, strict=True):
        yield f"{parent_of(factors.projection.name)}.{leaf}", factors.a, b


def with_inputs_joined(adapter: StoredAdapter) -> StoredAdapter:
    """Undoes `split_input` in a file. Parts that are incomplete or differ in A stay, for the reader to refuse."""
    tensors = dict(adapter.tensors)
    suffix = f".{_PARTS[0]}.lora_A.weight"
    for block in [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]:
        a_keys, b_keys = ([f"{block}.{leaf}.lora_{factor}.weight" for leaf in _PARTS] for factor in "AB")
        joined_a, joined_b = (f"{block}.{JOINED_INPUT}.lora_{factor}.weight" for factor in "AB")
        if joined_a in tensors or joined_b in tensors or not tensors.keys() >= {*a_keys, *b_keys}:
            continue
        a = tensors[a_keys[0]]
        same_a = all(torch.equal(tensors[key], a) for key in a_keys)
        if same_a and a.dim() == 2 and all(tensors[key].shape[1:] == a.shape[:1] for key in b_keys):
            tensors[joined_a] = a
            tensors[joined_b] = torch.cat([tensors[key] for key in b_keys])
            for key in (*a_keys, *b_keys):
                del tensors[key]
    return replace(adapter, tensors=tensors)
