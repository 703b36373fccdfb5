"""Checks Bridge's `LoRA` on hybrids, latent attention, the embeddings and the head. Each check runs on two ranks."""

from pathlib import Path
from unittest import mock

import torch
from megatron.bridge.peft.utils import load_peft_adapter_checkpoint
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lora_bridge import LoraSpec
from lora_bridge.integrations.megatron_bridge import LoRA
from lora_bridge.models.adapted import get_weights
from lora_bridge.models.megatron.checkpointing import unwrapped
from tests.integrations import host_trainer, oracle
from tests.integrations.bridge_checks import ALPHA, RANK, save_and_reshard, save_sharded, train_alone
from tests.integrations.host_trainer import base_folder, build, forward, optimizer_for, refused, train
from tests.tiny_models import randomise_b, tiny_model, worst_error

TARGETS = ["all-linear", "router", "embeddings", "head"]
# The tiny checkpoints hold no layers for multi-token prediction.
WITHOUT_MTP = {"mtp_num_layers": None}


def train_and_export(folder, family, **layout):
    """Trains for three steps, and requires the merged weights and the saved adapter to compute the trained model."""
    lora = LoRA(dim=RANK, alpha=ALPHA, target_modules=TARGETS)
    base = base_folder(folder, family)
    bridge, model = build(base, lora, **layout, **WITHOUT_MTP)
    before = host_trainer.base_state(model)
    randomise_b(model)
    expected = train_alone(family, LoraSpec(rank=RANK, alpha=ALPHA, targets=TARGETS), range(3))
    oracle.assert_same_steps(train(model, optimizer_for(model), range(3)), expected)
    trained = forward(model)

    merged = dict(bridge.export_hf_weights(model, show_progress=False))
    oracle.assert_computes(oracle.from_checkpoint_tensors(family, merged), trained)
    bridge.save_hf_adapter(model, Path(folder, "adapter"), lora)
    oracle.assert_computes(oracle.from_peft_folder(family, Path(folder, "adapter")), trained)
    with refused("Cannot stream the adapter of model.embed_tokens"):
        bridge.export_adapter_weights(model, show_progress=False)
    with lora.disable_adapter(model):
        oracle.assert_same(forward(model), oracle.token_losses(tiny_model(family)))
    assert host_trainer.count_changed(before, model) == 0


def check_qwen3_next(folder):
    train_and_export(folder, "qwen3_next", tp=2, ep=2)


def check_deepseek_v3(folder):
    train_and_export(folder, "deepseek_v3", tp=2, ep=2)


def check_glm4_moe(folder):
    train_and_export(folder, "glm4_moe", pp=2)


def check_qwen3_5_moe_with_its_vision_tower(folder):
    """A host builds the whole multimodal model, of which only the language model gets adapters."""
    lora = LoRA(dim=RANK, alpha=ALPHA)
    base = base_folder(folder, "qwen3_5_moe")
    bridge, model = build(base, lora, tp=2, ep=2)
    before = forward(model)
    randomise_b(model)
    train(model, optimizer_for(model), range(3))
    trained = forward(model)
    oracle.assert_differs(trained, before)
    assert all("language_model" in name for name, each in model[0].named_parameters() if each.requires_grad)

    bridge.save_hf_adapter(model, Path(folder, "adapter"), lora)
    with mock.patch.object(torch.distributed, "is_initialized", return_value=False):
        loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), Path(folder, "adapter"))
    oracle.assert_computes(loaded, trained)
    merged = dict(bridge.export_hf_weights(model, show_progress=False))
    oracle.assert_computes(oracle.from_checkpoint_tensors("qwen3_5_moe", merged), trained)
    streamed = {key for key, _ in bridge.export_adapter_weights(model, show_progress=False) if "attn" in key}
    assert {key.replace(".lora_A", "") for key in streamed if ".lora_A" in key} <= merged.keys()


def check_resharding_delta_net_and_the_vocabulary(folder):
    save_and_reshard(folder, "qwen3_next", {"target_modules": TARGETS}, {"tp": 2, "ep": 2}, {"pp": 2})


def check_a_checkpoint_leaves_out_the_vocabularys_padding(folder):
    base, path = base_folder(folder, "qwen3"), Path(folder, "sharded")
    lora = LoRA(dim=RANK, target_modules=["embeddings", "head"])
    _, model = build(base, lora, tp=2, should_pad_vocab=True)
    assert unwrapped(model[0]).vocab_size > tiny_model("qwen3").config.vocab_size
    saved = randomise_b(model)
    save_sharded({"model": unwrapped(model[0]).sharded_state_dict()}, path)
    _, model = build(base, lora := LoRA(dim=RANK, target_modules=["embeddings", "head"], seed=7))
    load_peft_adapter_checkpoint([unwrapped(model[0])], path, lora)
    assert worst_error(get_weights(model), saved) == 0


def check_tied_embeddings_save_an_adapter_and_refuse_a_merged_export(folder):
    lora = LoRA(dim=RANK, target_modules=["embeddings", "head"])
    bridge, model = build(base_folder(folder, "llama"), lora, tp=2)
    randomise_b(model)
    bridge.save_hf_adapter(model, Path(folder, "adapter"), lora)
    oracle.assert_computes(oracle.from_peft_folder("llama", Path(folder, "adapter")), forward(model))
    with refused("share one weight"):
        bridge.export_hf_weights(model, show_progress=False)


def check_a_forward_pass_that_bypasses_the_head_is_refused(folder):
    _, model = build(base_folder(folder, "qwen3"), LoRA(dim=RANK, target_modules=["head"]))
    ids = oracle.tokens(0)

    def fused_head(hidden_states, output_layer, **_):
        return hidden_states @ output_layer.weight.T

    with refused("skipped the adapter of the head"):
        model[0](ids, torch.arange(ids.shape[1]).expand(2, -1), None, output_processor=fused_head)
