"""The engine for transformers models: packed micro-batches on one device, or on several with data parallelism."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.data.sample import Sample
from lora_bridge.distributed import ALONE, World
from lora_bridge.engines.base import PLAIN_SCORING, Engine
from lora_bridge.engines.batching import Batch, split_micro_batches
from lora_bridge.engines.huggingface.loading import output_head, prepare_model
from lora_bridge.engines.huggingface.optimizer import TorchOptimizer
from lora_bridge.engines.huggingface.packing import Pack, pack_samples
from lora_bridge.engines.logprobs import token_logprobs
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import EngineSettings, Scoring
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import stock_attention
from lora_bridge.models.huggingface.routing import replayed_routes
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.sampling.sampler import LocalSampler


class TransformersEngine(Engine):
    """Trains and samples from one copy of `model`. Every rank of `world` holds the whole model."""

    def __init__(self, model: PreTrainedModel, settings: EngineSettings, world: World = ALONE) -> None:
        prepare_model(model.eval())
        super().__init__([model], settings, world)
        self.model = model
        self.head = output_head(model)
        self._sampler: LocalSampler | None = None
        self._check_against_stock_forward()
        if settings.recompute:
            _enable_recompute(model)

    def release_sampler(self) -> None:
        self._sampler = None

    def _new_optimizer(self, layers: list[Adapter]) -> AdapterOptimizer:
        return TorchOptimizer(layers, self.settings, self.world)

    def _sample(self, requests: Sequence[Request], decoding: Decoding, adapter: str | None) -> list[list[Completion]]:
        self._activate(adapter)
        if self._sampler is None:
            self._sampler = LocalSampler(
                self.model, self.head.logits, self.settings.sampling_batch_size, cuda_graphs=self.settings.cuda_graphs
            )
        return self.world.map(partial(self._sampler.sample, decoding=decoding), requests)

    def _run(self, batch: Batch, scoring: Scoring, optimizer: AdapterOptimizer | None) -> None:
        size = self.settings.micro_batch_size
        with nullcontext() if optimizer is None else self._training_mode():
            for micro_batch in filter(None, split_micro_batches(batch.items, size, self.world.rank, self.world.size)):
                pack = pack_samples(batch.samples(micro_batch), self.device)
                with nullcontext() if pack.routes_TYK is None else replayed_routes(self.model, pack.routes_TYK):
                    loss = batch.micro_batch_loss(micro_batch, *self._forward(pack, scoring))
                    if optimizer is not None:
                        loss.backward()

    def _forward(self, pack: Pack, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities and entropies of the pack's supervised tokens."""
        hidden_TH = self.model.base_model(
            input_ids=pack.token_ids_T[None],
            position_ids=pack.positions_T[None],
            use_cache=False,
            attention_pattern=pack.attention,
        ).last_hidden_state[0]
        return token_logprobs(hidden_TH.index_select(0, pack.predicting_rows_S), pack.targets_S, self.head, scoring)

    @contextmanager
    def _training_mode(self) -> Iterator[None]:
        """Turns on the adapters' dropout and transformers' recompute.

        The rest of the base stays in eval mode: its dropout and router jitter would make results depend on batching.
        """
        modules = [*self._switch.active, *_recomputable_layers(self.model)]
        for module in modules:
            module.training = True
        try:
            yield
        finally:
            for module in modules:
                module.training = False

    @torch.no_grad()
    def _check_against_stock_forward(self) -> None:
        """Refuses a model whose output head or token mixing is not what packing and the chunked loss assume."""
        token_ids = np.arange(3, 13) * 7 % len(self.head.weight_VH)
        first, second = (Sample(ids, np.arange(len(ids)) > 0) for ids in (token_ids[:4], token_ids[4:]))
        other_first = Sample(first.token_ids[::-1], first.supervised)
        packs = (pack_samples([sample, second], self.device) for sample in (first, other_first))
        ours, after_other = (self._forward(pack, PLAIN_SCORING)[0][3:] for pack in packs)
        ids = torch.from_numpy(second.token_ids).to(self.device)
        with stock_attention(self.model):
            logits = self.model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        stock = logits.float().log_softmax(1).gather(1, ids[1:, None]).squeeze(1)
        # bf16 rounding can flip an expert, so there this finds only gross faults.
        tolerance = (
            1e-3 if logits.dtype == self.head.weight_VH.dtype == torch.float32 else 0.1 * float(stock.abs().mean())
        )
        if max((ours - stock).abs().median(), (ours - after_other).abs().median()) > tolerance:
            raise UserError(
                f"{type(self.model).__name__} gives other log-probabilities when packed than on its own, so this "
                "engine cannot train it. Use `inject` in a trainer of your own."
            )


def _recomputable_layers(model: PreTrainedModel) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _enable_recompute(model: PreTrainedModel) -> None:
    if not _recomputable_layers(model):
        raise UserError(f"{type(model).__name__} does not support recompute. Set train.recompute=false.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
