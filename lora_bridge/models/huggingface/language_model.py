"""Finds the language model in a transformers checkpoint or model, which may also hold vision and audio towers."""

from typing import Any

from torch import nn


def auto_class(config: Any) -> Any:
    """Returns the `AutoModel` class that loads a checkpoint of this config with its language model's head.

    That is the causal one wherever transformers has it, which for some multimodal checkpoints drops the towers.
    """
    import transformers

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal |= "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if is_multimodal and not is_causal:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def decoder_of(model: Any) -> Any:
    """Returns the part of the model that turns token ids into the hidden states that the head reads.

    It is the innermost model that holds the embeddings. `base_model` may be a multimodal wrapper, or the whole model.
    """
    from transformers import PreTrainedModel

    embeddings: nn.Module = model.get_input_embeddings()
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return [each for each in models if embeddings in each.modules()][-1]
