"""The router of DeepSeek-V3, which other families share: sigmoid scores, a choice of groups, then one of experts."""

from typing import Any


def megatron_routing_unsupported_reason(config: Any) -> str | None:
    """Says why Megatron's version of this router would choose or weigh experts otherwise than transformers' does."""
    top_k = config.num_experts_per_tok
    if bool(config.norm_topk_prob) != (top_k > 1):
        return (
            "Megatron normalises the chosen experts' weights whenever there are several, and this config has "
            f"norm_topk_prob={config.norm_topk_prob} with num_experts_per_tok={top_k}"
        )
    if config.topk_group < config.n_group and top_k // config.topk_group != 2:
        return (
            f"Megatron would rank groups of experts by their best {top_k // config.topk_group} scores "
            "(num_experts_per_tok / topk_group), and this model ranks them by their best 2"
        )
    return None
