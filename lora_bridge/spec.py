"""What to adapt and how: `LoraSpec`, and its resolution against a model's projections. No torch."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Literal, get_args

from lora_bridge.errors import UserError, did_you_mean
from lora_bridge.families import Family, family_named
from lora_bridge.families.names import megatron_paths

Role = Literal["attention", "mlp", "experts", "router", "embeddings", "head", "towers"]
ExpertMode = Literal["per_expert", "shared", "shared_outer"]
Backend = Literal["auto", "torch", "triton", "te", "loop"]

_FUSED_HALVES = ("gate_proj", "up_proj")
# The two roles that have a row for each token, and the paths of their layers in Megatron.
_VOCABULARY_PATHS = {"embeddings": "embedding.word_embeddings", "head": "output_layer"}


@dataclass(frozen=True)
class Projection:
    """One matrix that can get an adapter, or one stack of expert matrices, with its Hugging Face name and full size.

    The embeddings count as a projection from one-hot tokens, so their `in_features` is the size of the vocabulary.
    """

    name: str
    role: Role
    in_features: int
    out_features: int
    num_experts: int = 0
    top_k: int = 0
    # False where transformers holds the weight as a bare parameter, not in a Linear: fused experts, most routers.
    is_module: bool = True
    # Empty if the model does not tell, as most Megatron models do not. So it takes no part in comparisons.
    model_type: str = field(default="", compare=False)
    # True where training on text may not reach an adapter, as in a vision tower. `_matches` says what selects it.
    needs_naming: bool = field(default=False, compare=False)
    # True for a module that holds its weight as [in, out], as GPT-2's Conv1D does.
    is_transposed: bool = field(default=False, compare=False)

    @property
    def leaf(self) -> str:
        """The last part of the dotted name, such as `q_proj`."""
        return self.name.rpartition(".")[2]

    @property
    def family(self) -> Family:
        """The record of the model that this projection belongs to."""
        return family_named(self.model_type)

    @property
    def spans_vocabulary(self) -> bool:
        """Whether this is the embeddings or the output head."""
        return self.role in _VOCABULARY_PATHS

    @property
    def was_in_all_linear(self) -> bool:
        """Whether `all-linear` took this layer in earlier releases only, so that their adapters may have it."""
        is_inside_router = self.role == "router" and self.leaf not in self.family.router_names
        return self.needs_naming or is_inside_router

    @property
    def stores_inputs_first(self) -> bool:
        """Whether this is one matrix whose weight is [in, out], in the model and in its checkpoint."""
        return self.is_transposed or self.role == "embeddings"

    @property
    def in_moe_block(self) -> bool:
        """Whether this is a stack of experts, a router or a part of a shared expert."""
        return self.role in ("experts", "router") or ".shared_expert" in self.name


@dataclass(frozen=True)
class FactorPlan:
    """The rank, scale and dropout of one projection's adapter. A shared factor is one matrix for all experts.

    Adapter files store these fields by name, so they cannot be renamed.
    """

    rank: int
    scale: float
    dropout: float = 0.0
    shared_a: bool = False
    shared_b: bool = False

    def num_parameters(self, projection: Projection) -> int:
        copies = max(projection.num_experts, 1)
        a = projection.in_features * (1 if self.shared_a else copies)
        b = projection.out_features * (1 if self.shared_b else copies)
        return self.rank * (a + b)


@dataclass(frozen=True, kw_only=True)
class LoraSpec:
    """Which projections get an adapter, and of what size. docs/adapters.md describes each field."""

    rank: int = 32
    alpha: float = 32.0
    dropout: float = 0.0
    targets: Sequence[str] = ("all-linear",)
    exclude: Sequence[str] = ()
    experts: ExpertMode = "per_expert"
    expert_rank: int | Literal["top_k"] | None = None
    rslora: bool = False
    seed: int = 0
    backend: Backend = "auto"

    def __post_init__(self) -> None:
        for key in ("targets", "exclude"):
            rules = getattr(self, key)
            object.__setattr__(self, key, (rules,) if isinstance(rules, str) else tuple(rules))
        if not _is_count(self.rank):
            raise UserError(f"rank must be a whole number from 1 up, not {self.rank!r}.")
        if self.expert_rank not in (None, "top_k") and not _is_count(self.expert_rank):
            raise UserError(f"expert_rank must be a whole number from 1 up or 'top_k', not {self.expert_rank!r}.")
        if not 0 < self.alpha < math.inf:
            raise UserError(f"alpha must be above 0, not {self.alpha!r}: the adapter would do nothing.")
        if not 0 <= self.dropout < 1:
            raise UserError(f"dropout must be at least 0 and below 1, not {self.dropout!r}.")
        for key, choices in (("experts", get_args(ExpertMode)), ("backend", get_args(Backend))):
            if (value := getattr(self, key)) not in choices:
                raise UserError(f"{key} must be one of {', '.join(choices)}, not {value!r}.")
        if not self.targets:
            raise UserError("targets is empty: name at least one, such as 'all-linear'.")


def plan_adapters(spec: LoraSpec, projections: Sequence[Projection]) -> dict[str, FactorPlan]:
    """Returns the plan of each projection that `spec` selects, by name and in the model's order."""
    selected = select_projections(spec.targets, spec.exclude, projections)
    if not any(projection.num_experts for projection in selected):
        for key, default in (("experts", "per_expert"), ("expert_rank", None)):
            if (value := getattr(spec, key)) != default:
                raise UserError(
                    f"{key}={value} is set, but the targets select no experts. Add the target 'experts', "
                    f"or leave {key} at its default."
                )
    return {projection.name: _plan(spec, projection) for projection in selected}


