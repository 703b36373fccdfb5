"""The engine for transformers models: packed micro-batches on one device, or on several with data parallelism."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from transformers import PreTrainedModel

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.data.sample import Sample
from lora_bridge.distributed import ALONE, World
from lora_bridge.engines.base import PLAIN_SCORING, Engine
from lora_bridge.engines.batching import Batch, split_micro_batches
from lora_bridge.engines.huggingface.forward_check import check_forward
from lora_bridge.engines.huggingface.loading import output_head, prepare_model
from lora_bridge.engines.huggingface.optimizer import TorchOptimizer
from lora_bridge.engines.huggingface.packing import Pack, pack_samples
from lora_bridge.engines.logprobs import token_logprobs
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import EngineSettings, Scoring
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.models.huggingface.routing import replayed_routes
from lora_bridge.sampling.protocol import Completion, Decoding, Request
from lora_bridge.sampling.sampler import LocalSampler


class TransformersEngine(Engine):
    """Trains and samples from one copy of `model`. Every rank of `world` holds the whole model."""

    def __init__(self, model: PreTrainedModel, settings: EngineSettings, world: World = ALONE) -> None:
        prepare_model(model.eval())
        super().__init__([model], settings, world)
        self.model = model
        self.head = replace(output_head(model), layer=model.get_output_embeddings())
        self._sampler: LocalSampler | None = None
        self._rope = RopeByLength(model)
        check_forward(model, self.head, self._rope, self._logprobs_from)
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
                pack = pack_samples(batch.samples(micro_batch), self.device, self._rope.effective_length)
                with nullcontext() if pack.routes_TYK is None else replayed_routes(self.model, pack.routes_TYK):
                    loss = batch.micro_batch_loss(micro_batch, *self._forward(pack, scoring))
                    if optimizer is not None:
                        loss.backward()

    def _forward(self, pack: Pack, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities and entropies of the pack's supervised tokens."""
        with self._rope.using(pack.rope_lengths_T):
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

    def _logprobs_from(self, samples: Sequence[Sample], start: int) -> Tensor:
        """Scores one pack in which every sample begins at the position `start`."""
        pack = pack_samples(samples, self.device, lambda length: self._rope.effective_length(start + length))
        return self._forward(replace(pack, positions_T=pack.positions_T + start), PLAIN_SCORING)[0]


def _recomputable_layers(model: PreTrainedModel) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _enable_recompute(model: PreTrainedModel) -> None:
    if not _recomputable_layers(model):
        raise UserError(f"{type(model).__name__} does not support recompute. Set train.recompute=false.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
