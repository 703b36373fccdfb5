"""Every recipe key of the release keeps its default and takes another value, in a file and as an override."""

import json

import pytest
import yaml

from tests.released.runs import flatten, shown_recipe

REQUIRED = {"output_dir": "/runs/mine", "model.path": "org/model", "data.path": "org/rows"}
# Each key has its default, and then other values that it takes.
KEYS = {
    "task": ("sft", "grpo"),
    "engine": ("auto", "transformers", "megatron"),
    "model.dtype": ("bfloat16", "float32"),
    "model.revision": (None, "v2"),
    "model.trust_remote_code": (False, True),
    "model.keep_packed": (True, False),
    "lora.rank": (32, 8),
    "lora.alpha": (32.0, 4.5),
    "lora.dropout": (0.0, 0.1),
    "lora.targets": (["all-linear"], ["attention", "experts", "mlp", "router"]),
    "lora.exclude": ([], ["layers.0.*"]),
    "lora.experts": ("per_expert", "shared", "shared_outer"),
    "lora.expert_rank": (None, 4, "top_k"),
    "lora.rslora": (False, True),
    "lora.b_lr_ratio": (1.0, 16.0),
    "lora.backend": ("auto", "torch", "triton", "te", "loop"),
    "lora.init_from": (None, "org/adapter"),
    "data.subset": (None, "main"),
    "data.split": ("train", "validation"),
    "data.eval_path": (None, "org/other-rows"),
    "data.eval_split": (None, "test"),
    "data.eval_rows": (None, 20),
    "data.columns.messages": (None, "turns"),
    "data.columns.prompt": (None, "question"),
    "data.columns.completion": (None, "solution"),
    "data.columns.text": (None, "body"),
    "data.columns.label": (None, "answer"),
    "data.system_prompt": (None, "Be brief."),
    "data.chat_template": (None, "/templates/chat.jinja"),
    "data.template_args": ({}, {"enable_thinking": False}),
    "data.max_length": (2048, 512),
    "data.too_long": ("skip", "truncate", "error"),
    "data.shuffle": (True, False),
    "train.steps": (100, 7),
    "train.batch_size": (32, 4),
    "train.micro_batch_size": (1, 2),
    "train.lr": (1e-4, 0.003),
    "train.schedule": ("constant", "linear", "cosine"),
    "train.warmup_steps": (0, 3),
    "train.min_lr": (0.0, 1.5e-5),
    "train.betas": ([0.9, 0.999], [0.8, 0.95]),
    "train.eps": (1e-8, 0.001),
    "train.weight_decay": (0.0, 0.1),
    "train.max_grad_norm": (1.0, 0.5, None),
    "train.recompute": (False, True, "selective"),
    "train.seed": (0, 5),
    "train.eval_every": (None, 10),
    "train.require_gpu": (False, True),
    "train.save_every": (50, 5),
    "train.keep_checkpoints": (2, 4),
    "train.max_skipped_steps": (5, 1),
    "parallel.tp": (1, 2),
    "parallel.pp": (1, 2),
    "parallel.cp": (1, 2),
    "parallel.ep": (1, 2),
    "parallel.etp": (1, 2),
    "parallel.vpp": (1, 2),
    "parallel.sequence_parallel": (True, False),
    "megatron.distributed_optimizer": (True, False),
    "megatron.overlap_grad_reduce": (False, True),
    "megatron.overlap_param_gather": (False, True),
    "megatron.provider": ({}, {"moe_router_dtype": "fp64"}),
    "grpo.group_size": (8, 4),
    "grpo.reward": ("math", "gsm8k", {"math": 1.0, "format": 0.1}),
    "grpo.reward_timeout": (30.0, 5.0),
    "grpo.loss": ("dapo", "grpo", "dr_grpo", "gspo"),
    "grpo.clip_low": (None, 0.1),
    "grpo.clip_high": (None, 0.3),
    "grpo.kl_coef": (0.0, 0.04),
    "grpo.updates_per_rollout": (1, 4),
    "grpo.mini_batches": (None, 2),
    "grpo.importance_cap": (2.0, 3.0, None),
    "grpo.mask_truncated": (False, True),
    "grpo.routing_replay": (False, True),
    "grpo.max_logprob_gap": (0.05, 0.2),
    "rollout.backend": ("local", "vllm", "sglang"),
    "rollout.url": (None, "http://localhost:8000"),
    "rollout.max_new_tokens": (1024, 64),
    "rollout.temperature": (1.0, 0.7),
    "rollout.batch_size": (256, 16),
    "rollout.timeout": (1200.0, 60.0),
    "rollout.retries": (3, 0),
    "rollout.adapter_dir": (None, "/shared/adapters"),
    "log.tensorboard": (False, True),
    "log.wandb_project": (None, "mine"),
    "log.sample_answer": (False, True),
}


def write_recipe(path, values):
    nested = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
        section[name] = value
    path.write_text(yaml.safe_dump(nested))
    return path


def test_every_key_keeps_its_default(tmp_path):
    shown = shown_recipe(write_recipe(tmp_path / "mine.yaml", REQUIRED))
    expected = REQUIRED | {key: default for key, (default, *_) in KEYS.items()}
    assert {key: shown[key] for key in expected} == expected


@pytest.mark.parametrize("key", KEYS)
def test_a_key_takes_its_other_values(key, tmp_path):
    plain = write_recipe(tmp_path / "plain.yaml", REQUIRED)
    for value in KEYS[key][1:]:
        in_file = shown_recipe(write_recipe(tmp_path / "mine.yaml", REQUIRED | {key: value}))
        assert in_file.items() >= flatten({key: value}).items()
        assert shown_recipe(plain, f"{key}={value if isinstance(value, str) else json.dumps(value)}") == in_file


def test_a_recipe_extends_another_and_is_named_after_its_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("format_version: 1\nextends: granite-moe-cpu\ntrain: {steps: 3}\n")
    changed = {"train.steps": 3, "output_dir": str(tmp_path / "runs" / "mine")}
    assert shown_recipe("mine.yaml") == shown_recipe("granite-moe-cpu") | changed
