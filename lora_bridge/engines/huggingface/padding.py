"""Scores a micro-batch with the model's own forward pass, as rows padded on the right. Any causal model can do that.

Shapes: B samples; L tokens of the longest; S supervised tokens; V vocabulary; Y routers; K experts per token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from lora_bridge.data.sample import Sample
from lora_bridge.engines.logprobs import OutputHead, token_logprobs
from lora_bridge.engines.protocol import Scoring
from lora_bridge.errors import UserError
from lora_bridge.models.huggingface.language_model import decoder_of
from lora_bridge.models.huggingface.rope import RopeByLength


class PaddedForward:
    """Runs `model` as transformers does. Without a `head` for the chunked loss, it takes the model's own logits."""

    def __init__(self, model: PreTrainedModel, head: OutputHead | None, rope: RopeByLength) -> None:
        self._model, self._head, self._rope = model, head, rope
        self._decoder = decoder_of(model)

    def scores(self, samples: Sequence[Sample], scoring: Scoring) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities and entropies of the samples' supervised tokens."""
        if self._rope.threshold is None:
            return self._batch_scores(samples, scoring)
        # In one batch, the longest row would choose the rotary frequencies of all.
        logprobs, entropies = zip(*(self._batch_scores([sample], scoring) for sample in samples), strict=True)
        return torch.cat(logprobs), torch.cat(entropies)

    def routes(self, samples: Sequence[Sample]) -> Tensor | None:
        """Returns the [B * L, Y, K] experts to replay, if the samples have them."""
        routes = [sample.routes for sample in samples if sample.routes is not None]
        if not routes:
            return None
        if self._rope.threshold is not None:
            raise UserError("Routes cannot be replayed in this model. Set grpo.routing_replay=false.")
        return self._padded(routes, max(map(len, samples)), "edge").flatten(0, 1)

    def _batch_scores(self, samples: Sequence[Sample], scoring: Scoring) -> tuple[Tensor, Tensor]:
        length = max(map(len, samples))
        token_ids_BL = self._padded([sample.token_ids for sample in samples], length, "edge").long()
        mask_BL = self._padded([np.ones(len(sample), np.int64) for sample in samples], length)
        supervised_BL = self._padded([sample.supervised for sample in samples], length)
        predicts_BL, targets_S = supervised_BL.roll(-1, dims=1), token_ids_BL[supervised_BL]
        self._rope.forget_lengths(self._model)
        inputs = {"input_ids": token_ids_BL, "attention_mask": mask_BL, "use_cache": False}
        if self._head is not None:
            hidden_SH = self._decoder(**inputs).last_hidden_state[predicts_BL]
            return token_logprobs(hidden_SH, targets_S, self._head, scoring)
        logprobs_SV = (self._model(**inputs).logits[predicts_BL].float() / scoring.temperature).log_softmax(1)
        logprobs_S = logprobs_SV.gather(1, targets_S[:, None]).squeeze(1)
        if not scoring.entropy:
            return logprobs_S, torch.zeros_like(logprobs_S)
        return logprobs_S, torch.special.entr(logprobs_SV.detach().exp()).sum(1)

    def _padded(self, rows: Sequence[np.ndarray], length: int, mode: Any = "constant") -> Tensor:
        padded = [np.pad(row, [(0, length - len(row))] + [(0, 0)] * (row.ndim - 1), mode) for row in rows]
        return torch.from_numpy(np.stack(padded)).to(self._model.device)
