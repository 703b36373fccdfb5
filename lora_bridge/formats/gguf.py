"""Writes an adapter as the GGUF file that llama.cpp and Ollama apply to a GGUF base, experts included.

Each pair of tensors is named after a tensor of the base, and follows what llama.cpp's converter did to that tensor.
Shapes are in torch's order, which the `gguf` package reverses.
"""

from __future__ import annotations

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights, Factors
from lora_bridge.errors import UserError
from lora_bridge.families import all_families, family_of
from lora_bridge.families.family import GgufLayout
from lora_bridge.formats.files import TEMPLATE_FILE
from lora_bridge.formats.reshaping import split_gate_up
from lora_bridge.spec import layer_pattern

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

GGUF_FILE = "adapter.gguf"
OLLAMA_FILE = "Modelfile"
_BASE_FILE = "base.gguf"
_MERGE_ADVICE = "Run `lora-bridge merge`, and convert the result with llama.cpp's convert_hf_to_gguf.py."
# The names of a layer's tensors, by the projection's role and last name.
_LAYER_TENSORS = {
    ("attention", "q_proj"): "attn_q",
    ("attention", "k_proj"): "attn_k",
    ("attention", "v_proj"): "attn_v",
    ("attention", "o_proj"): "attn_output",
    ("mlp", "gate_proj"): "ffn_gate",
    ("mlp", "up_proj"): "ffn_up",
    ("mlp", "down_proj"): "ffn_down",
    ("router", "gate"): "ffn_gate_inp",
    ("router", "router"): "ffn_gate_inp",
    ("experts", "down_proj"): "ffn_down_exps",
}


def write_gguf(weights: AdapterWeights, config: PreTrainedConfig, folder: Path, training: Mapping[str, Any]) -> None:
    """Writes the adapter, and a Modelfile that gives it to Ollama, into the existing `folder`."""
    import gguf

    layout = _layout_of(config)
    writer = gguf.GGUFWriter(folder / GGUF_FILE, layout.architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    # With alpha 0, llama.cpp applies no scale of its own. Each projection's is in its B, so they may differ.
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
    for factors in weights.values():
        for name, a, b in _pairs(factors, config, layout):
            writer.add_tensor(f"{name}.weight.lora_a", a.float().contiguous().numpy())
            writer.add_tensor(f"{name}.weight.lora_b", (b.float() * factors.plan.scale).contiguous().numpy())
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    (folder / OLLAMA_FILE).write_text(_modelfile(training), encoding="utf-8")


def gguf_usage(
    folder: str, config: PreTrainedConfig, base_model: str | None, training: Mapping[str, Any], *, has_template: bool
) -> str:
    """Returns the shell commands that convert the base, and that run the export in `folder` on it."""
    base_file, adapter_file, modelfile, template = (
        os.path.join(folder, name) for name in (_BASE_FILE, GGUF_FILE, OLLAMA_FILE, TEMPLATE_FILE)
    )
    source = ["--remote", base_model] if base_model and not os.path.isdir(base_model) else [base_model or "BASE_MODEL"]
    chat = ["llama-cli", "--model", base_file, "--lora", adapter_file]
    if has_template:
        chat += ["--chat-template-file", template]
    if system_prompt := training.get("data.system_prompt"):
        chat += ["--system-prompt", str(system_prompt)]
    if template_args := training.get("data.template_args"):
        chat += ["--chat-template-kwargs", json.dumps(template_args, ensure_ascii=False)]
    lines = [
        "# In a checkout of llama.cpp, unless you have a GGUF of the base to copy there:",
        shlex.join(["python", "convert_hf_to_gguf.py", *source, "--outfile", base_file]),
        shlex.join(chat),
    ]
    if _layout_of(config).ollama_takes_adapters:
        lines.append("# If Ollama refuses the adapter or aborts, give it the result of `lora-bridge merge` instead.")
    else:
        lines.append("# Ollama 0.24 cannot run any adapter on this family. Give it the result of `lora-bridge merge`.")
    lines.append(shlex.join(["ollama", "create", "my-model", "--file", modelfile]))
    if has_template or template_args:
        lines.append("# Ollama does not get the chat template or its arguments. Add a TEMPLATE to the Modelfile.")
    return "\n".join(lines)


def _layout_of(config: PreTrainedConfig) -> GgufLayout:
    family = family_of(config)
    if family.gguf is None:
        checked = ", ".join(name for name, each in all_families().items() if each.gguf)
        raise UserError(
            f"llama.cpp's layout of {family.model_type} models has not been checked, so a GGUF adapter could act on "
            f"the wrong rows. These have been: {checked}. {_MERGE_ADVICE}"
        )
    return family.gguf


def _pairs(factors: Factors, config: PreTrainedConfig, layout: GgufLayout) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yields the name of each base tensor that the projection became, with its A and its unscaled B."""
    projection = factors.projection
    a, b = factors.a, factors.b
    if projection.spans_vocabulary:
        if config.tie_word_embeddings:
            raise UserError(
                f"In llama.cpp this model's embeddings and head are one tensor, which cannot take the adapter of "
                f"{projection.name} alone. {_MERGE_ADVICE}"
            )
        # llama.cpp looks a token's row up in A.
        yield ("token_embd", a.T, b) if projection.role == "embeddings" else ("output", a, b)
        return
    if projection.num_experts:  # llama.cpp indexes both factors by expert, so a shared one is repeated.
        a, b = factors.per_expert("a"), factors.per_expert("b")
    layer = re.search(r"\.layers\.(\d+)\.", projection.name)
    tensor = _LAYER_TENSORS.get((projection.role, projection.leaf))
    if layer and projection.num_experts and projection.leaf == "gate_up_proj":
        gate_b, up_b = split_gate_up(b, interleaved=projection.family.interleaves_gate_up)
        yield f"blk.{layer[1]}.ffn_gate_exps", a, gate_b
        yield f"blk.{layer[1]}.ffn_up_exps", a, up_b
    elif layer and tensor:
        if layout.pairs_rotary_rows and tensor in ("attn_q", "attn_k"):
            b = _with_rotary_pairs(b, config.num_attention_heads if tensor == "attn_q" else config.num_key_value_heads)
        yield f"blk.{layer[1]}.{tensor}", a, b
    else:
        raise UserError(f"{layer_pattern(projection.name)} has no known tensor in llama.cpp. {_MERGE_ADVICE}")


def _with_rotary_pairs(b: Tensor, num_heads: int) -> Tensor:
    """Reorders each head's rows from two halves to alternating pairs."""
    return b.unflatten(0, (num_heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def _modelfile(training: Mapping[str, Any]) -> str:
    lines = [f"FROM ./{_BASE_FILE}", f"ADAPTER ./{GGUF_FILE}"]
    system_prompt = str(training.get("data.system_prompt") or "")
    if '"""' in system_prompt or system_prompt.endswith('"'):
        lines.append("# A Modelfile cannot quote the system prompt, which is in README.md. Send it with each request.")
    elif system_prompt:
        lines.append(f'SYSTEM """{system_prompt}"""')
    return "\n".join(lines) + "\n"
