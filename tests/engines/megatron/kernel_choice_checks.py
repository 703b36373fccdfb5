"""Runs on every rank: asks TE's real selection code about a GPU that it is told of, and turns the fusions on."""

import io
from contextlib import redirect_stdout
from unittest import mock

import torch
import transformer_engine_torch
from transformer_engine.pytorch.attention.dot_product_attention import utils

from lora_bridge.engines.megatron import attention_check, loading
from lora_bridge.errors import UserError
from tests.engines.megatron import training
from tests.engines.megatron.layouts import Layout
from tests.engines.megatron.loading_checks import load

_FUSIONS = ("bias_activation_fusion", "apply_rope_fusion", "moe_permute_fusion")


def attention_report(folder, capability, cudnn, dtype=torch.bfloat16, **layout):
    """Returns what loading prints or raises, and whether it went on to the weights.

    Only cuDNN's own answer is made up: it takes packed sequences from Hopper on.
    """
    fused = utils.FusedAttnBackend.F16_arbitrary_seqlen if capability >= (9, 0) else utils.FusedAttnBackend.No_Backend
    answer = (fused.value, "THD format requires sm90 or later")
    with (
        mock.patch.object(utils, "get_device_compute_capability", return_value=capability),
        mock.patch.object(utils, "get_cudnn_version", return_value=cudnn),
        mock.patch.object(transformer_engine_torch, "get_fused_attn_backend", return_value=answer),
        mock.patch.object(loading, "cpu_runtime_enabled", side_effect=[True, False]),
        mock.patch.object(loading, "download_weights") as download,
        redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            load(folder, dtype, **layout)
        except UserError as error:
            return str(error), download.called
    return printed.getvalue(), download.called


def report_of_another_te(folder):
    with mock.patch.object(attention_check, "_ask", side_effect=TypeError("new argument")):
        return attention_report(folder, (9, 0), (9, 24, 0))


def fusions_on_a_gpu(folder):
    with mock.patch.object(loading, "CPU_PROVIDER_SETTINGS", {}):
        config = load(folder)[0].config
    return {name for name in _FUSIONS if getattr(config, name)}


def train_with_fused_activation(family, **parallel):
    provider = {"bias_activation_fusion": True}
    with torch.compiler.set_stance("force_eager"):
        return training.compare_with_one_process(Layout(2, family, parallel | {"provider": provider}, layers="bridge"))
