"""A miniature of a model: its family and features, with random weights and a tokenizer that needs no download."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedTokenizerFast,
)

from lora_bridge.families import family_of
from lora_bridge.families.shrinking import MiniatureSize, shrink_language_model, shrink_towers
from lora_bridge.rehearsal.quantising import quantise_checkpoint, with_small_quantisation

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_end|>", "<|im_start|>"]
_BYTE_SETTINGS = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": None, "dtype": "float32"}
_CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer() -> PreTrainedTokenizerFast:
    """Returns a ChatML tokenizer with one token for each byte and three special ones. The stop token has id 1."""
    tokens = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<|endoftext|>", eos_token="<|im_end|>", chat_template=_CHAT_TEMPLATE
    )


def miniature_config(config: PreTrainedConfig, *, layers: int, tp: int, cp: int, ep: int, etp: int) -> PreTrainedConfig:
    """Returns `config` shrunk for these parallel sizes, in fp32, with its quantisation and the byte tokenizer's ids."""
    text = config.get_text_config()
    size = MiniatureSize(layers=layers, tp=tp, cp=cp, ep=ep, etp=etp)
    values = shrink_language_model(
        family_of(config), text.to_dict(), size, depth=text.num_hidden_layers, own_keys=text.attribute_map
    )
    values |= _BYTE_SETTINGS
    if text is not config:
        # Some multimodal models put the padding token in the place of an image's tokens.
        text_values = values | {"pad_token_id": 0}
        text_values.pop("quantization_config", None)
        values = shrink_towers(config.to_dict(), values["hidden_size"]) | _BYTE_SETTINGS | {"text_config": text_values}
    return type(config).from_dict(with_small_quantisation(values))


def write_miniature(config: PreTrainedConfig, folder: Path, *, trust_remote_code: bool = False) -> None:
    """Writes a checkpoint of `config` to `folder`, with random weights that are the same on every rank.

    Call it before the process group starts: after that, transformers writes on the first rank only.
    """
    has_towers = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = AutoModelForImageTextToText if has_towers else AutoModelForCausalLM
    model = auto_class.from_config(config, trust_remote_code=trust_remote_code)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        # Biases, sinks and norms are random too, so that an engine that drops one gives other results.
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if "norm" in name:  # Some start at 0 and add 1. A gain of 2 would magnify rounding at each layer.
                parameter.add_(0.1 * noise)
            else:
                parameter.copy_(noise * config.get_text_config().hidden_size ** -0.5)
    model.save_pretrained(folder)
    if quantisation := getattr(config, "quantization_config", None):
        quantise_checkpoint(folder, quantisation)
    byte_tokenizer().save_pretrained(folder)
