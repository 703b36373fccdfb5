"""The engine for transformers models: packed or padded micro-batches on one device, or data parallel on several."""

from collections.abc import Callable, Iterator, Sequence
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
from lora_bridge.engines.huggingface.forward_check import check_causal, check_forward, check_head
from lora_bridge.engines.huggingface.loading import output_head, prepare_model
from lora_bridge.engines.huggingface.offload import offload_checkpoints
from lora_bridge.engines.huggingface.optimizer import TorchOptimizer
from lora_bridge.engines.huggingface.packing import Pack, pack_samples
from lora_bridge.engines.huggingface.padding import PaddedForward
from lora_bridge.engines.huggingface.sampler_choice import paged_sampler, stock_sampler
from lora_bridge.engines.huggingface.unreached import warning_of_unreached
from lora_bridge.engines.logprobs import token_logprobs
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import EngineSettings, LossItem, Scoring, samples_of
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import stock_attention
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.huggingface.packed import packed_forward, use_patterns
from lora_bridge.models.huggingface.rope import RopeByLength
from lora_bridge.models.huggingface.routing import replayed_routes
from lora_bridge.models.huggingface.stacks import chunk_experts
from lora_bridge.ops.registry import FastPath, run_check, runs_anywhere
from lora_bridge.sampling.protocol import Completion, Decoding, Request, Sampler
from lora_bridge.sampling.sampler import LocalSampler

PACKING = FastPath(
    "packing",
    unsupported_reason=runs_anywhere,
    fallback="the model's own code trains and samples, which spends time on padding, computes a group's prompt once "
    "for each answer, and decodes with no CUDA graphs",
)
CHUNKED_LOSS = FastPath(
    "chunked loss", unsupported_reason=runs_anywhere, fallback="the logits of a whole micro-batch are held in memory"
)


class TransformersEngine(Engine):
    """Trains and samples from one copy of `model`. Every rank of `world` holds the whole model."""

    def __init__(self, model: PreTrainedModel, settings: EngineSettings, world: World = ALONE) -> None:
        prepare_model(model.eval())
        super().__init__([model], settings, world)
        if not self.adapter_names:  # The first adapter would freeze it, but the checks must see it as training will.
            model.requires_grad_(False)
        self.model = model
        self.head = output_head(model)
        self._sampler: Sampler | None = None
        self._rope = RopeByLength(model)
        self._decoder = decoder_of(model)
        self._padded = self._padded_forward_if_needed()
        _turn_off_layer_dropout(model)
        if settings.recompute:
            _enable_recompute(model)
            if settings.offload_activations:
                offload_checkpoints(_recomputable_layers(model))
        if settings.expert_chunk_tokens:
            chunk_experts(model, settings.expert_chunk_tokens)

    def release_sampler(self) -> None:
        self._sampler = None

    def _new_optimizer(self, layers: list[Adapter]) -> AdapterOptimizer:
        return TorchOptimizer(layers, self.settings, self.world)

    def _sample(self, requests: Sequence[Request], decoding: Decoding, adapter: str | None) -> list[list[Completion]]:
        self._activate(adapter)
        if self._sampler is None and self._padded is None:
            self._sampler = paged_sampler(self.model, self._rope, self.head.logits, self.settings)
        with nullcontext() if isinstance(self._sampler, LocalSampler) else stock_attention(self.model):
            if self._sampler is None:
                self._sampler = stock_sampler(self.model, self._rope, self.settings)
            return self.world.map(partial(self._sampler.sample, decoding=decoding), requests)

    def _run(self, batch: Batch, scoring: Scoring, optimizer: AdapterOptimizer | None) -> None:
        is_first_step = optimizer is not None and optimizer.num_updates == 0
        with (
            nullcontext() if optimizer is None else self._training_mode(),
            warning_of_unreached(self._switch.active if is_first_step else ()),
        ):
            for micro_batch in self._micro_batches(batch.items):
                routes_TYK, forward = self._prepare(batch.samples(micro_batch))
                with nullcontext() if routes_TYK is None else replayed_routes(self.model, routes_TYK):
                    loss = batch.micro_batch_loss(micro_batch, *forward(scoring))
                    if optimizer is not None:
                        loss.backward()

    def _micro_batches(self, items: Sequence[LossItem]) -> list[list[int]]:
        """Returns this rank's micro-batches. Where they are padded, items of about one length go together."""
        order = list(range(len(items)))
        if self._padded is not None:
            order.sort(key=lambda index: max(map(len, samples_of(items[index]))))
        ordered = [items[index] for index in order]
        splits = split_micro_batches(ordered, self.settings.micro_batch_size, self.world.rank, self.world.size)
        return [[order[place] for place in split] for split in splits if split]

    def _prepare(self, samples: Sequence[Sample]) -> tuple[Tensor | None, Callable[[Scoring], tuple[Tensor, Tensor]]]:
        """Returns the routes to replay for a micro-batch, if it has any, and the function that scores it."""
        if self._padded is not None:
            return self._padded.routes(samples), partial(self._padded.scores, samples)
        pack = pack_samples(samples, self.device, self._rope.effective_length)
        return pack.routes_TYK, partial(self._forward, pack)

    def _padded_forward_if_needed(self) -> PaddedForward | None:
        """Switches the model to packed rows. If they fail their check, returns the forward pass to use instead."""
        config = self.model.config.get_text_config()
        # Of transformers' implementations, only the eager one caps attention logits on every device.
        own = "eager" if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation
        outcome = run_check(self._start_packing)
        if outcome.result == "passed":
            return None
        self.model.config._attn_implementation = own
        check_causal(self.model)
        PACKING.warn(outcome.problem)
        is_chunked = CHUNKED_LOSS.accepts(self.device, partial(check_head, self.model, self.head))
        return PaddedForward(self.model, self.head if is_chunked else None, self._rope)

    def _start_packing(self) -> None:
        use_patterns(self.model)
        check_forward(self.model, self.head, self._rope, self._logprobs_from)

    def _forward(self, pack: Pack, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities and entropies of the pack's supervised tokens."""
        with self._rope.using(pack.rope_lengths_T):
            hidden_TH = packed_forward(
                self._decoder, pack.token_ids_T, pack.positions_T, pack.attention, pack.recurrence
            )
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


def _turn_off_layer_dropout(model: PreTrainedModel) -> None:
    """Zeroes the rates that older decoder layers apply themselves, since recompute needs those in training mode."""
    for layer in _recomputable_layers(model):
        rates = [name for name, value in vars(layer).items() if name.endswith("dropout") and isinstance(value, float)]
        vars(layer).update(dict.fromkeys(rates, 0.0))


def _enable_recompute(model: PreTrainedModel) -> None:
    if not _recomputable_layers(model):
        raise UserError(f"{type(model).__name__} does not support recompute. Set train.recompute=false.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
