"""Runs the script in docs/megatron-bridge.md: Bridge's own recipes and `finetune` loop, shrunk to a tiny model."""

import re
import sys
from contextlib import chdir, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest import mock

import megatron.bridge
import torch.distributed as dist
from megatron.bridge import AutoBridge

from lora_bridge.cpu_runtime import CPU_PROVIDER_SETTINGS
from tests.support.ranks import ROOT

STEPS = 4
SEQUENCE_LENGTH = 32


def run_documented_script(recipe, model, data, folder, *, stop_after=None, targets=None):
    """Returns the training loss of each step that this start ran."""
    _stand_in_for_optional_packages()
    (script, *_) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "megatron-bridge.md").read_text(), re.DOTALL)
    finetuning, train, initialize = (
        import_module(f"megatron.bridge.training.{name}") for name in ("finetune", "train", "initialize")
    )
    losses = []

    def shrunk_finetune(config, forward_step, real=finetuning.finetune):
        _shrink(config, model, data)
        config.train.exit_interval = stop_after
        config.peft.target_modules = targets or config.peft.target_modules
        real(config, forward_step)

    def recorded_step(*args, real=train.train_step, **kwargs):
        result = real(*args, **kwargs)
        losses.append(float(result[0]["lm loss"]))
        return result

    from_tiny_model = partial(AutoBridge.from_hf_pretrained, model)
    with (
        mock.patch.object(AutoBridge, "from_hf_pretrained", lambda _, **options: from_tiny_model(**options)),
        mock.patch.object(finetuning, "finetune", shrunk_finetune),
        mock.patch.object(train, "train_step", recorded_step),
        mock.patch.object(initialize, "compile_helpers"),  # The docs' first obstacle.
        mock.patch.object(sys, "argv", ["finetune.py", recipe, str(model)]),
        chdir(folder),  # The recipes save under the working directory.
        suppress(SystemExit),
    ):
        exec(script, {"__name__": "__main__"})
    return losses


def _shrink(config, model, data):
    """Changes only the sizes, the data and what a CPU cannot do. The recipe's bf16 and packing stay."""
    size = dist.get_world_size()
    layout = {"tensor_model_parallel_size": size, "expert_model_parallel_size": size, "sequence_parallel": size > 1}
    layout |= {"pipeline_model_parallel_size": 1, "seq_length": SEQUENCE_LENGTH}
    for key, value in (CPU_PROVIDER_SETTINGS | layout | {"gradient_accumulation_fusion": False}).items():
        setattr(config.model, key, value)
    config.dist.distributed_backend = "gloo"
    config.tokenizer.tokenizer_model = str(model)

    dataset = config.dataset
    dataset.hf_dataset = dataset.hf_validation_proportion = None
    dataset.dataset_root = str(data)
    dataset.seq_length = dataset.offline_packing_specs.packed_sequence_size = SEQUENCE_LENGTH
    dataset.do_validation = dataset.do_test = dataset.pin_memory = dataset.persistent_workers = False
    dataset.num_workers = 0

    config.train.train_iters = config.scheduler.lr_decay_iters = STEPS
    config.train.global_batch_size = 2
    config.validation.eval_iters = 0
    config.scheduler.lr_warmup_iters = 1
    config.optimizer.lr = 1e-2
    config.logger.tensorboard_dir = None


def _stand_in_for_optional_packages():
    """Lets Bridge's training code import without modelopt, and two of its recipes without all the others' packages."""
    modelopt = mock.MagicMock()
    modelopt.DistillationModel = type("DistillationModel", (), {})
    modelopt.get_tensor_shapes_adjust_fn_for_distillation.return_value = None
    modelopt.torch = modelopt.distill = modelopt
    for name in ("", ".torch", ".torch.opt", ".torch.opt.plugins", ".torch.distill", ".torch.distill.plugins"):
        sys.modules[f"modelopt{name}"] = modelopt
    sys.modules["modelopt.torch.distill.plugins.megatron"] = modelopt
    recipes = ModuleType("megatron.bridge.recipes")
    recipes.__path__ = [str(Path(megatron.bridge.__file__).with_name("recipes"))]
    sys.modules[recipes.__name__] = recipes
