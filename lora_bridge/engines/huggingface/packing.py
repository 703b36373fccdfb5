"""A micro-batch as one row of tokens, with no padding and no attention across samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lora_bridge.data.sample import Sample
from lora_bridge.models.huggingface.attention import AttentionLayer, causal_attention


@dataclass(frozen=True)
class Pack:
    """Runs of tokens, end to end. A run sees itself and, if it has one, its parent run before it.

    Samples with the same prompt share one run for it. Shapes: T packed tokens, S supervised tokens;
    Y routers; K experts per token.
    """

    token_ids_T: Tensor
    positions_T: Tensor
    lengths: list[int]
    parents: list[int | None]
    predicting_rows_S: Tensor
    targets_S: Tensor
    routes_TYK: Tensor | None = None

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (x.split(self.lengths, dim=2) for x in (query, key, value))
        outputs = []
        for run, parent in enumerate(self.parents):
            seen = (x[run] if parent is None else torch.cat([x[parent], x[run]], dim=2) for x in (keys, values))
            outputs.append(causal_attention(layer, queries[run], *seen).transpose(1, 2))
        return torch.cat(outputs, dim=1)


def pack_samples(samples: Sequence[Sample], device: torch.device) -> Pack:
    """With no samples, one token that predicts nothing."""
    prompts = [_prompt(sample) for sample in samples]
    uses = Counter(prompts)
    runs: list[tuple[np.ndarray, int, int | None]] = []  # tokens, first position, parent
    shared_runs: dict[bytes, int] = {}
    rows, targets, num_tokens = [], [], 0
    routes: list[np.ndarray] = []
    for sample, prompt in zip(samples, prompts, strict=True):
        supervised = np.flatnonzero(sample.supervised)
        if not len(supervised):
            continue
        start, parent, is_prompt_packed = 0, None, prompt in shared_runs
        if prompt and uses[prompt] > 1:
            start = supervised[0] - 1
            if prompt not in shared_runs:
                shared_runs[prompt] = len(runs)
                runs.append((sample.token_ids[:start], 0, None))
                num_tokens += start
            parent = shared_runs[prompt]
        # From the last supervised token on, nothing is an input to a prediction.
        runs.append((sample.token_ids[start : supervised[-1]], start, parent))
        if sample.routes is not None:
            routes.append(sample.routes[start if is_prompt_packed else 0 : supervised[-1]])
        rows.append(num_tokens + supervised - 1 - start)
        targets.append(sample.token_ids[supervised])
        num_tokens += supervised[-1] - start
    runs = runs or [(np.zeros(1), 0, None)]

    def joined(arrays: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.concatenate(arrays or [np.zeros(0)]).astype(np.int64)).to(device, non_blocking=True)

    return Pack(
        token_ids_T=joined([tokens for tokens, _, _ in runs]),
        positions_T=joined([np.arange(first, first + len(tokens)) for tokens, first, _ in runs]),
        lengths=[len(tokens) for tokens, _, _ in runs],
        parents=[parent for _, _, parent in runs],
        predicting_rows_S=joined(rows),
        targets_S=joined(targets),
        routes_TYK=torch.from_numpy(np.concatenate(routes)).to(device) if routes else None,
    )


def _prompt(sample: Sample) -> bytes:
    """The tokens before the one that makes the first prediction, and their routes."""
    end = max(int(sample.supervised.argmax()) - 1, 0)
    routes = b"" if sample.routes is None else sample.routes[:end].tobytes()
    return sample.token_ids[:end].astype(np.int64).tobytes() + routes
