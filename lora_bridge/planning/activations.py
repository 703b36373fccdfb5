"""Estimates the memory that a training pass needs for activations, from what each kind of layer keeps for backward.

The terms follow the tensors that the engines' code really holds. tests/planning/test_estimate.py counts those, and
compares. Sizes are in values until the last step.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lora_bridge.engines.logprobs import CHUNK_ELEMENTS
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.planning.layer_sizes import LayerSizes, Mlp
from lora_bridge.recipe.schema import TrainSection

# A recurrent layer's scan keeps about this many values for each that its input projections give.
_RECURRENT_FACTOR = 12
# In Megatron's experts: the results that SwiGLU and the gate keep, or gpt-oss's activation with its bias and clamps,
# and the copies of a layer's rows that exist while they are sent to their experts and back.
_SWIGLU_STEPS = 3
_CLAMPED_STEPS = 6.5
_DISPATCH_COPIES = 6


@dataclass(frozen=True)
class Pass:
    """One micro-batch on one rank, and the model that it runs through."""

    layers: Sequence[LayerSizes]
    hidden_size: int
    vocabulary_size: int
    has_qk_norm: bool
    clamps_experts: bool
    value_bytes: int
    num_tokens: int
    num_supervised: int
    num_micro_batches: int
    # What a grouped GEMM unpacks of quantised experts at a time.
    unpacked_bytes: int = 0


def transformers_activations(step: Pass, train: TrainSection) -> float:
    """Returns the peak bytes of a pass on the transformers engine."""
    hidden = step.hidden_size
    chunk = min(1.0, (train.expert_chunk_tokens or step.num_tokens) / step.num_tokens)
    kept, passing = [], []
    for layer in step.layers:
        values = _around_the_blocks(step, layer) + _mixer(step, layer)
        temporary = 2.0 * hidden
        if mlp := layer.dense:
            values += mlp.before_activation + mlp.after_activation * (1 + mlp.adapts_output)
            temporary = max(temporary, mlp.before_activation)
        if mlp := layer.experts:
            rows = _expert_rows(mlp)
            gradient = 2 * mlp.top_k * mlp.input  # of the rows that come out, and of those that go in
            if chunk == 1:
                values += rows
                temporary = max(temporary, gradient)
            else:  # In chunks, the experts keep nothing but their input, and run again in backward.
                values += hidden
                temporary += chunk * (rows + gradient)
        kept.append(values)
        passing.append(temporary)
    per_token = step.num_tokens * step.value_bytes
    loss = _loss_bytes(step, step.num_supervised, step.vocabulary_size)

    def with_unpacking(num_bytes: float) -> float:
        if chunk < 1:
            return num_bytes + step.unpacked_bytes
        # With many rows, backward peaks at the down projection, whose weights are half the size of gate and up's.
        return max(num_bytes + step.unpacked_bytes / 2, step.unpacked_bytes)

    if not train.recompute:
        return sum(kept) * per_token + max(loss, with_unpacking(passing[-1] * per_token))
    inputs = (0 if train.offload_activations else len(kept)) * hidden * per_token
    widest = max(values + temporary for values, temporary in zip(kept, passing, strict=True))
    return inputs + max(loss + hidden * per_token, with_unpacking(widest * per_token))


def offloaded_bytes(step: Pass, train: TrainSection) -> float:
    """Returns the host memory that `train.offload_activations` takes."""
    return train.offload_activations * len(step.layers) * step.num_tokens * step.hidden_size * step.value_bytes


def megatron_activations(step: Pass, train: TrainSection, layout: MegatronSettings) -> float:
    """Returns the peak bytes of a pass on the fullest rank of the Megatron engine, if the experts get equal loads.

    It counts SwiGLU and the experts' permutation as unfused. Where a GPU fuses them, the pass needs less.
    """
    hidden = step.hidden_size
    sequence_parts = layout.tp if layout.uses_sequence_parallel else 1
    kept, recomputed, passing = [], [], []
    for layer in step.layers:
        attention = (
            _around_the_blocks(step, layer) / sequence_parts + (_mixer(step, layer) + layer.mixer_output) / layout.tp
        )
        mlps = 0.0
        temporary = 2.0 * hidden
        if mlp := layer.dense:
            mlps += (mlp.before_activation + mlp.after_activation * (2 + mlp.adapts_output)) / layout.tp
            temporary = max(temporary, (mlp.before_activation + mlp.after_activation) / layout.tp)
        if mlp := layer.experts:
            # ETP gathers the tokens of its ranks, and splits each expert's width.
            inputs = mlp.top_k * mlp.input * layout.etp / sequence_parts
            steps = (_CLAMPED_STEPS if step.clamps_experts else _SWIGLU_STEPS) + mlp.adapts_output
            inner = mlp.top_k * (mlp.before_activation + steps * mlp.after_activation) / sequence_parts
            mlps += inputs * mlp.adapts_input + inner
            temporary = max(temporary, _DISPATCH_COPIES * inputs)
        whole = attention + mlps
        kept.append({False: whole, "selective": attention, True: hidden / sequence_parts}[train.recompute])
        recomputed.append(whole - kept[-1])
        passing.append(temporary)
    per_token = step.num_tokens / layout.cp * step.value_bytes
    # The first stage of a pipeline holds a micro-batch for each stage, and interleaving adds to that.
    in_flight = min(layout.pp + (layout.pp - 1) / layout.vpp * (layout.vpp > 1), step.num_micro_batches * layout.vpp)
    stage = sum(kept) / layout.pp * per_token
    backward = max(again + temporary for again, temporary in zip(recomputed, passing, strict=True)) * per_token
    loss = _loss_bytes(step, step.num_supervised / layout.cp, step.vocabulary_size / layout.tp) + hidden * per_token
    return max(in_flight * stage + backward, stage + loss)


def _around_the_blocks(step: Pass, layer: LayerSizes) -> float:
    """Counts the two norms' inputs, and their outputs where an adapter takes those."""
    return step.hidden_size * (2 + layer.adapts_mixer + bool(layer.dense and layer.dense.adapts_input))


def _mixer(step: Pass, layer: LayerSizes) -> float:
    if layer.is_recurrent:
        return _RECURRENT_FACTOR * layer.mixer_inner
    # Attention keeps its queries, keys, values and output, and no scores.
    before_norm = layer.mixer_inner - layer.cached / 2 if step.has_qk_norm else 0
    return layer.mixer_inner + layer.mixer_output + before_norm


def _expert_rows(mlp: Mlp) -> float:
    """Counts what a token's rows in its experts keep: the activation's input, and each adapter's."""
    return mlp.top_k * (mlp.input * mlp.adapts_input + mlp.before_activation + mlp.after_activation * mlp.adapts_output)


def _loss_bytes(step: Pass, num_supervised: float, vocabulary_size: float) -> float:
    """Counts one chunk of logits, also in fp32, and each supervised token's hidden state and its gradient."""
    rows = min(num_supervised, math.ceil(CHUNK_ELEMENTS / vocabulary_size))
    return rows * vocabulary_size * (4 + step.value_bytes) + 2 * num_supervised * step.hidden_size * step.value_bytes
