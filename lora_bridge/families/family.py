"""The record that describes a model family. Its defaults are the generic family's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lora_bridge.families.names import COMMON_RENAMES


@dataclass(frozen=True, kw_only=True)
class PerExpertNames:
    """An MoE block's names where each expert has its own matrices: `BLOCK.experts.N.GATE` and `BLOCK.ROUTER`."""

    block: str = "mlp"
    router: str = "gate"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True, kw_only=True)
class ServerSupport:
    """What one inference server can adapt in a family, beyond the attention that it adapts in every family."""

    # Whether the server's own loader has been checked on this family's experts, shared experts and router.
    moe_blocks: bool = False
    # Why the server does not adapt the projections whose names match each of these wildcard patterns.
    refused: Mapping[str, str] = field(default_factory=dict)
    # Given a dense MLP projection's last name and the model's config, says why the server would not adapt it.
    mlp_unsupported_reason: Callable[[str, Any], str | None] = lambda leaf, config: None
    # What `verify` tells the owner of an adapter that targets the router.
    router_warning: str | None = None
    # What its command line needs for an adapter of this family to act.
    arguments: tuple[str, ...] = ()
    # SGLang: the last names of the projections that it adapts, besides q, k, v, o, gate, up and down.
    more_layers: tuple[str, ...] = ()
    # vLLM: what the names of the language model's layers may start with, without towers in the checkpoint and with.
    prefixes: tuple[str, ...] = ("model.",)
    multimodal_prefixes: tuple[str, ...] = ("model.language_model.", "language_model.model.")
    # vLLM: its class for the multimodal checkpoint takes fused experts, whatever `per_expert_names` says.
    fuses_multimodal_experts: bool = False
    # What the server adapts in a checkpoint of the language model alone, if its class for that takes other layers.
    without_towers: "ServerSupport | None" = None


@dataclass(frozen=True, kw_only=True)
class DeltaNetInputs:
    """How transformers holds Gated DeltaNet's six inputs, q, k, v, z, b and a, which Megatron fuses in one layer."""

    # Each projection's last name, and the letters of the inputs that it computes, in order.
    projections: Mapping[str, str]
    # A projection holds all its inputs for one key head, then for the next. Otherwise it holds each input whole.
    by_key_head: bool = False


@dataclass(frozen=True)
class GgufLayout:
    """How llama.cpp's converter lays a family out. `architecture` is its `general.architecture`."""

    architecture: str
    # It reorders the rows of each query and key head, from two halves to alternating pairs.
    pairs_rotary_rows: bool = False
    # Ollama runs some families on an engine of its own, which has no LoRA.
    ollama_takes_adapters: bool = True


