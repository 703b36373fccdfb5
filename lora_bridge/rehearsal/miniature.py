"""A miniature of a model: its family and features, with random weights and a tokenizer that needs no download."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_VOCABULARY = 384


def byte_tokenizer() -> Any:
    """One token a byte, 259 in all, with a ChatML template. The stop token has id 1."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE
    )


def miniature_config(config: Any, *, layers: int, tp: int, cp: int, ep: int, etp: int) -> Any:
    """`config` with small sizes that the given layout still divides."""
    values = config.to_dict()
    kv_heads = max(2, tp * cp)
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": 16 * kv_heads,
        "num_attention_heads": 2 * kv_heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 8,
        "intermediate_size": 24 * tp * etp,
        "moe_intermediate_size": 24 * etp,
        "shared_expert_intermediate_size": 16 * tp,
        "sliding_window": 8,
        "vocab_size": _VOCABULARY * (1 if _VOCABULARY % tp == 0 else tp),
    }
    experts = ep * -(-2 * values.get("num_experts_per_tok", 2) // ep)
    sizes |= {key: min(values[key], experts) for key in ("num_experts", "num_local_experts") if values.get(key)}
    values |= {key: size for key, size in sizes.items() if values.get(key)}
    if kinds := values.get("layer_types"):
        values["layer_types"] = [kinds[index % len(kinds)] for index in range(layers)]
    values |= {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": None, "dtype": "float32"}
    values.pop("quantization_config", None)
    return type(config).from_dict(values)


def write_miniature(config: Any, folder: Path, *, trust_remote_code: bool = False) -> None:
    """A checkpoint with the same random weights on every rank. Call it before ranks join, or only the first writes."""
    model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        # Biases, sinks and norms are random too, so that a layout that drops one shows.
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(1 + 0.1 * noise if "norm" in name else noise * config.hidden_size**-0.5)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
