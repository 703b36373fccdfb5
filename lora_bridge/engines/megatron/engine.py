"""Training a Megatron model with megatron-core's DDP, optimizer and pipeline schedules.

Shapes: T this rank's tokens; H hidden; S supervised tokens of a micro-batch; L those among this rank's tokens.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from lora_bridge.adapters.adapter import find_adapters
from lora_bridge.adapters.transfer import assign_weights, collect_weights, local_values
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.engines.batching import ScoreBuffer, split_micro_batches
from lora_bridge.engines.logprobs import OutputHead, token_logprobs
from lora_bridge.engines.megatron.optimizer import FactorOptimizer
from lora_bridge.engines.megatron.packing import PackedBatch, pack_batch
from lora_bridge.engines.megatron.replay import RouteReplay
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import EngineSettings, Injector, OptimizerState, SampleLoss, Scoring, TokenScores

_PLAIN = Scoring()


class MegatronEngine:
    """`chunks` are this rank's unwrapped models, built under the global parallel state."""

    def __init__(
        self, chunks: list[Any], inject: Injector, settings: EngineSettings, megatron: MegatronSettings
    ) -> None:
        self.settings, self.megatron, self.config = settings, megatron, chunks[0].config
        self.device = next(parameter for chunk in chunks for parameter in chunk.parameters()).device
        inject(chunks)
        self.chunks: list[nn.Module] = chunks
        self.adapters = find_adapters(chunks)
        self.wrapped = [self._wrap(chunk.eval(), is_first=not index) for index, chunk in enumerate(chunks)]
        self.optimizer = FactorOptimizer(self.wrapped, settings)
        self.config.finalize_model_grads_func = finalize_model_grads
        if megatron.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in self.wrapped]
            self.config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], scoring: Scoring = _PLAIN) -> list[TokenScores]:
        return self._run(samples, None, scoring)

    def accumulate(self, samples: Sequence[Sample], loss: SampleLoss, scoring: Scoring = _PLAIN) -> list[TokenScores]:
        self.optimizer.zero_grad()
        for chunk in self.wrapped:
            chunk.zero_grad_buffer()
            chunk.train()
        try:
            return self._run(samples, loss, scoring)
        finally:
            for chunk in self.wrapped:
                chunk.eval()

    def step(self, lr: float) -> float:
        return self.optimizer.step(lr)

    def weights(self) -> AdapterWeights:
        self._finish_parameter_gather()
        return collect_weights(self.adapters, sharded=True)

    def load_weights(self, weights: AdapterWeights) -> None:
        self._finish_parameter_gather()
        assign_weights(self.adapters, weights)

    def optimizer_state(self) -> OptimizerState:
        first, second = (
            collect_weights(self.adapters, sharded=True, value_of=partial(self.optimizer.moment, key))
            for key in ("exp_avg", "exp_avg_sq")
        )
        return OptimizerState(first, second, self.optimizer.num_updates)

    def load_optimizer_state(self, state: OptimizerState) -> None:
        firsts, seconds = (local_values(self.adapters, m) for m in (state.first_moments, state.second_moments))
        for (parameter, first), (_, second) in zip(firsts, seconds, strict=True):
            self.optimizer.load_moments(parameter, first, second)
        self.optimizer.load_num_updates(state.num_updates)

    def _wrap(self, chunk: Any, is_first: bool) -> Any:
        chunk.model_type = ModelType.encoder_or_decoder
        ddp_config = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            use_distributed_optimizer=self.megatron.distributed_optimizer,
            overlap_grad_reduce=self.megatron.overlap_grad_reduce,
            overlap_param_gather=self.megatron.overlap_param_gather,
        )
        return DistributedDataParallel(self.config, ddp_config, chunk, disable_bucketing=not is_first)

    def _finish_parameter_gather(self) -> None:
        """With an overlapped gather, other ranks' updates arrive only during the next forward pass."""
        if self.megatron.overlap_param_gather:
            for chunk in self.wrapped:
                chunk.start_param_sync(force_sync=True)

    def _run(self, samples: Sequence[Sample], loss: SampleLoss | None, scoring: Scoring) -> list[TokenScores]:
        dp_rank, dp = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
        batches = split_micro_batches(samples, self.settings.micro_batch_size, dp_rank, dp)
        if self.megatron.vpp > 1:  # the interleaved schedule works in rounds of one micro-batch a stage
            batches += [[] for _ in range(-len(batches) % self.megatron.pp)]
        sheet = ScoreBuffer(samples, self.device)
        replay = RouteReplay(self.chunks, samples)
        records = parallel_state.get_tensor_model_parallel_rank() == parallel_state.get_context_parallel_rank() == 0

        def finish_batch(batch: list[int], packed: PackedBatch, hidden: Tensor) -> tuple[Tensor, None]:
            logprobs_S, entropy_S = self._logprobs(packed, hidden, scoring)
            if records:
                sheet.record(batch, logprobs_S, entropy_S)
            if loss is None:
                return logprobs_S.sum(), None
            # Megatron averages over micro-batches and data-parallel ranks; our terms are to be summed.
            return sheet.loss(batch, logprobs_S, loss) * (len(batches) * dp), None

        def forward_step(iterator: Iterator[list[int]], chunk: Any) -> tuple[Tensor, Callable]:
            batch = next(iterator)
            chosen = [samples[index] for index in batch]
            packed = self._pack(chosen)
            with replay.forward_step(chosen, packed):
                return _hidden_states(chunk, packed), partial(finish_batch, batch, packed)

        with replay.installed():
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(batches) for _ in self.wrapped],
                model=self.wrapped,
                num_microbatches=len(batches),
                # Stages exchange the real shapes; these need only divide by the layout.
                seq_length=2 * self.megatron.tp * self.megatron.cp,
                micro_batch_size=1,
                forward_only=loss is None,
            )
        return sheet.finish(across_ranks=True)

    def _pack(self, samples: Sequence[Sample]) -> PackedBatch:
        # Sequence parallelism splits the tokens evenly, and FP8 products take them 32 at a time.
        multiple = self.megatron.tp * (32 if self.config.fp8 else 1)
        cp_rank = parallel_state.get_context_parallel_rank()
        return pack_batch(samples, cp_rank=cp_rank, cp=self.megatron.cp, multiple=multiple, device=self.device)

    def _logprobs(self, packed: PackedBatch, hidden: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """The whole micro-batch's scores on every tensor- and context-parallel rank, since a loss may need them all."""
        if self.config.sequence_parallel:
            # The loss hands back a whole gradient on every rank, so backward has only to split it.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        hidden_LH = hidden.squeeze(1).index_select(0, packed.predicting_rows_L)
        scores_2L = torch.stack(token_logprobs(hidden_LH, packed.targets_L, _output_head(self.chunks[-1]), scoring))
        scores_2S = scores_2L.new_zeros(2, packed.num_supervised).index_copy(1, packed.slots_L, scores_2L)
        if self.megatron.cp > 1:
            # A sum forward and nothing backward: each rank carries the gradient of its own tokens.
            group = parallel_state.get_context_parallel_group()
            scores_2S = tensor_parallel.reduce_from_tensor_model_parallel_region(scores_2S, group=group)
        return scores_2S[0], scores_2S[1].detach()


def _hidden_states(chunk: Any, packed: PackedBatch) -> Tensor:
    """[T, 1, H], with T divided by TP under sequence parallelism. On the last stage, after the final norm."""
    lengths = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=packed.boundaries,
        cu_seqlens_kv=packed.boundaries,
        cu_seqlens_q_padded=packed.boundaries,
        cu_seqlens_kv_padded=packed.boundaries,
        max_seqlen_q=packed.longest,
        max_seqlen_kv=packed.longest,
    )
    # A model that takes itself for an earlier stage stops before the logits. Its decoder keeps a flag of its own.
    model = chunk.module
    is_last, model.post_process = model.post_process, False
    try:
        return chunk(packed.token_ids_T[None], packed.positions_T[None], None, packed_seq_params=lengths)
    finally:
        model.post_process = is_last


def _output_head(model: Any) -> OutputHead:
    tied = model.share_embeddings_and_output_weights
    weight_VH = model.shared_embedding_or_output_weight() if tied else model.output_layer.weight
    group = parallel_state.get_tensor_model_parallel_group()
    first_token = group.rank() * len(weight_VH)
    # Bridge's provider has the true size; the model's own may be padded to divide by TP.
    vocabulary = getattr(model.config, "vocab_size", None) or model.vocab_size
    num_padding_tokens = min(len(weight_VH), max(0, first_token + len(weight_VH) - vocabulary))
    return OutputHead(weight_VH, first_token=first_token, group=group, num_padding_tokens=num_padding_tokens)
