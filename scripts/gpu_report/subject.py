"""What the report measures: a random gpt-oss-20b with MXFP4 experts on a GPU, or else a miniature of it."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from lora_bridge.planning.known_models import known_config
from lora_bridge.rehearsal.miniature import byte_tokenizer
from scripts.benchmark.measure import Options
from scripts.benchmark.models import GPT_OSS, random_model
from scripts.gpu_report.report import ROOT, whole_lines

_MINIATURE = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_local_experts": 8,
    "sliding_window": 8,
    "vocab_size": 384,
}
_SHARD_BYTES = 2**31


@dataclass(frozen=True)
class Subject:
    device: torch.device
    scratch: Path

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def size(self, real: int, miniature: int) -> int:
        return real if self.on_gpu else miniature

    def model(self, num_layers: int = 24, *, packed: bool = True) -> Any:
        num_layers = self.size(num_layers, 2)
        changes = {"num_hidden_layers": num_layers, "layer_types": known_config(GPT_OSS).layer_types[:num_layers]}  # type: ignore[union-attr]
        changes |= {"eos_token_id": byte_tokenizer().eos_token_id, **({} if self.on_gpu else _MINIATURE)}
        options = Options(self.device, torch.bfloat16, repeats=1, random_weights=True)
        return random_model(GPT_OSS, options, packed=packed, **changes)

    def write_checkpoint(self, name: str, num_layers: int = 24, *, packed: bool = True) -> Path:
        """Saves the model in the format of the real checkpoint, with a tokenizer of bytes."""
        folder, model = self.scratch / name, self.model(num_layers, packed=packed)
        if not packed:
            del model.config.quantization_config
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        shards: list[dict[str, torch.Tensor]] = [{}]
        for key, value in model.state_dict().items():
            if sum(tensor.nbytes for tensor in shards[-1].values()) > _SHARD_BYTES:
                shards.append({})
            shards[-1][key.replace(".blocks_EOG16", "_blocks").replace(".scales_EOG", "_scales")] = value
        names = [f"model-{index:05}-of-{len(shards):05}.safetensors" for index in range(1, len(shards) + 1)]
        for file_name, shard in zip(names, shards, strict=True):
            save_file(shard, folder / file_name, {"format": "pt"})
        weight_map = {key: file_name for file_name, shard in zip(names, shards, strict=True) for key in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        return folder

    def write_rows(self, name: str, lengths: dict[str, int]) -> Path:
        """Saves 64 rows whose columns are random letters, of these lengths in tokens."""
        random, path = np.random.default_rng(0), self.scratch / name
        rows = (
            {key: bytes(random.integers(97, 123, n).tolist()).decode() for key, n in lengths.items()} for _ in range(64)
        )
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def train(self, name: str, recipe: str, *overrides: str, script: str = "scripts/train_lora.py") -> Iterator[dict]:
        """Runs a shipped recipe under torchrun, without held-out rows, and yields each step's metrics as they come."""
        folder = self.scratch / name
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", script, "--recipe", recipe]
        settings = [f"output_dir={folder}", "data.eval_rows=null", f"train.require_gpu={str(self.on_gpu).lower()}"]
        if self.on_gpu:
            torch.cuda.empty_cache()
        num_seen, is_running = 0, True
        with subprocess.Popen([*command, *settings, *overrides], cwd=ROOT) as process:
            while is_running:
                time.sleep(0.2)
                is_running = process.poll() is None
                for line in whole_lines(folder / "metrics.jsonl")[num_seen:]:
                    num_seen += 1
                    yield json.loads(line)
        if process.returncode:
            raise SystemExit(f"{recipe} ended with status {process.returncode}.")
