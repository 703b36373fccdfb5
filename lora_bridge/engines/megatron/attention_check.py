"""Asks Transformer Engine (TE) which attention kernel each layer will get, before the weights are loaded.

The answer depends on the GPU, cuDNN, the flash-attn packages and TE's release. TE itself would say nothing of a slow
choice, and would report an impossible one only in the first step.
"""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from typing import Any
from unittest import mock

import torch
from torch import nn

from lora_bridge.console import log
from lora_bridge.distributed import World
from lora_bridge.errors import UserError

_TYPICAL_LENGTH = 2048
_ADVICE = "Use model.dtype=bfloat16, a newer GPU, cuDNN or Transformer Engine, or install flash-attn"


def check_attention(chunks: list[nn.Module], dtype: torch.dtype) -> None:
    """Logs the kernels, warns of unfused attention, and refuses a model that has no kernel. It is collective."""
    try:
        answers = {_ask(dict(question)) for question in _questions(chunks, dtype)}
    except Exception as error:  # This is TE's private code, and a run needs no answer.
        answers = {("unknown", f"{type(error).__name__}: {error}")}
    reasons = dict(sorted(set().union(*World.current().gather(answers))))
    if "none" in reasons:
        raise UserError(
            f"Transformer Engine has no attention kernel for this model and layout here. {_ADVICE}; or set "
            f"parallel.cp=1, which allows unfused attention. Its reasons:{reasons['none']}"
        )
    if "unfused" in reasons:
        log(
            "Warning: Transformer Engine will run attention unfused here, and its memory grows with the square of "
            f"the length. {_ADVICE}; or use engine=transformers. Its reasons:{reasons['unfused']}"
        )
    elif "unknown" in reasons:
        log(f"Warning: Transformer Engine could not be asked for its attention kernel. {reasons['unknown']}")
    elif reasons:
        log(f"Attention: {' and '.join(reasons)}")


def _questions(chunks: list[nn.Module], dtype: torch.dtype) -> set[tuple[tuple[str, Any], ...]]:
    """Returns the distinct `AttentionParams` of this rank's layers, as they will be in training on packed samples."""
    from transformer_engine.pytorch import DotProductAttention

    layers = [module for chunk in chunks for module in chunk.modules() if isinstance(module, DotProductAttention)]
    return {tuple(_attention_params(layer, dtype).items()) for layer in layers}


def _attention_params(layer: Any, dtype: torch.dtype) -> dict[str, Any]:
    cp = layer.config.context_parallel_size
    return {
        "qkv_dtype": dtype,
        "nominal_dtype": dtype,
        "qkv_layout": "thd_thd_thd",
        "attn_mask_type": "padding_causal",
        "bottom_right_diagonal": False,
        "max_seqlen_q": _TYPICAL_LENGTH * cp,
        "max_seqlen_kv": _TYPICAL_LENGTH * cp,
        "num_tokens_q": _TYPICAL_LENGTH,
        "num_tokens_kv": _TYPICAL_LENGTH,
        "num_heads": layer.num_attention_heads // layer.tp_size,
        "num_gqa_groups": layer.num_gqa_groups_per_partition,
        "head_dim_qk": layer.hidden_size_per_attention_head_k,
        "head_dim_v": layer.hidden_size_per_attention_head_v,
        "window_size": tuple(layer.window_size),
        "softmax_type": getattr(layer, "softmax_type", "vanilla"),
        "attention_dropout": layer.attention_dropout,
        "deterministic": layer.deterministic,
        "core_attention_bias_requires_grad": False,
        "context_parallel": cp > 1,
        "cp_size": cp,
        "cp_comm_type": layer.cp_comm_type,
        "is_training": True,
    }


def _ask(params: dict[str, Any]) -> tuple[str, str]:
    """Returns the name of TE's choice, and its reasons for passing over the others, each on a line of its own."""
    from transformer_engine.pytorch.attention.dot_product_attention import utils

    known = {field.name for field in dataclasses.fields(utils.AttentionParams)}
    question = utils.AttentionParams(**{name: value for name, value in params.items() if name in known})
    with _debug_records(utils) as records:
        flash, _, fused, _, unfused, *_ = utils.get_attention_backend(question)
    lines = [record.getMessage() for record in records]
    choice = "FlashAttention" if flash else "cuDNN's fused kernel" if fused else "unfused" if unfused else "none"
    reasons = [line for line in lines if line.startswith("Disabling")] or ["It gave none."]
    return choice, "".join(f"\n  {line}" for line in reasons)


@contextmanager
def _debug_records(utils: Any) -> Iterator[list[logging.LogRecord]]:
    """Collects what TE's selection would print under NVTE_DEBUG, which is the only place where it gives reasons."""
    handler = BufferingHandler(capacity=1000)
    logger = logging.getLogger("DotProductAttention")
    level = logger.level
    with (
        mock.patch.object(utils.AttentionLogging, "_log_level", logging.DEBUG),
        mock.patch.multiple(logger, handlers=[handler], propagate=False),
    ):
        try:
            yield handler.buffer
        finally:
            logger.setLevel(level)
