"""Sampling from a transformers model in this process. The ranks of a run share the prompts out.

Shapes: G prompts; B rows of a batch; L those still live; H hidden; V vocabulary; T new tokens; Y routers; K top-k.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lora_bridge.models.huggingface.attention import AttentionPattern
from lora_bridge.models.huggingface.routing import recorded_routes
from lora_bridge.sampling.cache import GroupCache
from lora_bridge.sampling.protocol import Completion, Decoding, Request

# Prompt tokens per forward pass, which bounds the activations.
_PREFILL_TOKENS = 8192
_BLOCK = 128


class LocalSampler:
    """`model` takes attention patterns, and `logits` turns its hidden states into fp32 logits."""

    def __init__(
        self, model: Any, logits: Callable[[Tensor], Tensor], batch_size: int, *, cuda_graphs: bool = True
    ) -> None:
        self._model, self._logits, self._batch_size = model, logits, batch_size
        self._device = model.device

    def sample(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        groups = []
        for batch in _batches([len(request.seeds) for request in requests], self._batch_size):
            groups += self._sample_batch([requests[index] for index in batch], decoding)
        return groups

    @torch.no_grad()
    def _sample_batch(self, requests: Sequence[Request], decoding: Decoding) -> list[list[Completion]]:
        sizes = [len(request.seeds) for request in requests]
        cache = GroupCache([len(request.token_ids) for request in requests], sizes, self._device)
        hidden_GH, prompt_routes = self._prefill(requests, cache, decoding)
        logits_LV = self._logits(hidden_GH)[cache.groups_L]

        # A row's random numbers come from its own seed, so no batching or layout changes what it samples.
        limit = decoding.max_new_tokens
        draws_BT = np.stack([np.random.RandomState(s).random_sample(limit) for r in requests for s in r.seeds])
        tokens_BT, logprobs_BT = np.zeros(draws_BT.shape, np.int64), np.zeros(draws_BT.shape, np.float32)
        routes: list[list[np.ndarray]] = [[] for _ in draws_BT]
        lengths_B, live_L = np.zeros(len(draws_BT), np.int64), np.arange(len(draws_BT))
        for index in range(limit):
            draws_L = torch.from_numpy(draws_BT[live_L, index]).to(self._device)
            tokens_L, logprobs_L = _draw(logits_LV, draws_L, decoding.temperature)
            tokens_BT[live_L, index], logprobs_BT[live_L, index] = tokens_L.cpu().numpy(), logprobs_L.cpu().numpy()
            lengths_B[live_L] += 1
            finished = [token in decoding.stop_token_ids for token in tokens_BT[live_L, index].tolist()]
            if all(finished) or index == limit - 1:
                break
            if any(finished):
                order = cache.drop(finished)
                live_L, tokens_L = live_L[order], tokens_L[order]
            hidden_LH, routes_LYK = self._forward(tokens_L, cache.advance(), cache, decoding)
            logits_LV = self._logits(hidden_LH)
            if routes_LYK is not None:
                for row, route_YK in zip(live_L.tolist(), routes_LYK, strict=True):
                    routes[row].append(route_YK[None])

        groups: list[list[Completion]] = [[] for _ in requests]
        for row, group in enumerate(np.repeat(np.arange(len(requests)), sizes).tolist()):
            tokens, logprobs = tokens_BT[row, : lengths_B[row]].copy(), logprobs_BT[row, : lengths_B[row]].copy()
            route = np.concatenate([prompt_routes[group], *routes[row]]) if decoding.record_routes else None
            groups[group].append(Completion(tokens, logprobs, int(tokens[-1]) not in decoding.stop_token_ids, route))
        return groups

    def _prefill(
        self, requests: Sequence[Request], cache: GroupCache, decoding: Decoding
    ) -> tuple[Tensor, list[np.ndarray]]:
        """Fills the cache. Returns each prompt's last hidden state, and its routes if they are recorded."""
        last_states, routes = [], []
        for batch in _batches([len(request.token_ids) for request in requests], _PREFILL_TOKENS):
            prompts = [requests[index].token_ids.astype(np.int64) for index in batch]
            num_common = _common_start(prompts)
            token_ids = np.concatenate([prompts[0][:num_common], *(prompt[num_common:] for prompt in prompts)])
            positions = [torch.arange(num_common), *(torch.arange(num_common, len(prompt)) for prompt in prompts)]
            pattern = cache.prefill(batch, num_common)
            hidden, chosen = self._forward(torch.from_numpy(token_ids), torch.cat(positions), pattern, decoding)
            ends = np.cumsum([len(run) for run in positions])
            last_states.append(hidden[(ends[1:] - 1).tolist()])
            if chosen is not None:
                common, *rests = np.split(chosen, ends[:-1])
                routes += [np.concatenate([common, rest]) for rest in rests]
        return torch.cat(last_states), routes

    def _forward(
        self, token_ids: Tensor, positions: Tensor, pattern: AttentionPattern, decoding: Decoding
    ) -> tuple[Tensor, np.ndarray | None]:
        def hidden_states() -> Tensor:
            return self._model.base_model(
                input_ids=token_ids.to(self._device)[None],
                position_ids=positions.to(self._device)[None],
                use_cache=False,
                attention_pattern=pattern,
            ).last_hidden_state[0]

        if not decoding.record_routes:
            return hidden_states(), None
        with recorded_routes(self._model) as chosen:
            hidden = hidden_states()
        return hidden, torch.stack(chosen, dim=1).to(torch.int16).cpu().numpy()


