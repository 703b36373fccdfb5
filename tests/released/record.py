"""Writes fixtures/ with the code of this checkout, which must be the release. README.md says how to run it."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lora_bridge import LoraSpec, inject, save_adapter
from tests.released import runs
from tests.support.ranks import Ranks, stop_servers

# Recipes and checkpoints record absolute paths, so the files are made under one that says nothing of the machine.
STAGING = Path("/tmp/example")

SIZES = {
    "vocab_size": 260,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 1,
    "pad_token_id": None,
}
FAMILY_SIZES = {
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 32, "sliding_window": 5},
    "qwen3_moe": {"num_experts": 4, "intermediate_size": 24, "moe_intermediate_size": 20, "norm_topk_prob": True},
}
SPECS = {
    "gpt_oss": LoraSpec(
        rank=3,
        alpha=5,
        targets=["attention", "experts"],
        exclude=["layers.0.self_attn.*"],
        experts="shared_outer",
        expert_rank=2,
        rslora=True,
    ),
    "qwen3_moe": LoraSpec(rank=3, alpha=5),
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# With AdamW's default eps, a gradient that is only rounding noise would move its parameter by a whole step.
SFT_RECIPE = """\
model: {path: gpt_oss/model, dtype: float32}
lora: {rank: 3, alpha: 6, b_lr_ratio: 2}
data: {path: rows.jsonl, eval_rows: 2}
train:
  steps: 6
  batch_size: 3
  micro_batch_size: 2
  lr: 5e-3
  warmup_steps: 2
  betas: [0.8, 0.95]
  eps: 1e-4
  weight_decay: 0.1
  max_grad_norm: 0.5
  eval_every: 3
"""
GRPO_RECIPE = """\
extends: sft.yaml
task: grpo
train: {batch_size: 2}
grpo: {group_size: 3, reward: "reward.py:spread", kl_coef: 0.1, updates_per_rollout: 2}
rollout: {max_new_tokens: 4, temperature: 0.9}
"""
REWARD = '''\
def spread(completion):
    """Differs between nearly any two answers, so that no group's advantages are all zero."""
    return sum(map(ord, completion)) % 97 / 97
'''


def write_inputs():
    rows = [{"prompt": f"Count to {n}.", "completion": " ".join(map(str, range(1, n + 1)))} for n in range(1, 13)]
    (STAGING / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (STAGING / "sft.yaml").write_text(SFT_RECIPE)
    (STAGING / "grpo.yaml").write_text(GRPO_RECIPE)
    (STAGING / "reward.py").write_text(REWARD)


def byte_tokenizer():
    special = ["<|endoftext|>", "<|im_end|>", "<|im_start|>", "<|unused|>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE)


@torch.no_grad()
def write_family(family):
    """Writes a random model, an adapter for it and its exports. Returns the log-probabilities without and with it."""
    folder = STAGING / family
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILY_SIZES[family]))
    for name, parameter in model.named_parameters():
        parameter.normal_(mean=float("norm" in name), std=1.0 if "embed" in name or "sinks" in name else 0.15)
    model.save_pretrained(folder / "model")
    byte_tokenizer().save_pretrained(folder / "model")

    model = runs.load_base(folder / "model")
    base = runs.logprobs_of(model)
    for name, parameter in inject(model, SPECS[family]).named_parameters():
        if name.endswith("lora_b"):
            parameter.normal_(std=0.05)
    save_adapter(model, folder / "adapter")
    for server in ("vllm", "sglang"):
        assert runs.command("export", folder / "adapter", "--format", server, "--out", folder / server) == 0
    return {"base": base, "adapted": runs.logprobs_of(model)}


def record_curves(scratch, task, engine, family):
    folder = scratch / f"{task}-{engine}-{family}"
    runs.train_from_adapter(STAGING, folder, task, engine, family)
    if task == "grpo" and engine == "transformers":
        require_firm_samples(folder, family)
    return runs.curves_of(folder)


def require_firm_samples(folder, family):
    """Checks that no random draw is so near the edge between two tokens that another CPU's rounding could flip it."""
    for temperature in (0.89998, 0.90002):
        nudged = folder.with_name(f"{folder.name}-{temperature}")
        runs.train_from_adapter(STAGING, nudged, "grpo", "transformers", family, f"rollout.temperature={temperature}")
        assert runs.curves_of(nudged)["reward"] == runs.curves_of(folder)["reward"], "Choose another train.seed."


def record_stored_run(scratch, task):
    """Writes a run that stops early. Returns the curves with which the release continues it."""
    family, folder, steps = runs.STORED_RUNS[task], STAGING / f"{task}-run", f"train.steps={runs.STORED_STEPS}"
    if task == "grpo":
        runs.train_from_adapter(STAGING, folder, task, "transformers", family, steps)
    else:
        runs.train(STAGING / "sft.yaml", folder, "transformers", family, steps)
    continued = scratch / f"{task}-continued"
    runs.resume(STAGING, continued, task, "transformers")
    shutil.copytree(continued / "adapter", STAGING / f"{task}-final-adapter")
    return runs.curves_of(continued)


def record(scratch):
    os.environ["LORA_BRIDGE_CACHE"] = str(scratch / "cache")
    write_inputs()
    results = {"logprobs": {family: write_family(family) for family in runs.FAMILIES}}
    results["uniform_draws"] = torch.empty(8).uniform_(generator=torch.Generator().manual_seed(0)).tolist()
    results["resumed"] = {task: record_stored_run(scratch, task) for task in runs.STORED_RUNS}
    two_ranks = Ranks(2, prepare=runs.WITH_MEGATRON)
    results["resumed"]["megatron"] = two_ranks.run("tests.released.bridge_checks:write_checkpoint", STAGING)[0]
    results["curves"] = {
        f"{task}-{engine}-{family}": record_curves(scratch, task, engine, family)
        for task in ("sft", "grpo")
        for engine in ("transformers", "megatron")
        for family in runs.FAMILIES
    }
    (STAGING / "results.json").write_text(json.dumps(results, indent=1) + "\n")


def main():
    STAGING.mkdir()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            record(Path(scratch))
        # A run's lock file names the machine.
        shutil.copytree(STAGING, runs.FIXTURES, ignore=shutil.ignore_patterns("__pycache__", ".lock"))
    finally:
        stop_servers()
        shutil.rmtree(STAGING)


if __name__ == "__main__":
    main()
