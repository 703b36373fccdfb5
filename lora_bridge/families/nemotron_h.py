"""Nemotron-H: each layer is one `mixer`, which is Mamba-2, attention, an MLP, or experts that have no gate."""

from lora_bridge.families.family import Family, ServerSupport
from lora_bridge.families.names import COMMON_RENAMES

NEMOTRON_H = Family(
    model_type="nemotron_h",
    has_gated_mlps=False,
    # The second is SGLang's name.
    renames=((r"^backbone\.", "model."), (r"\.experts\.gate_proj$", ".experts.up_proj"), *COMMON_RENAMES),
    vllm=ServerSupport(
        moe_blocks=True, refused={"*.gate": "it skips this model's routers"}, prefixes=("model.", "backbone.")
    ),
    sglang=ServerSupport(
        moe_blocks=True, mlp_unsupported_reason=lambda leaf, config: "its names for MLPs with no gate are unchecked"
    ),
)