@dataclass(frozen=True, kw_only=True, eq=False)
class Family:
    """Everything that the package knows about one `model_type`. docs/families.md says how to add a record."""

    model_type: str
    # Further model types that get this record, such as that of a multimodal model's language model alone.
    aliases: tuple[str, ...] = ()

    # --- The transformers config. Of several keys, the first that the config has is used.
    expert_count_keys: tuple[str, ...] = ("num_local_experts", "num_experts", "n_routed_experts")
    top_k_keys: tuple[str, ...] = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    logit_multiplier_key: str = "logit_scale"
    logit_divisor_key: str = "logits_scaling"
    logit_softcap_key: str = "final_logit_softcapping"

    # --- The transformers model.
    # Checkpoints of these model types get transformers' own class for this family, and never the code that they come
    # with, which is for inference in transformers 4. `trust_remote_code` is then only for their tokenizer.
    replaces_remote_code_of: tuple[str, ...] = ()
    # The last names of the modules that count as routers, which `all-linear` leaves out.
    router_names: tuple[str, ...] = ("router", "gate", "shared_expert_gate")
    # The rows of `gate_up_proj` alternate between gate and up. Otherwise all gate rows come first.
    interleaves_gate_up: bool = False
    # Experts are held as [experts, in, out]. Otherwise they are [experts, out, in].
    transposes_experts: bool = False
    # The routing weights scale the experts' input, in a block that gives every token to every expert.
    scales_expert_inputs: bool = False
    # Otherwise MLPs and experts have only an up and a down projection.
    has_gated_mlps: bool = True
    has_expert_bias: bool = False
    # `q_proj` is twice as wide, and also computes a gate for the attention's output.
    has_attention_gate: bool = False
    has_attention_sinks: bool = False

    # --- Checkpoints and adapter files.
    # Regular expressions and their replacements, applied in order, that give all of a layer's names one spelling.
    renames: tuple[tuple[str, str], ...] = COMMON_RENAMES
    # The names under which vLLM and Megatron-Bridge take single experts. None if they take only fused experts.
    per_expert_names: PerExpertNames | None = PerExpertNames()
    # Whether PEFT converts an adapter that has the layer names of transformers 4, such as per-expert keys.
    peft_converts_old_names: bool = True
    # PEFT cannot tell that the experts are transposed, so that its A is our B transposed, and the other way round.
    peft_swaps_experts: bool = False

    # --- Servers.
    vllm: ServerSupport = ServerSupport()
    sglang: ServerSupport = ServerSupport()
    # None unless `make test-gguf` has passed on this family.
    gguf: GgufLayout | None = None

    # --- Megatron.
    trains_on_megatron: bool = False
    # A Megatron model does not record its family. It is this one if its `TransformerConfig` has all these settings.
    megatron_markers: Mapping[str, object] = field(default_factory=dict)
    # The Hugging Face name to give Megatron's `mlp.router`.
    megatron_router_name: str = "gate"
    delta_net_inputs: DeltaNetInputs | None = None
    # Given the language model's config, says what in it Megatron would compute otherwise than transformers does.
    megatron_unsupported_reason: Callable[[Any], str | None] = lambda config: None

    # --- Sizes.
    # Config values by Hub name, so that shipped recipes are sized and rehearsed offline. Only the values that decide
    # shapes and features are listed. A real run loads its model from the checkpoint's own config.
    known_models: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Given config values that have been made small, returns further values for the sizes that only this family has.
    miniature_overrides: Callable[[Mapping[str, Any]], Mapping[str, Any]] = lambda values: {}

    def num_experts(self, config: object) -> int:
        """Returns the number of routed experts in a layer, or 0 for a dense model."""
        return _first_count(config, self.expert_count_keys)

    def top_k(self, config: object) -> int:
        """Returns the number of experts that each token uses, or 0 if the config does not say."""
        return _first_count(config, self.top_k_keys)

    def logit_multiplier(self, config: object) -> float:
        """Returns the factor by which the model multiplies the output of its head."""
        return (_value(config, self.logit_multiplier_key) or 1.0) / (_value(config, self.logit_divisor_key) or 1.0)

    def logit_softcap(self, config: object) -> float | None:
        """Returns the bound to which the model squeezes its logits with tanh, if it has one."""
        return _value(config, self.logit_softcap_key)

    def without_remote_code(self, values: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns a config.json's `values` for transformers' own class, or None if they are to be taken as they are."""
        if values.get("model_type") not in self.replaces_remote_code_of:
            return None
        return {key: value for key, value in values.items() if key != "auto_map"} | {"model_type": self.model_type}

    def is_multimodal(self, config: object) -> bool:
        """Says whether the checkpoint that `config` comes from has towers, even if only its language model was loaded.

        The config of a language model that transformers has loaded out of such a checkpoint names no architecture.
        """
        is_loaded_part = _value(config, "name_or_path") and not _value(config, "architectures")
        return bool(_value(config, "text_config") or (is_loaded_part and _value(config, "model_type") in self.aliases))


def _value(config: object, key: str) -> Any:
    """Returns a setting of the language model, which a multimodal config keeps under `text_config`."""
    get = config.get if isinstance(config, Mapping) else lambda name: getattr(config, name, None)
    text_config = get("text_config")
    value = None if text_config is None else _value(text_config, key)
    return get(key) if value is None else value


def _first_count(config: object, keys: tuple[str, ...]) -> int:
    return next((value for key in keys if isinstance(value := _value(config, key), int) and value), 0)
