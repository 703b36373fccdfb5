"""Checks the layouts that miles took after commit 31f1ca961, by replaying their calls. docs/miles.md describes them."""

import inspect
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from megatron.bridge import AutoBridge

from lora_bridge.integrations.megatron_bridge.lora import HostedLoRA
from lora_bridge.integrations.miles import install
from lora_bridge.models.adapted import plans_of
from tests.integrations import miles_replay, oracle
from tests.integrations.host_trainer import forward, refused, train
from tests.integrations.miles_checks import arguments, start, whole_run

PACKAGE = "miles.backends.megatron_utils"
# What miles makes of `--target-modules attn,mlp --exclude-modules o_proj`: in transformers' names, then in Megatron's.
FLAGS = {
    "target_modules": ["attn", "mlp"],
    "exclude_modules": ["o_proj"],
    "hf_lora_targets": [
        *(f"model.layers.*.self_attn.{leaf}" for leaf in ("q_proj", "k_proj", "v_proj")),
        *(f"model.layers.*.mlp.experts.{leaf}" for leaf in ("gate_up_proj", "down_proj")),
    ],
    "no_load_optim": False,
}
FUSED = ["self_attention.linear_qkv", "mlp.experts.linear_fc1", "mlp.experts.linear_fc2"]
CANONICAL = [
    *(f"self_attention.linear_{part}" for part in "qkv"),
    *(f"mlp.experts.linear_{part}" for part in ("fc1_gate", "fc1_up", "fc2")),
]


def not_replaced(args, *, target_modules):
    raise AssertionError("the plugin has not replaced this")


@contextmanager
def resolving_targets(targets):
    """Replays the layout in which `lora/bridge.py` imports the function early, and passes it resolved targets."""
    bridge = SimpleNamespace(create_lora_instance=not_replaced)
    load_factors = inspect.unwrap(miles_replay.load_lora_adapter)

    def build(args, dtype):
        lora = bridge.create_lora_instance(args, target_modules=[f"decoder.layers.*.{target}" for target in targets])
        return miles_replay.build_with(lora, args, dtype)

    def load_lora_adapter(model, adapter_path, *, optimizer=None, opt_param_scheduler=None, load_optimizer=True):
        return *load_factors(model, adapter_path, optimizer=optimizer if load_optimizer else None), load_optimizer

    def load(args, model, optimizer, context):
        AutoBridge.from_hf_pretrained(args.load).load_hf_weights(model)
        if args.lora_adapter_path is None:
            return 0
        options = {"optimizer": optimizer, "load_optimizer": not args.no_load_optim}
        _, iteration, _ = miles_replay.load_lora_adapter(model, args.lora_adapter_path, **options)
        return iteration or 0

    modules = {"lora.bridge": bridge, "lora.utils": SimpleNamespace(create_lora_instance=not_replaced)}
    with (
        laid_out(modules),
        mock.patch.multiple(miles_replay, build=build, load=load, load_lora_adapter=load_lora_adapter),
    ):
        yield


@contextmanager
def laid_out(modules):
    """Puts `modules` in the place of `lora_utils`."""
    sys.modules.update({f"{PACKAGE}.{name}": module for name, module in modules.items()})
    del sys.modules[f"{PACKAGE}.lora_utils"]
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[f"{PACKAGE}.{name}"]
        miles_replay.register()


def check_a_run_with_resolved_targets(folder):
    with resolving_targets(FUSED):
        whole_run(folder, "qwen3_moe", {"exclude": ["o_proj"]}, **FLAGS)


def check_canonical_names_and_loading_without_the_optimizer(folder):
    with resolving_targets(CANONICAL):
        model, optimizer, _ = start(args := arguments(folder, "qwen3_moe", **FLAGS))
        leaves = {name.rpartition(".")[2] for name in plans_of(model)}
        assert leaves == {"q_proj", "k_proj", "v_proj", "gate_up_proj", "down_proj"}
        train(model, optimizer, [0])
        miles_replay.save(args, 1, model, optimizer)
        flags = FLAGS | {"lora_adapter_path": str(Path(args.save, "iter_0000001", "adapter")), "no_load_optim": True}
        with mock.patch.object(type(optimizer), "load_parameter_state") as load_moments:
            oracle.assert_same(forward(start(arguments(folder, "qwen3_moe", **flags))[0]), forward(model))
    assert not load_moments.called


def check_the_function_that_has_only_moved_is_found(folder):
    utils = SimpleNamespace(create_lora_instance=lambda args: None)
    with laid_out({"lora.bridge": SimpleNamespace(), "lora.utils": utils}):
        install(args := arguments(folder, "qwen3_moe"))
    assert isinstance(utils.create_lora_instance(args), HostedLoRA)


def check_a_layout_without_load_lora_adapter_is_refused(folder):
    """It finds adapters by Bridge's classes, so it would save none of ours."""
    with resolving_targets(FUSED), refused("load_lora_adapter, which has moved"):
        del miles_replay.load_lora_adapter
        install(arguments(folder, "qwen3_moe", **FLAGS))
