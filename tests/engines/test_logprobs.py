import pytest
import torch

from lora_bridge.engines import logprobs
from lora_bridge.engines.logprobs import OutputHead, token_logprobs
from lora_bridge.engines.protocol import Scoring
from tests.adapters.test_grouped import Operators
from tests.devices import DEVICES


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("softcap", "temperature"), [(None, 1.0), (3.0, 0.7)])
def test_chunks_equal_full_logits_and_never_hold_them(softcap, temperature, device, monkeypatch):
    tokens, vocabulary = 23, 101
    monkeypatch.setattr(logprobs, "CHUNK_ELEMENTS", 5 * vocabulary)
    torch.manual_seed(0)
    hidden, weight, bias, upstream = (
        torch.randn(s).to(device) for s in ((tokens, 4), (vocabulary, 4), vocabulary, tokens)
    )
    targets = torch.randint(vocabulary, (tokens,)).to(device)
    hidden.requires_grad_()

    logits = 0.6 * (hidden @ weight.T + bias)
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    expected = torch.distributions.Categorical(logits=logits / temperature)
    with Operators() as seen:
        ours, entropy = token_logprobs(
            hidden, targets, OutputHead(weight, bias, 0.6, softcap), Scoring(temperature, True)
        )
        gradient = torch.autograd.grad(ours, hidden, upstream)
    assert seen.largest == 5 * vocabulary
    torch.testing.assert_close(ours, expected.log_prob(targets))
    torch.testing.assert_close(entropy, expected.entropy())
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.log_prob(targets), hidden, upstream))
