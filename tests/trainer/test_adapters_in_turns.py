"""Several adapters on one base, through `LoraTrainer`, on both engines and on two ranks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lora_bridge import LoraSpec, LoraTrainer, UserError
from lora_bridge.distributed import World
from lora_bridge.engines.protocol import ModelSource
from lora_bridge.rehearsal.oracle import Oracle
from tests.support.ranks import HAS_BRIDGE, MEGATRON, TRANSFORMERS, Ranks
from tests.tiny_models import ragged_samples, relative_error, worst_error
from tests.trainer.runs import save_model

two_ranks = Ranks(2, prepare=MEGATRON if HAS_BRIDGE else TRANSFORMERS)

OVERLAP = {"megatron.overlap_grad_reduce": True, "megatron.overlap_param_gather": True}
SEQUENTIAL_EXPERTS = {"megatron.provider": {"moe_grouped_gemm": False}}
LAYOUTS = {
    "transformers-dp2": ("gpt_oss", {"engine": "transformers", "train.recompute": True}),
    "tp2-ep2": ("gpt_oss", {"engine": "megatron", "parallel.tp": 2, "parallel.ep": 2}),
    "pp2-sequential": (
        "qwen3_moe",
        {"engine": "megatron", "parallel.pp": 2, "train.recompute": True} | SEQUENTIAL_EXPERTS,
    ),
    "dp2-overlap": ("qwen3_moe", {"engine": "megatron"} | OVERLAP),
}
# They share v_proj and the experts' down_proj, at other ranks. Each has layers that the other leaves alone, and the
# second has nothing in the first pipeline stage's attention.
FIRST = {"rank": 3, "alpha": 6, "targets": ["attention", "experts.down_proj"]}
SECOND = {
    "rank": 2,
    "alpha": 5,
    "targets": ["layers.1.self_attn.v_proj", "experts", "router"],
    "experts": "shared_outer",
}
# Adam divides by the gradient's size, so with its usual epsilon it turns rounding noise into whole steps.
RECIPE = """
model: {path: model, dtype: float32}
train: {micro_batch_size: 2, lr: 1e-2, eps: 1e-4, weight_decay: 0.1, max_grad_norm: 0.5}
rollout: {max_new_tokens: 4}
"""


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    files = {}
    for family in ("gpt_oss", "qwen3_moe"):
        files[family] = tmp_path_factory.mktemp(family) / "recipe.yaml"
        files[family].write_text(RECIPE)
        save_model(files[family].parent / "model", family)
    return files


def open_trainer(recipe, overrides, lora):
    return LoraTrainer(recipe, overrides | {f"lora.{key}": value for key, value in lora.items()})


def turns(trainer, adapter, data_seed, seen):
    """Trains three steps, and pauses after every call, so also while gradients are pending."""
    for step in range(3):
        (generations,) = trainer.sample([[5, 6, 7 + step]], adapter=adapter, n=2)
        seen += [generation.logprobs for generation in generations]
        yield
        for samples in ([generation.sample for generation in generations], ragged_samples(3, data_seed + step)):
            seen.append(torch.tensor(trainer.forward_backward(samples, adapter=adapter).loss))
            yield
        seen.append(torch.tensor(trainer.optim_step(adapter=adapter)))
        yield


def check_turns_equal_separate_runs(recipe, overrides):
    first, second = FIRST | {"dropout": 0.2}, SECOND | {"dropout": 0.1}
    seen = {"default": [], "second": []}
    with open_trainer(recipe, overrides, first) as trainer:
        first_turns = turns(trainer, "default", 10, seen["default"])
        next(first_turns), next(first_turns)  # The second adapter arrives while the first has pending gradients.
        trainer.add_adapter("second", LoraSpec(**second))
        for _ in turns(trainer, "second", 20, seen["second"]):
            next(first_turns, None)
        together = {name: trainer.get_weights(adapter=name) for name in trainer.adapters}

    for name, lora, data_seed in (("default", first, 10), ("second", second, 20)):
        expected = []
        with open_trainer(recipe, overrides, lora) as trainer:
            list(turns(trainer, "default", data_seed, expected))
            assert worst_error(together[name], trainer.get_weights()) == 0
        torch.testing.assert_close(seen[name], expected, rtol=0, atol=0)


def preference_loss(index, logprobs):
    chosen, rejected = logprobs
    margin = 0.1 * (index + 1) * (chosen.sum() - rejected.sum())
    return -F.logsigmoid(margin), {"margin": margin, "pairs": 1}


def check_against_merged_weights(recipe, overrides):
    """Two calls a step, one of them on pairs, against stock transformers with W + s·B·A under torch's AdamW."""
    with open_trainer(recipe, overrides, FIRST) as trainer:
        trainer.add_adapter("second", LoraSpec(**SECOND))
        weights = trainer.get_weights(adapter="second")
        oracle = Oracle(
            ModelSource(str(recipe.parent / "model"), torch.float32), [f.projection for f in weights.values()]
        )
        factors = [x.requires_grad_() for each in weights.values() for x in (each.a, each.b)]
        optimizer = torch.optim.AdamW(factors, lr=1e-2, eps=1e-4, weight_decay=0.1)

        def expected(sample, weights=weights):
            return oracle.logprobs(sample, weights, 1.0)

        for step in range(3):
            singles, paired = ragged_samples(3, step), ragged_samples(6, 10 + step)
            pairs = list(zip(paired[::2], paired[1::2], strict=True))
            plain = trainer.forward_backward(singles, adapter="second")
            trainer.forward_backward(singles)
            preference = trainer.forward_backward(pairs, preference_loss, adapter="second")
            # Between the backward pass and the step, where an overlapped gather of the parameters could be used up.
            for adapter, values in (("second", weights), (None, {})):
                (score,) = trainer.forward(singles[:1], adapter=adapter)
                assert relative_error(score.logprobs, expected(singles[0], values).detach()) < 1e-5
            norm = trainer.optim_step(adapter="second")

            plain_loss = -torch.cat([expected(sample) for sample in singles]).mean()
            terms = [preference_loss(index, list(map(expected, pair))) for index, pair in enumerate(pairs)]
            pair_loss = sum(term for term, _ in terms)
            optimizer.zero_grad()
            (plain_loss + pair_loss).backward()
            assert norm == pytest.approx(torch.nn.utils.clip_grad_norm_(factors, 0.5).item(), rel=1e-4)
            optimizer.step()
            assert (plain.loss, preference.loss) == pytest.approx((plain_loss.item(), pair_loss.item()), rel=1e-5)
            margin = sum(metrics["margin"].item() for _, metrics in terms)
            assert preference.metrics == pytest.approx({"margin": margin, "pairs": 3}, rel=1e-4)
            assert [len(score.logprobs) for score in preference.scores] == [s.num_supervised for s in paired]

            # Before sampling, which gathers the updated parameters by another way.
            (score,) = trainer.forward(singles[:1], adapter="second")
            assert relative_error(score.logprobs, expected(singles[0]).detach()) < 1e-5
            for adapter, values in (("second", weights), (None, {})):
                ((generation,),) = trainer.sample([[5, 6, 7]], adapter=adapter)
                assert relative_error(generation.logprobs, expected(generation.sample, values).detach()) < 1e-5
        with torch.no_grad():
            assert worst_error(trainer.get_weights(adapter="second"), weights) < 1e-4


