"""Inputs for the recurrence, and its definition: a loop over the tokens, in fp64."""

import torch
import torch.nn.functional as F

from lora_bridge.ops.recurrent import ScanInputs


def scan_inputs(draw, num_tokens, has_beta, key_size=5, value_size=7):
    """Two key heads and four value heads, which forget at rates from hardly at all to at once."""
    query, key = (F.normalize(draw(num_tokens, 2, key_size), dim=2) for _ in range(2))
    log_decay = -draw(num_tokens, 4).sigmoid() * query.new_tensor([0.001, 0.05, 1, 30])
    beta = draw(num_tokens, 4).sigmoid() if has_beta else None
    return ScanInputs(query, key, draw(num_tokens, 4, value_size), log_decay, beta)


def token_by_token(inputs, lengths, initial):
    query, key = (x.double().repeat_interleave(2, dim=1) for x in inputs[:2])
    outputs, finals = [], []
    for tokens, state in zip(torch.arange(sum(lengths)).split(lengths), initial.double(), strict=True):
        for token in tokens:
            state = state * inputs.log_decay_TN[token, :, None, None].double().exp()
            value = inputs.value_TNV[token].double()
            if inputs.beta_TN is not None:
                value = inputs.beta_TN[token, :, None] * (value - torch.einsum("nk,nkv->nv", key[token], state))
            state = state + torch.einsum("nk,nv->nkv", key[token], value)
            outputs.append(torch.einsum("nk,nkv->nv", query[token], state))
        finals.append(state)
    return torch.stack(outputs), torch.stack(finals)
