"""An adapter's base model, as the commands that work on files need it: its shapes, its checkpoint, its logits."""

import math
import os
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.errors import UserError
from lora_bridge.formats.checkpoint import INDEX_FILE, SINGLE_FILE
from lora_bridge.formats.files import StoredAdapter, download, read_json
from lora_bridge.models import adapted
from lora_bridge.spec import Projection

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "*.md", "LICENSE*", "NOTICE*", "USAGE*"]


@dataclass(frozen=True)
class BaseModel:
    source: ModelSource
    config: Any
    projections: list[Projection]
    num_parameters: int


@dataclass(frozen=True)
class LogitGaps:
    """Largest absolute differences, on the same random tokens in fp32."""

    to_peft: float
    to_base: float
    largest_logit: float

    @property
    def agrees(self) -> bool:
        """Within a hundredth of the adapter's effect, or within the rounding of a deep model."""
        return self.to_peft <= max(0.01 * self.to_base, 1e-5 * self.largest_logit)


def find_base(adapter: StoredAdapter, name: str | None, *, trust_remote_code: bool = False) -> BaseModel:
    """The model called `name`, or else the one that the adapter records. No weights are fetched."""
    recorded, revision = adapter.config.get("base_model_name_or_path"), adapter.config.get("revision")
    path = name or recorded
    if not path or not isinstance(path, str):
        raise UserError("The adapter does not record its base model. Name it with --base-model.")
    revision = revision if isinstance(revision, str) and not name else None
    source = ModelSource(os.path.expanduser(path), torch.float32, revision, trust_remote_code)
    try:
        skeleton = load_skeleton(source)
    except UserError as error:
        message = str(error).replace("model.path=", "the base model ").rstrip(".")
        raise UserError(f"{message}. Name the base model's folder or Hub name with --base-model.") from None
    return BaseModel(source, skeleton.config, adapted.find_sites(skeleton).projections, skeleton.num_parameters())


def checkpoint_folder(base: BaseModel) -> Path:
    """From the Hub come only the weights that transformers would load: repositories often hold other copies."""
    path, revision = base.source.path, base.source.revision
    if os.path.isdir(path):
        return Path(path)
    folder = download(path, ["config.json", *_SMALL_FILES, SINGLE_FILE], revision)
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return folder
    return download(path, [INDEX_FILE, *set(read_json(folder / INDEX_FILE).get("weight_map", {}).values())], revision)


def why_no_logits(base: BaseModel) -> str | None:
    if find_spec("peft") is None:
        return "peft is not installed"
    needed, free = 4 * base.num_parameters, psutil.virtual_memory().available
    if 2 * needed > free:  # loading and PEFT's merged experts both take room beside the weights
        return f"the base model takes {needed / 2**30:.1f} GiB in fp32, over half of the {free / 2**30:.1f} GiB free"
    return None


def _our_logits(base: BaseModel, weights: AdapterWeights) -> tuple[Tensor, Tensor]:
    """Without the adapter, and with it."""
    model = _load(base)
    before = _logits(model, base)
    adapted.set_weights(model, adapted.find_sites(model), weights)
    return before, _logits(model, base)


def compare_with_peft(base: BaseModel, weights: AdapterWeights, adapter: str) -> LogitGaps | str:
    """The gaps, or the error with which stock PEFT refuses `adapter`."""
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


def _load(base: BaseModel) -> Any:
    return load_model(base.source, torch.device("cpu")).float()  # MXFP4 experts arrive as bf16


@torch.no_grad()
def _logits(model: Any, base: BaseModel) -> Tensor:
    vocabulary = base.config.get_text_config().vocab_size
    return model.eval()(input_ids=torch.randint(vocabulary, (2, 16), generator=torch.Generator().manual_seed(0))).logits
