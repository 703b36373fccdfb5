"""Finds an adapter's base model for `export`, `merge` and `verify`, and compares our logits on it with PEFT's."""

import math
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.engines.huggingface.loading import build_skeleton, load_config, load_model
from lora_bridge.engines.huggingface.quantization import stored_quantization
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.base_checkpoint import checkpoint_folder
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.models import adapted
from lora_bridge.models.huggingface.checkpoint_names import loaded_names
from lora_bridge.spec import Projection

_MULTIMODAL_KEY = re.compile(r"\.(language_model|visual|vision_\w+)\.")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "*.md", "LICENSE*", "NOTICE*", "USAGE*"]


@dataclass(frozen=True)
class BaseModel:
    """Where a base model is, and its shapes. It holds no weights."""

    source: ModelSource
    config: PreTrainedConfig
    projections: list[Projection]
    num_parameters: int
    # Gives the name in the loaded model of one of the checkpoint's keys.
    loaded_name: Callable[[str], str]
    # Whether the adapter is for the whole multimodal model, of which we otherwise load only the language model.
    adds_towers: bool

    def checkpoint_folder(self) -> Path:
        """Returns the folder of the model's weights, tokenizer and card, after downloading them if need be."""
        return checkpoint_folder(self.source.path, self.source.revision, _SMALL_FILES)


@dataclass(frozen=True)
class LogitGaps:
    """The largest absolute differences of our logits from PEFT's and from the base's, on random tokens in fp32."""

    to_peft: float
    to_base: float
    largest_logit: float

    @property
    def agrees(self) -> bool:
        """Whether PEFT is within a hundredth of the adapter's effect, or within the rounding of a deep model."""
        return self.to_peft <= max(0.01 * self.to_base, 1e-5 * self.largest_logit)


def find_base(adapter: StoredAdapter, name: str | None, *, trust_remote_code: bool = False) -> BaseModel:
    """Finds the model called `name`, or else the one that the adapter records. No weights are fetched."""
    path = name or adapter.config.get("base_model_name_or_path")
    revision = adapter.config.get("revision")
    if not path or not isinstance(path, str):
        raise UserError("The adapter does not record its base model. Name it with --base-model.")
    revision = revision if isinstance(revision, str) and not name else None
    source = ModelSource(os.path.expanduser(path), torch.float32, revision, trust_remote_code)
    try:
        config = load_config(source)
        skeleton = build_skeleton(config, source)
    except UserError as error:
        message = str(error).replace("model.path=", "the base model ").rstrip(".")
        raise UserError(f"{message}. Name the base model's folder or Hub name with --base-model.") from None
    drops_towers = type(skeleton.config) is not type(config)
    adds_towers = drops_towers and any(_MULTIMODAL_KEY.search(key) for key in adapter.tensors)
    if adds_towers:
        with torch.device("meta"):
            skeleton = AutoModelForImageTextToText.from_config(config, trust_remote_code=trust_remote_code)
    projections = adapted.find_sites(skeleton).projections
    if not stored_quantization(skeleton.config):
        source = replace(source, quantize=adapter.quantize)
    return BaseModel(source, config, projections, skeleton.num_parameters(), loaded_names(skeleton), adds_towers)


def comparison_unsupported_reason(base: BaseModel) -> str | None:
    """Says why `compare_with_peft` cannot run on this machine, if it cannot."""
    if find_spec("peft") is None:
        return "peft is not installed"
    needed = 4 * base.num_parameters
    free = psutil.virtual_memory().available
    if 2 * needed > free:  # loading and PEFT's merged experts both take room beside the weights
        return f"the base model takes {needed / 2**30:.1f} GiB in fp32, over half of the {free / 2**30:.1f} GiB free"
    return None


def _our_logits(base: BaseModel, weights: AdapterWeights) -> tuple[Tensor, Tensor]:
    """Returns our logits without the adapter, and with it."""
    model = _load(base)
    before = _logits(model, base)
    adapted.set_weights(model, adapted.find_sites(model), weights)
    return before, _logits(model, base)


def compare_with_peft(base: BaseModel, weights: AdapterWeights, adapter: str) -> LogitGaps | str:
    """Compares PEFT's logits for the folder `adapter` with ours for `weights`. If PEFT fails, returns its error."""
    from peft import PeftModel

    before, ours = _our_logits(base, weights)
    model = _load(base)
    try:
        with warnings.catch_warnings(action="ignore"):  # what it warns of shows in the logits
            theirs = _logits(PeftModel.from_pretrained(model, os.path.expanduser(adapter), torch_device="cpu"), base)
    except Exception as error:  # any failure of PEFT's is the finding
        return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    gaps = (ours - theirs, ours - before, ours)
    return LogitGaps(*(gap.abs().nan_to_num(math.inf).max().item() for gap in gaps))


def _load(base: BaseModel) -> PreTrainedModel:
    if base.adds_towers:
        options = {"dtype": torch.float32, "use_kernels": False, **base.source.hub_options}
        return AutoModelForImageTextToText.from_pretrained(base.source.path, **options)
    unpacked = replace(base.source, keep_packed=False)  # PEFT adapts only plain stacks
    return load_model(unpacked, torch.device("cpu")).float()  # MXFP4 experts arrive as bf16


@torch.no_grad()
def _logits(model: PreTrainedModel, base: BaseModel) -> Tensor:
    vocabulary = base.config.get_text_config().vocab_size
    return model.eval()(input_ids=torch.randint(vocabulary, (2, 16), generator=torch.Generator().manual_seed(0))).logits
