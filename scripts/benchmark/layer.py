"""One layer of experts, forward and backward. "frozen" is transformers' own, with input gradients alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from lora_bridge import LoraSpec
from scripts.benchmark.measure import Case, Options, Result, measure
from scripts.benchmark.models import GPT_OSS, QWEN3_MOE, gradient_norm, random_model, with_ours, with_peft


def cases(options: Options) -> Iterator[Case]:
    for name in (QWEN3_MOE, GPT_OSS):
        for tokens in (1024, 4096):
            for rank in (16, 4):
                names = ["ours", "peft", "frozen", *["ours-torch"] * (options.device.type == "cuda")]
                names += ["ours-mxfp4"] * (name == GPT_OSS and rank == 16)
                contestants = {each: partial(_run, each, name, tokens, rank) for each in names}
                yield Case(f"layer {name.partition('/')[2]} tokens={tokens} rank={rank}", contestants, tokens)


def _run(contestant: str, name: str, tokens: int, rank: int, options: Options) -> Result:
    model = random_model(name, options, packed=contestant == "ours-mxfp4", num_hidden_layers=1, vocab_size=8)
    spec = LoraSpec(rank=rank, targets=["experts"], backend="torch" if contestant == "ours-torch" else "auto")
    if contestant != "frozen":
        (with_peft if contestant == "peft" else with_ours)(model, spec)
    experts, config = model.model.layers[0].mlp.experts, model.config

    generator = torch.Generator().manual_seed(1)
    hidden, upstream = torch.randn(2, tokens, config.hidden_size, generator=generator).to(options.device, options.dtype)
    logits = torch.randn(tokens, config.num_local_experts, generator=generator).to(options.device)
    scores, chosen = logits.topk(config.num_experts_per_tok)
    inputs = [x.clone().requires_grad_() for x in (hidden, scores.softmax(1).to(options.dtype))]
    leaves = [*inputs, *(parameter for parameter in experts.parameters() if parameter.requires_grad)]
    checks: list[Any] = [None] if contestant not in ("frozen", "ours-mxfp4") else []

    def work() -> dict[str, torch.Tensor] | None:
        for leaf in leaves:
            leaf.grad = None
        output = experts(inputs[0], chosen, inputs[1])
        output.backward(upstream)
        if not checks:
            return None
        checks.clear()
        return {"output": output, "input gradient": inputs[0].grad, "gradient norm": gradient_norm(experts)}

    result = measure(work, options)
    held = [x for x in (*experts.parameters(), *experts.buffers()) if not x.requires_grad]
    result.metrics["frozen MB"] = sum(x.nbytes for x in held) / 1e6
    return result
