"""The transformers copy that the Megatron engine samples from keeps MXFP4 experts packed, and is sized so."""

import pytest
import torch

from lora_bridge import LoraTrainer
from lora_bridge.distributed import ALONE
from lora_bridge.engines.huggingface.loading import load_skeleton, loaded_bytes
from lora_bridge.engines.megatron import sampling
from lora_bridge.engines.megatron.settings import MegatronSettings
from lora_bridge.engines.protocol import EngineSettings, ModelSource
from lora_bridge.planning.estimate import Estimator
from lora_bridge.planning.known_models import known_config
from lora_bridge.recipe import load_recipe
from lora_bridge.recipe.workload import Workload
from lora_bridge.rehearsal.miniature import byte_tokenizer
from tests.models.test_mxfp4 import write_checkpoint
from tests.support.ranks import HAS_BRIDGE, MEGATRON, Ranks

two_ranks = Ranks(2, prepare=MEGATRON)


@pytest.mark.parametrize(("keep_packed", "gigabytes"), [(True, 14), (False, 42)])
def test_the_engine_and_planning_agree_on_the_size_of_gpt_oss_20b(keep_packed, gigabytes, tmp_path, monkeypatch):
    config = known_config("openai/gpt-oss-20b")
    config.save_pretrained(tmp_path)
    source = ModelSource(str(tmp_path), torch.bfloat16, keep_packed=keep_packed)
    copy = sampling.SamplingCopy(source, EngineSettings(), torch.device("cuda"), ALONE)
    monkeypatch.setattr(sampling, "_free_bytes", lambda _: (gigabytes + 1) * 1e9)
    assert copy.unsupported_reason() is None
    monkeypatch.setattr(sampling, "_free_bytes", lambda _: 10e9)
    assert f"{gigabytes} GB, where 10 GB are free" in copy.unsupported_reason()

    recipe = load_recipe("gpt-oss-20b", [f"model.keep_packed={keep_packed}"])
    local, served = (
        Estimator(recipe, config).estimate(recipe, Workload(rollout_backend=at), MegatronSettings(ep=2), 2).weights
        for at in ("local", "vllm")
    )
    assert round((local - served) / 1e9) == gigabytes


def sample_and_replay(recipe):
    with LoraTrainer(recipe) as trainer:
        for _ in range(3):
            generations = [g for group in trainer.sample(["Hi", "Hello"], n=2, record_routes=True) for g in group]
            result = trainer.forward_backward([generation.sample for generation in generations])
            trainer.optim_step()
            for generation, score in zip(generations, result.scores, strict=True):
                assert generation.sample.routes.shape == (len(generation.sample) - 1, 2, 2)
                torch.testing.assert_close(generation.logprobs, score.logprobs, atol=1e-4, rtol=0)
        model = trainer._engine._copy._engine.model
    return sum(x.nbytes for name, x in model.state_dict().items() if ".adapter." not in name)


@pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
def test_a_packed_copy_samples_the_trainers_policy_and_its_routes_replay(tmp_path):
    byte_tokenizer().save_pretrained(write_checkpoint(tmp_path))
    (tmp_path / "recipe.yaml").write_text(
        f"model: {{path: {tmp_path}, dtype: float32}}\n"
        "parallel: {ep: 2}\nlora: {rank: 3}\ntrain: {lr: 1e-2}\nrollout: {max_new_tokens: 7}\n"
    )
    skeleton = load_skeleton(source := ModelSource(str(tmp_path), torch.float32))
    assert two_ranks.run(sample_and_replay, tmp_path / "recipe.yaml") == [loaded_bytes(skeleton, source)] * 2
