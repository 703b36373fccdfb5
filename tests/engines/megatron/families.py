"""Runs on every rank: models that load through Megatron-Bridge, against both one-process references."""

from contextlib import contextmanager

import torch
import torch.distributed as dist

from lora_bridge.distributed import collective_device
from lora_bridge.engines.huggingface.engine import TransformersEngine
from lora_bridge.engines.huggingface.loading import load_model
from lora_bridge.engines.megatron.loading import load_chunks
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.rehearsal.oracle import Oracle
from lora_bridge.rehearsal.shadow import ShadowedEngine
from tests.engines.megatron import training


@contextmanager
def saved_model(layout):
    with training.shared_folder() as folder:
        training.reference_model(layout).save_pretrained(folder)  # rank 0 writes
        dist.barrier()
        yield ModelSource(folder, torch.float32)


def compare_with_both(layout):
    """Trains beside the one-process engine, and checks each step on stock transformers with the adapter merged in."""
    settings = training.engine_settings(layout)
    with saved_model(layout) as source:
        chunks = load_chunks(source, settings, MegatronSettings(**layout.parallel))
        engine = training.megatron_engine(layout, chunks)
        shadow = ShadowedEngine(engine, Oracle(source, engine.projections))
        model = training.with_adapter(load_model(source, collective_device()), layout, backend="loop")
        result = training.compare_engines(shadow, TransformersEngine(model, settings), chunks)
    result["errors"] |= {f"stock {name}": error for name, error in shadow.errors.items()}
    return result