CHECKS = [check_turns_equal_separate_runs, check_against_merged_weights]


@pytest.mark.parametrize("check", CHECKS)
def test_in_one_process(check, recipes):
    check(recipes["gpt_oss"], {"engine": "transformers"})


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_on_two_ranks(layout, check, recipes):
    family, overrides = LAYOUTS[layout]
    if overrides["engine"] == "megatron" and not HAS_BRIDGE:
        pytest.skip("needs Megatron-Bridge")
    two_ranks.run(check, recipes[family], overrides)


@two_ranks
def test_ranks_that_pass_different_data_are_refused(recipes):
    with open_trainer(recipes["qwen3_moe"], {"engine": "transformers"}, FIRST) as trainer:
        with pytest.raises(UserError, match="whole batch on every rank"):
            trainer.forward_backward(ragged_samples(2, seed=World.current().rank))
        with pytest.raises(UserError, match="whole batch on every rank"):
            trainer.sample([np.array([5, 6 + World.current().rank])])


@pytest.mark.skipif(not HAS_BRIDGE, reason="needs Megatron-Bridge")
@two_ranks
def test_a_megatron_trainer_whose_layout_was_replaced_says_so(recipes):
    earlier, _later = (open_trainer(recipes["qwen3_moe"], {"engine": "megatron"}, FIRST) for _ in range(2))
    with pytest.raises(UserError, match="one trainer at a time"):
        earlier.forward(ragged_samples(1))
