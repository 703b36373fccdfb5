"""Experts that are quantised as they load, and FP8 checkpoints, against stock transformers on the same values."""

import pytest
import torch

from lora_bridge import UserError
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model, load_skeleton, loaded_bytes
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.formats import base_checkpoint
from lora_bridge.models.huggingface.stacks import stack_slots
from lora_bridge.ops.frozen import PackedStack
from lora_bridge.sampling.protocol import Decoding, Request, as_sample
from tests.devices import DEVICES
from tests.engines.tiny_engines import adapted, gradients, joined
from tests.quant.checkpoints import CPU, rewrite, rounded_model, stock_model, write_fp8, write_plain
from tests.support.ranks import Ranks
from tests.tiny_models import plain_logprobs, ragged_samples, relative_error, sft_loss, worst_error

# One tensor for each expert, under two sets of names; stacks, renamed and tied; transposed stacks; experts with no
# gate; a language model inside a multimodal checkpoint; dense layers before the experts; and Llama 4's own block.
LAYOUTS = ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "nemotron_h", "qwen3_5_moe", "deepseek_v3", "llama4_text"]


def assert_same_weights(ours, stock):
    """Checks every weight, and that each stack of experts is packed."""
    values = dict(ours.state_dict())
    slots = stack_slots(ours)
    assert slots
    for name, slot in slots.items():
        assert isinstance(slot.weight_EOI, PackedStack)
        values[name] = slot.oriented(slot.weight_EOI.unpack(slice(None), stock.dtype))
    for name, expected in stock.state_dict().items():
        torch.testing.assert_close(values[name], expected, rtol=1e-5, atol=0, msg=name)


def assert_trains_and_samples_alike(ours, stock):
    engine = TransformersEngine(adapted(ours), EngineSettings(eps=1e-5))
    adapted(stock)
    optimizer = torch.optim.AdamW([p for p in stock.parameters() if p.requires_grad], 1e-2, eps=1e-5, weight_decay=0)
    for step in range(3):
        samples = ragged_samples(4, seed=step)
        scores = joined(engine.forward_backward(samples, sft_loss(samples)).scores)
        expected = torch.cat([plain_logprobs(stock, sample) for sample in samples])
        (-expected.mean()).backward()
        assert relative_error(scores, expected.detach()) < 1e-5
        assert worst_error(gradients(ours), gradients(stock)) < 1e-4
        engine.optim_step(1e-2)
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    request = Request(samples[1].token_ids, [0, 1])
    for completion in engine.sample([request], Decoding(4, frozenset()))[0]:
        expected = plain_logprobs(stock, as_sample(request.token_ids, completion)).detach()
        assert relative_error(torch.from_numpy(completion.logprobs), expected) < 1e-4


@pytest.mark.parametrize("family", LAYOUTS)
def test_every_layout_is_quantised_as_it_loads(family, tmp_path):
    path = write_plain(tmp_path, family, **({"moe_intermediate_size": 16} if family == "nemotron_h" else {}))
    for method in ("nf4", "fp8"):
        source = ModelSource(path, torch.float32, quantize=method)
        assert_same_weights(load_model(source, CPU), rounded_model(path, method))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "method"),
    [("qwen3_moe", "nf4"), ("gpt_oss", "fp8"), pytest.param("qwen3_next", "nf4", marks=pytest.mark.slow)],
)
def test_quantised_experts_train_and_sample_as_the_dequantised_model(family, method, device, tmp_path):
    path = write_plain(tmp_path, family, hidden_size=64)
    source = ModelSource(path, torch.float32, quantize=method)
    model = load_model(source, torch.device(device))
    assert loaded_bytes(load_skeleton(source), source) == sum(x.nbytes for x in model.state_dict().values())
    assert_trains_and_samples_alike(model, rounded_model(path, method))


