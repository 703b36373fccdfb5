"""The routes and fields of each server, as in vLLM 0.35.0 and SGLang 1.0.1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from lora_bridge.sampling.protocol import Decoding

# Said outright, since a server fills in what is missing from the model's generation config.
_WHOLE_DISTRIBUTION = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Dialect:
    name: Literal["vllm", "sglang"]
    key_variable: str
    load_route: str
    unload_route: str
    generate_route: str
    # What the server must be started with to take adapters.
    needs: str
    # (adapter name, prompt, seed, decoding) -> the request's body
    request: Callable[[str, list[int], int, Decoding], dict[str, Any]]
    # the reply's body -> token ids, their log-probabilities, and "stop", "length" or another reason for ending
    parse: Callable[[Any], tuple[list[int], list[float], str]]


def _vllm_request(adapter: str, prompt: list[int], seed: int, decoding: Decoding) -> dict[str, Any]:
    return {
        "model": adapter,
        "prompt": prompt,
        "max_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "seed": seed,
        "stop_token_ids": sorted(decoding.stop_token_ids),
        "logprobs": 0,  # the sampled token's, and no alternatives
        "return_token_ids": True,
        **_WHOLE_DISTRIBUTION,
    }


def _vllm_parse(reply: Any) -> tuple[list[int], list[float], str]:
    (choice,) = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]


def _sglang_request(adapter: str, prompt: list[int], seed: int, decoding: Decoding) -> dict[str, Any]:
    return {
        "lora_path": adapter,  # despite the field's name, the name that it was loaded under
        "input_ids": prompt,
        "return_logprob": True,
        "sampling_params": {
            "max_new_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "sampling_seed": seed,
            "stop_token_ids": sorted(decoding.stop_token_ids),
            **_WHOLE_DISTRIBUTION,
        },
    }


def _sglang_parse(reply: Any) -> tuple[list[int], list[float], str]:
    info = reply["meta_info"]
    entries = info["output_token_logprobs"]  # (log-probability, token id, text)
    return [entry[1] for entry in entries], [entry[0] for entry in entries], info["finish_reason"]["type"]


DIALECTS = {
    "vllm": Dialect(
        name="vllm",
        key_variable="VLLM_API_KEY",
        load_route="/v1/load_lora_adapter",
        unload_route="/v1/unload_lora_adapter",
        generate_route="/v1/completions",
        needs="VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a large enough --max-lora-rank",
        request=_vllm_request,
        parse=_vllm_parse,
    ),
    "sglang": Dialect(
        name="sglang",
        key_variable="SGLANG_API_KEY",
        load_route="/load_lora_adapter",
        unload_route="/unload_lora_adapter",
        generate_route="/generate",
        needs="--enable-lora, --lora-target-modules and a large enough --max-lora-rank",
        request=_sglang_request,
        parse=_sglang_parse,
    ),
}
