"""What a GGUF export holds, and what it refuses. `make test-gguf` compares llama.cpp's logits."""

import gguf
import pytest
import torch

from lora_bridge import LoraSpec, UserError, export_adapter, inject
from tests.tiny_models import randomise_b, tiny_model

SPEC = LoraSpec(rank=3, alpha=5, expert_rank=2, experts="shared_outer")
# For each family: its architecture, the experts' gate rows, and the order of a key head's rows.
LAYOUTS = {
    "gpt_oss": ("gpt-oss", slice(0, None, 2), [0, 1, 2, 3, 4, 5, 6, 7]),
    "granitemoe": ("granitemoe", slice(0, 24), [0, 2, 1, 3]),
}


@pytest.mark.parametrize("family", LAYOUTS)
def test_each_tensor_gets_its_update(family, tmp_path):
    architecture, gate_rows, head_rows = LAYOUTS[family]
    model = inject(tiny_model(family), SPEC)
    weights = randomise_b(model)
    export_adapter(weights, tmp_path / "out", "gguf", config=model.config)

    reader = gguf.GGUFReader(tmp_path / "out" / "adapter.gguf")
    keys = ("general.architecture", "general.type", "adapter.type", "adapter.lora.alpha")
    assert [reader.get_field(key).contents() for key in keys] == [architecture, "adapter", "lora", 0]
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    assert len(tensors) == 2 * 2 * 7

    def stored(name):
        return tensors[f"blk.1.{name}.weight.lora_b"] @ tensors[f"blk.1.{name}.weight.lora_a"]

    def trained(leaf):
        (factors,) = (each for name, each in weights.items() if ".1." in name and name.endswith(leaf))
        return factors.plan.scale * factors.b @ factors.a

    torch.testing.assert_close(stored("ffn_gate_exps"), trained("gate_up_proj")[:, gate_rows])
    torch.testing.assert_close(stored("ffn_down_exps"), trained("down_proj"))
    torch.testing.assert_close(stored("attn_k"), trained("k_proj").unflatten(0, (4, -1))[:, head_rows].flatten(0, 1))
    # llama.cpp does not check this axis, and would read past a shared factor.
    assert all(len(tensor) == model.config.num_local_experts for name, tensor in tensors.items() if "_exps" in name)


@pytest.mark.parametrize(
    ("family", "target", "message"),
    [("qwen2_moe", "attention", "has not been checked"), ("llama", "head", "one tensor")],
)
def test_what_llama_cpp_would_misread_is_refused(family, target, message, tmp_path):
    model = inject(tiny_model(family), LoraSpec(rank=2, targets=[target]))
    with pytest.raises(UserError, match=f"{message}.*merge"):
        export_adapter(randomise_b(model), tmp_path / "out", "gguf", config=model.config)
    assert not list(tmp_path.iterdir())
