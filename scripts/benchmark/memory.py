"""How the loss and gpt-oss's attention grow with ten times the tokens. On a CPU the sizes are cut to keep it short."""

from collections.abc import Iterator
from functools import partial

import torch

from lora_bridge.engines.logprobs import OutputHead, token_logprobs
from lora_bridge.engines.protocol import Scoring
from lora_bridge.models.huggingface.attention import AttentionLayer, causal_attention
from scripts.benchmark.measure import Case, Options, Result, measure


def cases(options: Options) -> Iterator[Case]:
    fewest, hidden = (2048, 2880) if options.device.type == "cuda" else (400, 128)
    for tokens in (fewest, 10 * fewest):
        yield Case(f"memory loss vocabulary=201088 tokens={tokens}", {"ours": partial(_loss, tokens, hidden)}, tokens)
    for window in (None, 128):
        for tokens in (fewest, 10 * fewest):
            contestants = {"ours": partial(_attention, tokens, window)}
            yield Case(f"memory attention with sinks window={window} tokens={tokens}", contestants, tokens)


def _loss(tokens: int, hidden: int, options: Options) -> Result:
    random = partial(torch.randn, device=options.device, dtype=options.dtype)
    head, states = OutputHead(random(201_088, hidden) * 0.02), random(tokens, hidden, requires_grad=True)
    targets = torch.randint(201_088, (tokens,), device=options.device)
    return measure(lambda: token_logprobs(states, targets, head, Scoring())[0].sum().backward(), options)


def _attention(tokens: int, window: int | None, options: Options) -> Result:
    random = partial(torch.randn, device=options.device, dtype=options.dtype)
    layer = AttentionLayer(0, 0.125, window, random(64))
    query, key, value = (random(1, heads, tokens, 64, requires_grad=True) for heads in (64, 8, 8))
    return measure(lambda: causal_attention(layer, query, key, value).sum().backward(), options)
