"""The interface that `export` and `verify` use for every program that loads adapter folders."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.families import Family, family_of
from lora_bridge.formats.files import StoredAdapter
from lora_bridge.formats.fused import FusedPacking
from lora_bridge.formats.keys import StoredFactor
from lora_bridge.spec import Projection

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """What the caller of an export decides. With `rank` and `alpha`, every projection is resized to those."""

    base_model: str | None = None
    rank: int | None = None
    alpha: float | None = None
    shared_outer: bool = False


@dataclass(frozen=True)
class InspectedFile:
    """An adapter file whose keys have been identified, for a consumer to check against its loading rules."""

    adapter: StoredAdapter
    factors: list[StoredFactor]
    modules: set[str]
    packing: FusedPacking
    config: PreTrainedConfig

    @property
    def family(self) -> Family:
        return family_of(self.config)


class Consumer(ABC):
    """A program that loads adapters. `format` is its value of `--format`, and `name` is how messages spell it."""

    format: str
    name: str
    # Whether it can take a factor that all experts share as one matrix, in place of a copy for each expert.
    takes_shared_outer = False
    # Whether it takes Gated DeltaNet's `in_proj_qkv` as three layers.
    splits_delta_net_input = False

    @abstractmethod
    def convert(self, weights: AdapterWeights, config: PreTrainedConfig, options: ExportOptions) -> StoredAdapter:
        """Returns the tensors and the adapter config from which this program computes the update of `weights`."""

    @abstractmethod
    def usage(
        self,
        weights: AdapterWeights,
        config: PreTrainedConfig,
        adapter_config: Mapping[str, Any],
        folder: str,
        *,
        has_template: bool,
    ) -> str:
        """Returns the shell command or the code that loads the export in `folder`, and its chat template if any."""

    @abstractmethod
    def loading_problem(self, stored: StoredFactor, file: InspectedFile) -> str | None:
        """Says why this program would refuse, ignore or misread one tensor of a file. An export would fix that."""

    @abstractmethod
    def warnings(self, file: InspectedFile) -> Iterator[str]:
        """Yields what could still go wrong with a file in another release, or under other settings."""

    def unsupported_reason(self, projection: Projection, config: PreTrainedConfig) -> str | None:
        """Says why this program cannot be trusted to adapt `projection` at all, however the file is written."""
        return None
