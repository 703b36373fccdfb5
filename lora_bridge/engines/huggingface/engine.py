"""Training a transformers model: packed micro-batches, AdamW on fp32 factors, data parallelism through accelerate."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch import Tensor, nn

from lora_bridge.adapters.adapter import find_adapters
from lora_bridge.adapters.layout import FACTORS
from lora_bridge.adapters.transfer import assign_weights, collect_weights, local_values
from lora_bridge.adapters.weights import AdapterWeights
from lora_bridge.data.sample import Sample
from lora_bridge.engines.batching import ScoreBuffer, split_micro_batches
from lora_bridge.engines.huggingface.loading import output_head, prepare_model
from lora_bridge.engines.huggingface.packing import Pack, pack_samples
from lora_bridge.engines.logprobs import token_logprobs
from lora_bridge.engines.protocol import (
    EngineSettings,
    Injector,
    OptimizerState,
    SampleLoss,
    Scoring,
    TokenScores,
    clip_ratio,
)
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.attention import stock_attention
from lora_bridge.models.huggingface.routing import replayed_routes

_PLAIN = Scoring()


def process_state() -> PartialState:
    """Joins the other processes of a torchrun launch, on GPUs if there are any."""
    return PartialState(cpu=not torch.accelerator.is_available())


class TransformersEngine:
    """Shares each step with the other processes of the launch, unless it works `alone`."""

    def __init__(self, model: Any, inject: Injector, settings: EngineSettings, *, alone: bool = False) -> None:
        self.model, self.settings = model, settings
        self.rank: int = 0 if alone else process_state().process_index
        self.num_ranks: int = 1 if alone else process_state().num_processes
        self.chunks: list[nn.Module] = [model]
        self.device = model.device
        prepare_model(model.eval())
        self.head = output_head(model)
        inject(self.chunks)
        self.adapters = find_adapters(self.chunks)
        self._check_against_stock_forward()
        if settings.recompute:
            _enable_recompute(model)

        groups = [{"params": [adapter.factor(factor) for adapter in self.adapters]} for factor in FACTORS]
        self.optimizer = torch.optim.AdamW(
            groups, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay, fused=True
        )
        # The gradients are views of one buffer: one collective sums them, and none is ever None.
        parameters = [parameter for group in groups for parameter in group["params"]]
        self._gradients = parameters[0].new_zeros(sum(parameter.numel() for parameter in parameters))
        for parameter, part in zip(parameters, self._gradients.split([p.numel() for p in parameters]), strict=True):
            parameter.grad = part.view_as(parameter)

    @torch.no_grad()
    def score(self, samples: Sequence[Sample], scoring: Scoring = _PLAIN) -> list[TokenScores]:
        return self._run(samples, None, scoring)

    def accumulate(self, samples: Sequence[Sample], loss: SampleLoss, scoring: Scoring = _PLAIN) -> list[TokenScores]:
        self._gradients.zero_()
        self._set_training(True)
        try:
            scores = self._run(samples, loss, scoring)
        finally:
            self._set_training(False)
        if self.num_ranks > 1:
            self._gradients.copy_(reduce(self._gradients, "sum"))
        return scores

    def step(self, lr: float) -> float:
        norm = float(torch.nn.utils.get_total_norm(self._gradients.split(2**20)))
        if not math.isfinite(norm):
            return norm
        if (ratio := clip_ratio(norm, self.settings.max_grad_norm)) < 1:
            self._gradients.mul_(ratio)
        group_a, group_b = self.optimizer.param_groups
        group_a["lr"], group_b["lr"] = lr, lr * self.settings.b_lr_ratio
        self.optimizer.step()
        return norm

    def weights(self) -> AdapterWeights:
        return collect_weights(self.adapters, sharded=False)

    def load_weights(self, weights: AdapterWeights) -> None:
        assign_weights(self.adapters, weights)

    def optimizer_state(self) -> OptimizerState:
        state = self.optimizer.state

        def moments(key: str) -> AdapterWeights:
            return collect_weights(
                self.adapters, sharded=False, value_of=lambda p: state[p][key] if state else torch.zeros_like(p)
            )

        num_updates = int(next(iter(state.values()))["step"]) if state else 0
        return OptimizerState(moments("exp_avg"), moments("exp_avg_sq"), num_updates)

    def load_optimizer_state(self, state: OptimizerState) -> None:
        firsts, seconds = (local_values(self.adapters, m) for m in (state.first_moments, state.second_moments))
        for (parameter, first), (_, second) in zip(firsts, seconds, strict=True):
            self.optimizer.state[parameter] = {
                "step": torch.tensor(float(state.num_updates), device=parameter.device),
                "exp_avg": first.to(parameter),
                "exp_avg_sq": second.to(parameter),
            }

    def _run(self, samples: Sequence[Sample], loss: SampleLoss | None, scoring: Scoring) -> list[TokenScores]:
        sheet = ScoreBuffer(samples, self.device)
        for batch in filter(
            None, split_micro_batches(samples, self.settings.micro_batch_size, self.rank, self.num_ranks)
        ):
            pack = pack_samples([samples[index] for index in batch], self.device)
            with nullcontext() if pack.routes_TYK is None else replayed_routes(self.model, pack.routes_TYK):
                logprobs, entropy = self._forward(pack, scoring)
                sheet.record(batch, logprobs, entropy)
                if loss is not None:
                    sheet.loss(batch, logprobs, loss).backward()
        return sheet.finish(across_ranks=self.num_ranks > 1)

    def _forward(self, pack: Pack, scoring: Scoring) -> tuple[Tensor, Tensor]:
        hidden_TH = self.model.base_model(
            input_ids=pack.token_ids_T[None],
            position_ids=pack.positions_T[None],
            use_cache=False,
            attention_pattern=pack.attention,
        ).last_hidden_state[0]
        return token_logprobs(hidden_TH.index_select(0, pack.predicting_rows_S), pack.targets_S, self.head, scoring)

    def _set_training(self, training: bool) -> None:
        # The base stays in eval mode, since its dropout and router jitter would make results depend on the batching.
        # Only the flag that transformers' recompute looks at is set.
        for module in (*self.adapters, *_recomputable_layers(self.model)):
            module.training = training

    @torch.no_grad()
    def _check_against_stock_forward(self) -> None:
        """Catches a family whose head or token mixing is not what packing and the chunked loss assume."""
        token_ids = np.arange(3, 13) * 7 % len(self.head.weight_VH)
        first, second = (Sample(ids, np.arange(len(ids)) > 0) for ids in (token_ids[:4], token_ids[4:]))
        other_first = Sample(first.token_ids[::-1], first.supervised)
        packs = (pack_samples([sample, second], self.device) for sample in (first, other_first))
        ours, after_other = (self._forward(pack, _PLAIN)[0][3:] for pack in packs)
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


def _recomputable_layers(model: Any) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def _enable_recompute(model: Any) -> None:
    if not _recomputable_layers(model):
        raise UserError(f"{type(model).__name__} does not support recompute. Set train.recompute=false.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
