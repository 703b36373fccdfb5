"""The engine for Megatron models, on megatron-core's DDP, optimizer and pipeline schedules.

Shapes: T this rank's tokens; H hidden; S supervised tokens of a micro-batch; L those among this rank's tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from lora_bridge.adapters.adapter import Adapter
from lora_bridge.data.sample import Sample
from lora_bridge.distributed import World
from lora_bridge.engines.base import Engine
from lora_bridge.engines.batching import Batch, split_micro_batches
from lora_bridge.engines.logprobs import OutputHead, token_logprobs
from lora_bridge.engines.megatron.optimizer import MegatronOptimizer
from lora_bridge.engines.megatron.packing import PackedBatch, pack_batch
from lora_bridge.engines.megatron.replay import RouteReplay
from lora_bridge.engines.megatron.sampling import SamplingCopy
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.optimizer import AdapterOptimizer
from lora_bridge.engines.protocol import EngineSettings, ModelSource, Scoring
from lora_bridge.errors import UserError
from lora_bridge.models.megatron.checkpointing import unwrapped
from lora_bridge.models.megatron.vocabulary import head_weight, real_tokens, vocabulary_size
from lora_bridge.sampling.protocol import Completion, Decoding, Request


class MegatronEngine(Engine):
    """Trains `chunks`, which are this rank's unwrapped models, built under Megatron's global parallel state.

    It samples from a transformers copy of the model, which it loads from `source` when that is first needed.
    """

    # Loading a model replaces the global parallel state, so only the newest engine can run.
    _num_made = 0

    def __init__(
        self,
        chunks: list[GPTModel],
        settings: EngineSettings,
        megatron: MegatronSettings,
        source: ModelSource | None = None,
    ) -> None:
        for chunk in chunks:
            chunk.eval()
            chunk.model_type = ModelType.encoder_or_decoder
        super().__init__(chunks, settings, World.current())
        self.megatron = megatron
        self._chunks = chunks
        self._config = chunks[0].config
        self._config.finalize_model_grads_func = finalize_model_grads
        MegatronEngine._num_made += 1
        self._number = MegatronEngine._num_made
        self._copy = SamplingCopy(source, settings, self.device, self.world)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        # Model-parallel regions draw from streams of their own, which torch's seed does not reach.
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

    def sampling_unsupported_reason(self) -> str | None:
        return self._copy.unsupported_reason()

    def release_sampler(self) -> None:
        self._copy.release()

    def _new_optimizer(self, layers: list[Adapter]) -> AdapterOptimizer:
        return MegatronOptimizer(self._chunks, self.settings, self.megatron)

    def _sample(self, requests: Sequence[Request], decoding: Decoding, adapter: str | None) -> list[list[Completion]]:
        if adapter is not None and not self._copy.holds(adapter, (named := self._named(adapter)).version):
            self._copy.update(adapter, named.version, self.weights(adapter))
        return self._copy.sample(requests, decoding, adapter)

    def _activate(self, adapter: str | None) -> None:
        if self._number != MegatronEngine._num_made:
            raise UserError(
                "Another Megatron model has been loaded since this one, and Megatron keeps one parallel layout for "
                "each process. Use one trainer at a time, with add_adapter for more adapters."
            )
        super()._activate(adapter)
        # An overlapped gather waits in each module's forward, and the chunked loss reads the head's factors directly.
        if adapter is not None and self._chunks[-1].post_process and _output_head(self._chunks[-1]).adapter:
            self._up_to_date(adapter)

    def _run(self, batch: Batch, scoring: Scoring, optimizer: AdapterOptimizer | None) -> None:
        dp_rank = parallel_state.get_data_parallel_rank()
        dp = parallel_state.get_data_parallel_world_size()
        micro_batches = split_micro_batches(batch.items, self.settings.micro_batch_size, dp_rank, dp)
        if self.megatron.vpp > 1:  # The interleaved schedule works in rounds of one micro-batch a stage.
            micro_batches += [[] for _ in range(-len(micro_batches) % self.megatron.pp)]
        replay = RouteReplay(self._chunks, batch.samples(range(len(batch.items))), self.world)
        records = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0

        def loss_of(micro_batch: list[int], packed: PackedBatch, hidden: Tensor) -> tuple[Tensor, None]:
            loss = batch.micro_batch_loss(micro_batch, *self._logprobs(packed, hidden, scoring), record=records)
            # Megatron averages over micro-batches and data-parallel ranks; our terms are to be summed.
            return loss * (len(micro_batches) * dp), None

        def forward_step(iterator: Iterator[list[int]], chunk: nn.Module) -> tuple[Tensor, Callable]:
            micro_batch = next(iterator)
            samples = batch.samples(micro_batch)
            packed = self._pack(samples)
            with replay.forward_step(samples, packed):
                return _hidden_states(chunk, packed), partial(loss_of, micro_batch, packed)

        mode = self._training_mode(optimizer) if isinstance(optimizer, MegatronOptimizer) else nullcontext(self._chunks)
        with mode as chunks, replay.installed():
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(micro_batches) for _ in chunks],
                model=chunks,
                num_microbatches=len(micro_batches),
                # Stages exchange the real shapes; these need only divide by the parallel layout.
                seq_length=2 * self.megatron.tp * self.megatron.cp,
                micro_batch_size=1,
                forward_only=optimizer is None,
            )

    @contextmanager
    def _training_mode(self, optimizer: MegatronOptimizer) -> Iterator[list[nn.Module]]:
        """Yields the chunks inside the active adapter's DDP wrappers, with dropout and recompute turned on."""
        if self.megatron.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in optimizer.ddp_chunks]
            self._config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        try:
            yield [chunk.train() for chunk in optimizer.ddp_chunks]
        finally:
            self._config.no_sync_func = None
            for chunk in optimizer.ddp_chunks:
                chunk.eval()

    def _pack(self, samples: Sequence[Sample]) -> PackedBatch:
        # Sequence parallelism splits the tokens evenly, and FP8 matmuls take them 32 at a time.
        multiple = self.megatron.tp * (32 if self._config.fp8 else 1)
        cp_rank = parallel_state.get_context_parallel_rank()
        return pack_batch(samples, cp_rank=cp_rank, cp=self.megatron.cp, multiple=multiple, device=self.device)

    def _logprobs(self, packed: PackedBatch, hidden: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Returns the whole micro-batch's scores on every TP and CP rank, since a loss may need them all."""
        if self._config.sequence_parallel:
            # The loss hands back a whole gradient on every rank, so backward has only to split it.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        hidden_LH = hidden.squeeze(1).index_select(0, packed.predicting_rows_L)
        scores_2L = torch.stack(token_logprobs(hidden_LH, packed.targets_L, _output_head(self._chunks[-1]), scoring))
        scores_2S = scores_2L.new_zeros(2, packed.num_supervised).index_copy(1, packed.slots_L, scores_2L)
        if self.megatron.cp > 1:
            # A sum forward and nothing backward: each rank carries the gradient of its own tokens.
            group = parallel_state.get_context_parallel_group()
            scores_2S = tensor_parallel.reduce_from_tensor_model_parallel_region(scores_2S, group=group)
        return scores_2S[0], scores_2S[1].detach()


def _hidden_states(chunk: nn.Module, packed: PackedBatch) -> Tensor:
    """Runs a chunk, and returns its [T, 1, H] hidden states. Under sequence parallelism, T is divided by TP."""
    lengths = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=packed.boundaries,
        cu_seqlens_kv=packed.boundaries,
        cu_seqlens_q_padded=packed.boundaries,
        cu_seqlens_kv_padded=packed.boundaries,
        max_seqlen_q=packed.longest,
        max_seqlen_kv=packed.longest,
    )
    # Return hidden states, not logits, by clearing `post_process` for this call. The loss applies the head in chunks.
    # The decoder has a flag of its own, so the last stage still applies the final norm.
    model = unwrapped(chunk)
    is_last = model.post_process
    model.post_process = False
    try:
        return chunk(packed.token_ids_T[None], packed.positions_T[None], None, packed_seq_params=lengths)
    finally:
        model.post_process = is_last


def _output_head(model: GPTModel) -> OutputHead:
    """Returns this TP rank's part of the output layer."""
    weight_VH = head_weight(model)
    group = parallel_state.get_tensor_model_parallel_group()
    tokens = real_tokens(weight_VH, group.rank(), vocabulary_size(model))
    return OutputHead(
        weight_VH,
        first_token=group.rank() * len(weight_VH),
        group=group,
        num_padding_tokens=len(weight_VH) - len(tokens),
        layer=model.output_layer,
    )
