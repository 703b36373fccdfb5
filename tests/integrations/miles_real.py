"""Gives miles' own functions the interface of `miles_replay`. LORA_BRIDGE_MILES_CHECKOUT names the checkout."""

import os
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from lora_bridge.engines.megatron.loading import start_parallel_state
from lora_bridge.engines.megatron.settings import MegatronSettings
from tests.integrations import host_trainer

sys.path.insert(0, os.environ["LORA_BRIDGE_MILES_CHECKOUT"])
# miles keeps all that it imports from SGLang in this module: quantisers and transport, of which nothing runs here.
sys.modules["miles.backends.megatron_utils.sglang"] = mock.MagicMock()

from miles.backends.megatron_utils import bridge_lora_helpers, checkpoint, lora_utils, parallel  # noqa: E402
from miles.backends.megatron_utils.update_weight.common import named_params_and_buffers  # noqa: E402
from miles.backends.megatron_utils.update_weight.hf_weight_iterator_bridge import HfWeightIteratorBridge  # noqa: E402
from miles.backends.training_utils.parallel import set_parallel_state  # noqa: E402
from miles.utils import reloadable_process_group  # noqa: E402
from miles.utils.ft_utils.process_group_utils import GroupInfo  # noqa: E402
from miles.utils.tensor_backper import TensorBackuper  # noqa: E402

reduce_marked_lora_grads = lora_utils.reduce_marked_lora_grads


def register():
    pass


def build(args, dtype):
    start_parallel_state(MegatronSettings(tp=args.tensor_model_parallel_size, ep=args.expert_model_parallel_size))
    with mock.patch.object(parallel, "get_args", return_value=args):
        set_parallel_state(parallel.create_megatron_parallel_state(GroupInfo(rank=0, size=1, group=None)))
    with host_trainer.providers_for_cpu(dtype):
        model = bridge_lora_helpers._setup_lora_model_via_bridge(args)
    assert lora_utils.is_lora_model(model)
    return model


def load(args, model, optimizer, context):
    with mock.patch.object(checkpoint, "get_args", return_value=args):
        return checkpoint.load_checkpoint(model, optimizer, None, context, False)[0]


def save(args, iteration, model, optimizer):
    with mock.patch.object(checkpoint, "get_args", return_value=args), mock.patch.object(os, "sync"):
        checkpoint.save_checkpoint_with_lora(iteration, model, optimizer, None)


def stream(args, model, kind):
    chunks = HfWeightIteratorBridge(args, model, "tiny", None).get_hf_weight_chunks({}, weight_type=kind)
    return {key: tensor for chunk in chunks for key, tensor in chunk}


@contextmanager
def reloadable_group():
    with mock.patch.dict(vars(dist), P2POp=type("P2POp", (dist.P2POp,), {})):  # undoes miles' patch afterwards
        reloadable_process_group.monkey_patch_torch_dist()
        group = dist.new_group()
        reloadable_process_group.destroy_process_groups()
        reloadable_process_group.reload_process_groups()
        yield group


def weight_swapper(args, model):
    swapper = TensorBackuper.create(partial(named_params_and_buffers, args, model, convert_to_global_name=False))
    empty_like = torch.empty_like

    def on_cpu(method, tag):
        with (
            mock.patch.object(torch, "empty_like", lambda *a, pin_memory, **k: empty_like(*a, **k)),
            mock.patch.object(torch.cuda, "synchronize"),
        ):
            method(tag)

    return SimpleNamespace(backup=partial(on_cpu, swapper.backup), restore=partial(on_cpu, swapper.restore))
