"""Describes the routes and fields of each rollout server, as they are in vLLM 0.35.0 and SGLang 1.0.1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from lora_bridge.sampling.protocol import Decoding

# These turn off every filter and penalty. A server would take any that a request omits from the model's generation
# config or from its own flags.
_WHOLE_DISTRIBUTION = {
    "n": 1,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": False,
}


@dataclass(frozen=True)
class ServerApi:
    """Says how to load an adapter into one kind of server, how to sample from it, and how it scores tokens."""

    name: Literal["vllm", "sglang"]
    # The environment variables that hold the API key and, if the server has one, the key for loading adapters.
    key_variable: str
    admin_key_variable: str | None
    load_route: str
    unload_route: str
    generate_route: str
    # What it must be started with, besides --enable-lora and --max-lora-rank, to take adapters while it runs.
    launch_variables: tuple[str, ...]
    launch_options: str
    # The flag that sets the context length.
    context_option: str
    # The flag without which its log-probabilities ignore the temperature, if it needs one.
    logprobs_option: str | None
    # (adapter name, prompt, seed, decoding) -> the request's body
    request_body: Callable[[str, list[int], int, Decoding], dict[str, Any]]
    # the reply's body -> token ids, their log-probabilities, and "stop", "length" or another reason for ending
    parse_reply: Callable[[Any], tuple[list[int], list[float], str]]
    # (model name, token ids, the position of the first token to score) -> the body of a request to `generate_route`
    scoring_body: Callable[[str, list[int], int], dict[str, Any]]
    # (the reply's body, those token ids, that position) -> the log-probabilities from there on, at temperature 1
    parse_scores: Callable[[Any, list[int], int], list[float]]
    # The field of the reply from /detokenize that has the text.
    detokenized_field: str


def _vllm_request_body(adapter: str, prompt: list[int], seed: int, decoding: Decoding) -> dict[str, Any]:
    return {
        "model": adapter,
        "prompt": prompt,
        "max_tokens": decoding.max_new_tokens,
        "temperature": decoding.temperature,
        "seed": seed,
        "stop_token_ids": sorted(decoding.stop_token_ids),
        "min_tokens": 0,
        "watermarking": False,
        "logprobs": 0,  # the sampled token's, and no alternatives
        "return_token_ids": True,
        **_WHOLE_DISTRIBUTION,
    }


def _parse_vllm_reply(reply: Any) -> tuple[list[int], list[float], str]:
    (choice,) = reply["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], choice["finish_reason"]


def _vllm_scoring_body(model: str, token_ids: list[int], start: int) -> dict[str, Any]:
    # It scores the whole prompt, and must sample at least one token after it.
    return {"model": model, "prompt": token_ids, "prompt_logprobs": 0, "max_tokens": 1, "temperature": 0}


def _parse_vllm_scores(reply: Any, token_ids: list[int], start: int) -> list[float]:
    (choice,) = reply["choices"]
    entries = zip(choice["prompt_logprobs"][start:], token_ids[start:], strict=True)
    return [by_token[str(token)]["logprob"] for by_token, token in entries]


def _sglang_request_body(adapter: str, prompt: list[int], seed: int, decoding: Decoding) -> dict[str, Any]:
    return {
        "lora_path": adapter,  # despite the field's name, the name that it was loaded under
        "input_ids": prompt,
        "return_logprob": True,
        "sampling_params": {
            "max_new_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "min_new_tokens": 0,
            "sampling_seed": seed,
            "stop_token_ids": sorted(decoding.stop_token_ids),
            **_WHOLE_DISTRIBUTION,
        },
    }


def _parse_sglang_reply(reply: Any) -> tuple[list[int], list[float], str]:
    info = reply["meta_info"]
    entries = info["output_token_logprobs"]  # (log-probability, token id, text)
    return [entry[1] for entry in entries], [entry[0] for entry in entries], info["finish_reason"]["type"]


def _sglang_scoring_body(model: str, token_ids: list[int], start: int) -> dict[str, Any]:
    return {
        "input_ids": token_ids,
        "return_logprob": True,
        "logprob_start_len": start - 1,  # The first token that it lists has no log-probability.
        "sampling_params": {"max_new_tokens": 0, "temperature": 1.0},
    }


def _parse_sglang_scores(reply: Any, token_ids: list[int], start: int) -> list[float]:
    return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


SERVER_APIS = {
    "vllm": ServerApi(
        name="vllm",
        key_variable="VLLM_API_KEY",
        admin_key_variable=None,
        load_route="/v1/load_lora_adapter",
        unload_route="/v1/unload_lora_adapter",
        generate_route="/v1/completions",
        launch_variables=("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",),
        launch_options="",
        context_option="--max-model-len",
        logprobs_option="--logprobs-mode processed_logprobs",
        request_body=_vllm_request_body,
        parse_reply=_parse_vllm_reply,
        scoring_body=_vllm_scoring_body,
        parse_scores=_parse_vllm_scores,
        detokenized_field="prompt",
    ),
    "sglang": ServerApi(
        name="sglang",
        key_variable="SGLANG_API_KEY",
        admin_key_variable="SGLANG_ADMIN_API_KEY",
        load_route="/load_lora_adapter",
        unload_route="/unload_lora_adapter",
        generate_route="/generate",
        # SGLang loads no adapter without this key, so the shell is told to stop if it is not set.
        launch_variables=("SGLANG_ADMIN_API_KEY=${SGLANG_ADMIN_API_KEY:?}",),
        launch_options="--lora-target-modules all --lora-backend triton --lora-strict-loading",
        context_option="--context-length",
        logprobs_option=None,
        request_body=_sglang_request_body,
        parse_reply=_parse_sglang_reply,
        scoring_body=_sglang_scoring_body,
        parse_scores=_parse_sglang_scores,
        detokenized_field="text",
    ),
}
