"""Plain torch in place of the compiled operators that the servers' CUDA wheels cannot run on a CPU.

Each has the signature of vLLM 0.35.0's operator, and writes its result into the same argument.

Shapes: T tokens, Q new tokens of one sequence, S all of its tokens, H key heads, G query heads for each key head,
D head size, N cache blocks, B tokens in a block, E experts, K experts for each token, L adapter slots.
"""

import torch
from torch import Tensor
from torch.nn import functional


def write_cache(key_THD: Tensor, value_THD: Tensor, keys_NHBD: Tensor, values_NHBD: Tensor, slots_T: Tensor, *_, **__):
    """Stores each token's key and value in its slot of the paged cache. Padding has a negative slot."""
    is_real_T = slots_T >= 0
    slots = slots_T[is_real_T]
    block_size = keys_NHBD.shape[2]
    for cache_NHBD, new_THD in ((keys_NHBD, key_THD), (values_NHBD, value_THD)):
        cache_NHBD[slots // block_size, :, slots % block_size] = new_THD[: len(slots_T)][is_real_T]


def paged_attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    """Computes causal attention over the paged cache, one sequence at a time."""
    if not options["causal"] or options["softcap"] or options["alibi_slopes"] is not None:
        raise NotImplementedError("Only causal attention is written here, with a window and sinks.")
    for index, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[index : index + 2].tolist())
        keys_SHD = _read_cache(key_cache, block_table[index], length)
        values_SHD = _read_cache(value_cache, block_table[index], length)
        queries_QHGD = query[rows].unflatten(1, (keys_SHD.shape[1], -1))
        scores_HGQS = options["scale"] * torch.einsum("qhgd,shd->hgqs", queries_QHGD, keys_SHD)
        weights_HGQS = _attention_weights(scores_HGQS, options["sliding_window"], options["s_aux"])
        output[rows] = torch.einsum("hgqs,shd->qhgd", weights_HGQS, values_SHD).flatten(1, 2)


def _read_cache(cache_NHBD: Tensor, blocks: Tensor, length: int) -> Tensor:
    positions_S = torch.arange(length)
    block_size = cache_NHBD.shape[2]
    return cache_NHBD[blocks[positions_S // block_size], :, positions_S % block_size]


def _attention_weights(scores_HGQS: Tensor, window: int, sinks: Tensor | None) -> Tensor:
    """Takes the softmax over the keys that each query may see. A sink is one more key, whose value is zero."""
    num_key_heads, group_size, num_queries, length = scores_HGQS.shape
    num_earlier = length - num_queries
    is_visible_QS = torch.ones(num_queries, length, dtype=torch.bool).tril(num_earlier)
    if window > 0:
        is_visible_QS = is_visible_QS.triu(num_earlier - window + 1)
    scores_HGQS = scores_HGQS.masked_fill(~is_visible_QS, -torch.inf)
    if sinks is None:
        return scores_HGQS.softmax(-1)
    sinks_HGQ1 = sinks.view(num_key_heads, group_size, 1, 1).expand(-1, -1, num_queries, 1)
    return torch.cat([scores_HGQS, sinks_HGQ1], -1).softmax(-1)[..., :-1]


def topk_softmax(weights_TK, experts_TK, _, logits_TE, renormalize=False, bias=None, is_padding=None):
    """Chooses each token's experts, and gives them their softmax weights."""
    if bias is not None:
        raise NotImplementedError("Routing with a balancing bias is not written here.")
    best = logits_TE.float().softmax(-1).topk(experts_TK.shape[1])
    experts_TK.copy_(best.indices)
    weights_TK.copy_(functional.normalize(best.values, p=1, dim=-1) if renormalize else best.values)


def sort_into_blocks(experts_TK, num_experts, block_size, sorted_pairs, block_experts, num_padded, expert_map=None, *_):
    """Lists the (token, choice) pairs by expert, and pads each expert's to whole blocks with an index past the end."""
    if expert_map is not None:
        raise NotImplementedError("Expert parallelism is not written here.")
    padding = experts_TK.numel()
    sorted_pairs.fill_(padding)
    block_experts.fill_(-1)
    num_blocks = 0
    for expert in range(num_experts):
        pairs = (experts_TK.flatten() == expert).nonzero().flatten()
        for start in range(0, len(pairs), block_size):
            block = pairs[start : start + block_size]
            sorted_pairs.narrow(0, num_blocks * block_size, len(block)).copy_(block)
            block_experts[num_blocks] = expert
            num_blocks += 1
    num_padded.fill_(num_blocks * block_size)


def sort_into_blocks_by_adapter(
    experts_TK,
    slots_T,
    num_experts,
    block_size,
    num_slots,
    _,
    __,
    sorted_pairs,
    block_experts,
    num_padded,
    enabled_L,
    *___,
):
    """Does what `sort_into_blocks` does once for each adapter slot, with only the tokens that use that adapter."""
    for slot in range(num_slots):
        is_in_slot_T = (slots_T[: len(experts_TK)] == slot) & bool(enabled_L[slot])
        outputs = [tensor.view(num_slots, -1)[slot] for tensor in (sorted_pairs, block_experts, num_padded)]
        sort_into_blocks(experts_TK.masked_fill(~is_in_slot_T[:, None], -1), num_experts, block_size, *outputs)


def swiglu(output: Tensor, gate_up: Tensor) -> None:
    """Computes the gated activation of rows that hold all gate features first."""
    gate, up = gate_up.chunk(2, -1)
    output.copy_(functional.silu(gate) * up)


def clamped_swiglu(output: Tensor, gate_up: Tensor, alpha: float = 1.702, limit: float = 7.0) -> None:
    """Computes gpt-oss's gated activation, of rows in which gate and up features alternate."""
    gate, up = gate_up.unflatten(-1, (-1, 2)).unbind(-1)
    gate = gate.clamp(max=limit)
    output.copy_(gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1))


def sum_choices(outputs_TKD: Tensor, total_TD: Tensor, *_) -> None:
    """Adds up the weighted outputs of each token's experts."""
    total_TD.copy_(outputs_TKD.sum(1))
