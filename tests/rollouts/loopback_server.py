"""A server with vLLM's or SGLang's routes that merges the adapter file that it is sent, and samples from the result.

It uses nothing of lora_bridge. Like a prefix cache, it keeps for ever whatever it first saw under a name.
"""

import copy
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file

# What a model's generation config would make a server do, unless the request says otherwise.
DEFAULT_TOP_K = 5
DEFAULT_PENALTY = 1.5


@torch.no_grad()
def merged(base, folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    tensors, model = load_file(folder / "adapter_model.safetensors"), copy.deepcopy(base)
    for key in (key for key in tensors if ".lora_A" in key):
        name = key.removeprefix("base_model.model.").partition(".lora_A")[0]
        delta = config["lora_alpha"] / config["r"] * tensors[key.replace("lora_A", "lora_B")] @ tensors[key]
        if one_expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj", name):
            experts, index, part = model.get_submodule(one_expert[1]), int(one_expert[2]), one_expert[3]
            gate, up = experts.gate_up_proj[index].chunk(2)
            {"gate": gate, "up": up, "down": experts.down_proj[index]}[part].add_(delta)
        elif delta.dim() == 3:
            if base.config.model_type == "gpt_oss":  # sent as [gate; up], held interleaved and transposed
                delta = (torch.stack(delta.chunk(2, 1), 2).flatten(1, 2) if "gate_up" in name else delta).mT
            model.get_parameter(name).add_(delta)
        else:
            model.get_parameter(f"{name}.weight").add_(delta)
    return model


@torch.no_grad()
def generate(model, prompt, limit, seed, settings, raw_logprobs=False):
    generator, tokens, logprobs = torch.Generator().manual_seed(seed), [], []
    while len(tokens) < limit:
        raw = model(input_ids=torch.tensor([prompt + tokens])).logits[0, -1]
        counts = torch.tensor(tokens, dtype=torch.long).bincount(minlength=len(raw))
        logits = raw - settings.get("presence_penalty", DEFAULT_PENALTY) * counts.sign()
        logits -= settings.get("frequency_penalty", DEFAULT_PENALTY) * counts
        logits /= settings["temperature"] or 1
        if allowed := settings.get("allowed_token_ids"):
            logits[~torch.isin(torch.arange(len(logits)), torch.tensor(allowed))] = -torch.inf
        if (top_k := settings.get("top_k", DEFAULT_TOP_K)) > 0:
            logits[logits < logits.topk(top_k).values[-1]] = -torch.inf
        token = logits.softmax(0).multinomial(1, generator=generator) if settings["temperature"] else logits.argmax()
        tokens.append(int(token))
        logprobs.append(float((raw if raw_logprobs else logits).log_softmax(0)[tokens[-1]]))
        if tokens[-1] in settings["stop_token_ids"]:
            return tokens, logprobs, "stop"
    return tokens, logprobs, "length"


@torch.no_grad()
def prompt_logprobs(model, prompt):
    """Nothing predicts the first token."""
    logprobs = model(input_ids=torch.tensor([prompt])).logits[0].log_softmax(1)
    return [None, *(float(row[token]) for row, token in zip(logprobs, prompt[1:], strict=False))]


class LoopbackServer(ThreadingHTTPServer):
    """`faults[route]` lists what to do to that route's next requests: each a function of the right reply."""

    request_queue_size = 64

    def __init__(self, backend, base, key=None, admin_key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.backend, self.base, self.key, self.admin_key = backend, base, key, admin_key
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.loaded, self.models, self.faults, self.routes = set(), {}, {}, []
        self.ignores_adapters, self.num_active, self.most_active = False, 0, 0
        self.seconds_per_byte = 0
        self.tokenizer = None
        self.context_length, self.raw_logprobs = 4096, False
        self.model_lock, self.count_lock = threading.Lock(), threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        """Closes the port and, like vLLM after SIGTERM, leaves the open requests as they are."""
        self.shutdown()
        super().server_close()

    def handle_error(self, request, address):
        pass  # a client that has timed out is gone by the time of the reply

    def reply(self, route, body):
        prefix = "/v1" if self.backend == "vllm" else ""
        if route == "/v1/models":
            base = {"id": "base", "max_model_len": self.context_length}
            return 200, {"object": "list", "data": [base, *({"id": name} for name in self.loaded)]}
        if route == f"{prefix}/load_lora_adapter":
            if (name := body["lora_name"]) in self.loaded:
                return 400, {"error": "already loaded"}
            self.models.setdefault(name, merged(self.base, Path(body["lora_path"])))
            self.loaded.add(name)
            return 200, "Success"
        if route == f"{prefix}/unload_lora_adapter" and body["lora_name"] in self.loaded:
            self.loaded.remove(body["lora_name"])
            return 200, "Success"
        if route == "/detokenize" and self.tokenizer:
            skips = self.backend == "sglang" and body.get("skip_special_tokens", True)
            text = self.tokenizer.decode(body["tokens"], skip_special_tokens=skips)
            return 200, {"prompt" if self.backend == "vllm" else "text": text}
        if (route, self.backend) == ("/v1/completions", "vllm") and body.get("prompt_logprobs") is not None:
            scored = list(zip(prompt_logprobs(self._model(body["model"]), body["prompt"]), body["prompt"], strict=True))
            entries = [None, *({token: {"logprob": logprob}} for logprob, token in scored[1:])]
            return 200, {"choices": [{"text": "", "finish_reason": "length", "prompt_logprobs": entries}]}
        if (route, self.backend) == ("/generate", "sglang") and "logprob_start_len" in body:
            start, tokens = body["logprob_start_len"], body["input_ids"]
            logprobs = [None, *prompt_logprobs(self.base, tokens)[start + 1 :]]
            entries = [[logprob, token, None] for logprob, token in zip(logprobs, tokens[start:], strict=True)]
            return 200, {"text": "", "meta_info": {"input_token_logprobs": entries}}
        if (route, self.backend) == ("/v1/completions", "vllm") and body["model"] in ("base", *self.loaded):
            model = self._model(body["model"])
            limit = min(body["max_tokens"], self.context_length - len(body["prompt"]))
            tokens, logprobs, reason = generate(model, body["prompt"], limit, body["seed"], body, self.raw_logprobs)
            choice = {"text": "", "finish_reason": reason, "token_ids": tokens if body["return_token_ids"] else None}
            choice["logprobs"] = None if body["logprobs"] is None else {"token_logprobs": logprobs}
            return 200, {"choices": [choice]}
        if (route, self.backend) == ("/generate", "sglang") and body["lora_path"] in self.loaded:
            model, settings = self._model(body["lora_path"]), body["sampling_params"]
            limit, seed = settings["max_new_tokens"], settings["sampling_seed"]
            tokens, logprobs, reason = generate(model, body["input_ids"], limit, seed, settings)
            entries = [[logprob, token, None] for logprob, token in zip(logprobs, tokens, strict=True)]
            info = {"finish_reason": {"type": reason}, "output_token_logprobs": entries * body["return_logprob"]}
            return 200, {"text": "", "output_ids": tokens, "meta_info": info}
        return 404, {"detail": "Not Found"}

    def _model(self, name):
        return self.base if self.ignores_adapters or name == "base" else self.models[name]


def late(reply):
    time.sleep(1)
    return reply


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with server.count_lock:
            server.routes.append(self.path)
            server.num_active += self.command == "POST"
            server.most_active = max(server.most_active, server.num_active)
            fault = server.faults[self.path].pop(0) if server.faults.get(self.path) else lambda reply: reply
        with server.model_lock:
            key = server.admin_key if server.admin_key and "lora_adapter" in self.path else server.key
            is_allowed = key is None or self.headers["Authorization"] == f"Bearer {key}"
            reply = server.reply(self.path, body) if is_allowed else (401, {"error": "Unauthorized"})
        with server.count_lock:
            server.num_active -= self.command == "POST"
        status, content, *headers = fault(reply)
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        for piece in [bytes([byte]) for byte in data] if server.seconds_per_byte else [data]:
            time.sleep(server.seconds_per_byte)
            self.wfile.write(piece)

    do_GET = do_POST

    def log_message(self, *_):
        pass