def select_projections(
    targets: Sequence[str], exclude: Sequence[str], projections: Sequence[Projection]
) -> list[Projection]:
    """Returns the projections that match a target and no exclusion. A rule that has no effect is an error."""
    names = {projection: _names(projection) for projection in projections}
    wanted = {rule: _matches("target", rule, names) for rule in targets}
    unwanted = {rule: _matches("exclusion", rule, names) for rule in exclude}
    _require_both_halves("target", targets, wanted)
    _require_both_halves("exclusion", exclude, unwanted)

    every_wanted, every_unwanted = set().union(*wanted.values()), set().union(*unwanted.values())
    for rule, matched in wanted.items():
        if matched <= every_unwanted:
            culprits = [exclusion for exclusion, removed in unwanted.items() if removed & matched]
            raise UserError(
                f"The target {rule!r} conflicts with the exclusions {culprits}: they remove all that it matches "
                f"({_summary(matched)}). Drop one of the rules."
            )
    return [projection for projection in projections if projection in every_wanted - every_unwanted]


def is_moe(projections: Sequence[Projection]) -> bool:
    """Says whether any of a model's `projections` is in an MoE block."""
    return any(projection.in_moe_block for projection in projections)


def layer_pattern(name: str) -> str:
    """Returns `name` with its layer numbers replaced by `*`, for messages that would otherwise list every layer."""
    return re.sub(r"\.\d+\.", ".*.", name)


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _plan(spec: LoraSpec, projection: Projection) -> FactorPlan:
    rank = spec.rank
    shared_a = shared_b = False
    if projection.num_experts:
        rank = _expert_rank(spec, projection)
        # The outer factors are those on the residual stream's side: A going in, B coming out.
        leaves_expert = projection.leaf == "down_proj"
        shared_a = spec.experts == "shared" or (spec.experts == "shared_outer" and not leaves_expert)
        shared_b = spec.experts == "shared" or (spec.experts == "shared_outer" and leaves_expert)
    scale = spec.alpha / (math.sqrt(rank) if spec.rslora else rank)
    return FactorPlan(rank, scale, spec.dropout, shared_a, shared_b)


def _expert_rank(spec: LoraSpec, projection: Projection) -> int:
    if spec.expert_rank != "top_k":
        return spec.expert_rank or spec.rank
    if not projection.top_k:
        raise UserError("expert_rank=top_k: the model's config does not give its active experts. Give a number.")
    return max(1, spec.rank // projection.top_k)


def _names(projection: Projection) -> list[str]:
    """Returns every dotted name that a rule may use for `projection`: Hugging Face's first, then Megatron's."""
    if projection.spans_vocabulary:
        return [projection.name, _VOCABULARY_PATHS[projection.role]]
    parent = projection.name.rpartition(".")[0]
    leaves = [projection.leaf]
    if projection.num_experts and projection.leaf == "gate_up_proj":
        leaves += _FUSED_HALVES
    return [f"{parent}.{leaf}" for leaf in leaves] + megatron_paths(
        projection.name, is_router=projection.role == "router"
    )


def _is_match(rule: str, projection: Projection, names: list[str], *, wildcards_reach_all: bool) -> bool:
    if rule == "all-linear":
        return not (projection.role == "router" or projection.spans_vocabulary or projection.needs_naming)
    if rule == projection.role:
        return True
    # In a model of the user's own, an ordinary layer may be named `head`.
    if rule in get_args(Role) and rule not in _VOCABULARY_PATHS:
        return False
    if not wildcards_reach_all:
        if projection.role == "router" and rule.endswith("*"):
            return False
        if projection.spans_vocabulary and not rule.rpartition(".")[2].isidentifier():
            return False
    return any(fnmatchcase(name, rule) or fnmatchcase(name, f"*.{rule}") for name in names)


def _matches(kind: str, rule: str, names: dict[Projection, list[str]]) -> set[Projection]:
    # A trailing wildcard never adapts the router, the embeddings or the head. Each must be asked for by name.
    matched = {p for p in names if _is_match(rule, p, names[p], wildcards_reach_all=kind == "exclusion")}
    # A target reaches a tower and the like only if it matches nothing else, as `visual.*` does and `q_proj` does not.
    if kind == "target":
        matched = {p for p in matched if not p.needs_naming} or matched
    if matched:
        return matched
    roles = sorted({projection.role for projection in names})
    every_name = {name for aliases in names.values() for name in aliases}
    choices = {"all-linear", *roles, *(name.rpartition(".")[2] for name in every_name)}
    if "." in rule:
        choices |= every_name | set(map(layer_pattern, every_name))
    leaves = ", ".join(dict.fromkeys(projection.leaf for projection in names))
    raise UserError(
        f"The {kind} {rule!r} matches nothing in this model.{did_you_mean(rule, choices)} "
        f"It has the groups {', '.join(roles)} and the projections {leaves}."
    )


def _require_both_halves(kind: str, rules: Sequence[str], matches: dict[str, set[Projection]]) -> None:
    """Refuses rules that select the experts' gate without their up, or the reverse: the two are one projection."""
    for projection in set().union(*matches.values()):
        if not projection.num_experts or projection.leaf != "gate_up_proj":
            continue
        hits = [rule for rule in rules if projection in matches[rule]]
        whole, gate, up, *megatron = _names(projection)
        if not all(
            any(_is_match(rule, projection, [whole, half, *megatron], wildcards_reach_all=False) for rule in hits)
            for half in (gate, up)
        ):
            raise UserError(
                f"The {kind} {hits[0]!r} takes half of {layer_pattern(whole)}, where gate and up are one matrix. "
                "Name 'gate_up_proj', or both 'gate_proj' and 'up_proj'."
            )


def _summary(projections: set[Projection]) -> str:
    return ", ".join(sorted({layer_pattern(projection.name) for projection in projections}))