@pytest.mark.parametrize(
    ("family", "fused"), [("qwen3_moe", True), ("minimax_m2", False), ("deepseek_v3", False), ("gpt_oss", False)]
)
def test_an_fp8_checkpoint_keeps_its_experts_packed(family, fused, tmp_path):
    fp8, plain = write_fp8(tmp_path, family, fused=fused)
    for dtype in (torch.float32, torch.bfloat16):  # In bf16, DeepSeek's routing bias must stay in fp32.
        assert_same_weights(load_model(ModelSource(fp8, dtype), CPU), stock_model(plain, dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_an_fp8_checkpoint_trains_and_samples_as_the_dequantised_model(device, tmp_path):
    fp8, plain = write_fp8(tmp_path, "qwen3_moe")  # Gate and up have 20 rows each, so their blocks of 16 are ragged.
    assert_trains_and_samples_alike(
        load_model(ModelSource(fp8, torch.float32), torch.device(device)), stock_model(plain)
    )


@pytest.mark.parametrize(("family", "keep_packed"), [("llama", True), ("qwen3_moe", False)])
def test_unpacked_fp8_is_what_transformers_dequantises(family, keep_packed, tmp_path):
    fp8, _ = write_fp8(tmp_path, family, block=(4, 4))
    ours = load_model(ModelSource(fp8, torch.float32, keep_packed=keep_packed), CPU)
    torch.testing.assert_close(ours.state_dict(), stock_model(fp8).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("stored_transposed", [False, True])
def test_fp8_scales_follow_a_stack_that_transformers_may_transpose(stored_transposed, tmp_path, monkeypatch):
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    mapping = get_checkpoint_conversion_mapping("qwen3_vl_moe")
    fp8, plain = write_fp8(tmp_path, "qwen3_moe", block=(4, 4), fused=True)
    if stored_transposed:
        rewrite(tmp_path / "fp8", lambda tensors: {key: x.mT if x.dim() == 3 else x for key, x in tensors.items()})
    monkeypatch.setattr("lora_bridge.engines.huggingface.stored_names.get_model_conversion_mapping", lambda _: mapping)
    assert_same_weights(load_model(ModelSource(fp8, torch.float32), CPU), stock_model(plain))


EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"
FAULTS = {
    "has no scales for blocks": lambda tensors: {k: x for k, x in tensors.items() if k != f"{EXPERT}_scale_inv"},
    "values of model.layers.1.mlp.experts.gate_up_proj": lambda tensors: {
        key: x for key, x in tensors.items() if not key.startswith(EXPERT)
    },
    "such as lm_head.weight": lambda tensors: {key: x for key, x in tensors.items() if key != "lm_head.weight"},
    "but its config gives": lambda tensors: tensors | {"model.norm.weight": torch.ones(3)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_damaged_checkpoint_is_refused(message, tmp_path):
    fp8, _ = write_fp8(tmp_path, "qwen3_moe")
    rewrite(tmp_path / "fp8", FAULTS[message])
    with pytest.raises(UserError, match=message):
        load_model(ModelSource(fp8, torch.float32), CPU)


def resident_growth_of_loading(small, large):
    """Returns how far loading `large` raises this process's peak resident memory, which counts mapped files too."""

    def status(field):
        with open("/proc/self/status") as file:
            return next(1024 * int(line.split()[1]) for line in file if line.startswith(field))

    base_checkpoint._MAX_MAPPED_BYTES = 2**22  # in proportion to this model
    load_model(ModelSource(small, torch.bfloat16, quantize="nf4"), CPU)  # brings in the code
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets the peak
    before = status("VmRSS")
    load_model(ModelSource(large, torch.bfloat16, quantize="nf4"), CPU)
    return status("VmHWM") - before


@pytest.mark.slow
def test_loading_never_holds_the_bf16_model(tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 8, "num_hidden_layers": 24}
    large = write_plain(tmp_path / "large", "qwen3_moe", **sizes)
    rewrite(tmp_path / "large", lambda tensors: {key: x.bfloat16() for key, x in tensors.items()})
    # glibc then returns freed tensors to the system at this size, as it does at a real model's.
    process = Ranks(prepare=None, join=False, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    [growth] = process.run(resident_growth_of_loading, write_plain(tmp_path / "small", "qwen3_moe"), large)
    share = growth / (tmp_path / "large" / "model.safetensors").stat().st_size
    print(f"Loading peaks at {share:.2f} of the checkpoint")
    assert 0.28 < share < 0.45