def _common_start(prompts: Sequence[np.ndarray]) -> int:
    """How many first tokens all share, as with a system message. Each prompt keeps at least its last."""
    shortest = min(map(len, prompts))
    starts = np.stack([prompt[: shortest - 1] for prompt in prompts])
    return int(np.cumprod((starts == starts[0]).all(0)).sum()) if len(prompts) > 1 else 0


def _draw(logits_LV: Tensor, draws_L: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The token at which the cumulative probability passes each uniform draw, and its log-probability."""
    logprobs_LV = (logits_LV / (temperature or 1)).log_softmax(1)
    if temperature == 0:
        tokens_L1 = logprobs_LV.argmax(1, keepdim=True)
    else:
        # First a block of tokens, then a token in it: a running sum over a whole vocabulary is slow.
        blocks = F.pad(logprobs_LV.exp(), (0, -logits_LV.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
        block_L1, rest_L1 = _locate(blocks.sum(2), draws_L[:, None])
        within_L1, _ = _locate(blocks[torch.arange(len(blocks), device=blocks.device), block_L1[:, 0]], rest_L1)
        tokens_L1 = (block_L1 * _BLOCK + within_L1).clamp(max=logits_LV.shape[1] - 1)
    return tokens_L1.squeeze(1), logprobs_LV.gather(1, tokens_L1).squeeze(1)


def _locate(weights: Tensor, fractions_L1: Tensor) -> tuple[Tensor, Tensor]:
    """In each row, the entry that lies at that fraction of the total weight, and the fraction within that entry."""
    # fp64, since near 1 an fp32 sum no longer grows by the probability of a rare token.
    edges = F.pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    points_L1 = fractions_L1 * edges[:, -1:]
    entries_L1 = (torch.searchsorted(edges, points_L1, right=True) - 1).clamp(0, weights.shape[1] - 1)
    low_L1, high_L1 = edges.gather(1, entries_L1), edges.gather(1, entries_L1 + 1)
    return entries_L1, (points_L1 - low_L1) / (high_L1 - low_L1)


def _batches(sizes: Sequence[int], limit: int) -> Iterator[range]:
    """Runs of indices whose sizes add up to at most `limit`. A larger item is a run of its own."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))
