"""What an update may and may not depend on, and what it costs."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from lora_bridge.data.sample import Sample
from lora_bridge.engines.huggingface.packing import pack_samples
from lora_bridge.engines.protocol import Scoring
from tests.engines.tiny_engines import adapted, full_logits, tiny_engine
from tests.tasks.grpo.steps import TEMPERATURE, Recorder, fixed_groups, learn
from tests.tiny_models import plain_logprobs, relative_error, tiny_model, worst_error


def gradients_of(groups, micro_batch_size=4, **grpo):
    engine = Recorder(tiny_engine("gpt_oss", micro_batch_size=micro_batch_size))
    return learn(engine, groups, **grpo), engine.gradients[0]


@pytest.fixture(scope="module")
def groups():
    return fixed_groups(tiny_engine("gpt_oss"))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_a_shared_prompt_gives_what_whole_sequences_give(family, recompute, groups):
    samples = [episode.sample for group in groups for episode in group]
    longest = max(samples, key=lambda sample: sample.num_supervised)
    for end in (-1, -3, -8):  # completions that stop early, or go another way from there
        changed = np.concatenate([longest.token_ids[:end], longest.token_ids[end:] // 2])
        samples += [Sample(longest.token_ids[:end], longest.supervised[:end]), Sample(changed, longest.supervised)]
    distinct_starts = {sample.token_ids[:end].tobytes() for sample in samples for end in range(1, len(sample))}
    assert len(pack_samples(samples, torch.device("cpu")).token_ids_T) == len(distinct_starts)

    engine = Recorder(tiny_engine(family, micro_batch_size=len(samples), recompute=recompute))
    scores = engine.forward_backward(
        samples, lambda index, logprobs: logprobs.sum() * math.sin(index), Scoring()
    ).scores
    oracle = adapted(tiny_model(family))
    for index, (sample, score) in enumerate(zip(samples, scores, strict=True)):
        logprobs = plain_logprobs(oracle, sample)
        torch.testing.assert_close(score.logprobs, logprobs.detach(), atol=2e-5, rtol=0)
        (logprobs.sum() * math.sin(index)).backward()
    for name, parameter in engine.model.named_parameters():
        if parameter.requires_grad:
            assert relative_error(parameter.grad, oracle.get_parameter(name).grad) < 1e-4


@pytest.mark.parametrize("form", ["grpo", "dapo", "dr_grpo", "gspo"])
def test_the_micro_batch_size_changes_nothing(form, groups):
    (metrics, gradients), (other_metrics, others) = (gradients_of(groups, n, loss=form, kl_coef=0.1) for n in (1, 5))
    assert worst_error(gradients, others) < 1e-4
    assert metrics == pytest.approx(other_metrics, rel=1e-4)


@pytest.mark.parametrize("form", ["grpo", "dapo", "dr_grpo"])
def test_masked_completions_do_not_dilute_the_loss(form, groups):
    more = [[*group, replace(groups[0][1], advantage=5.0, is_masked=True)] for group in groups]
    (metrics, gradients), (other_metrics, others) = (gradients_of(g, loss=form, kl_coef=0.1) for g in (groups, more))
    assert worst_error(gradients, others) < 1e-5
    assert (other_metrics["loss"], other_metrics["tokens"]) == pytest.approx((metrics["loss"], metrics["tokens"]))


@pytest.mark.parametrize(("change", "kl_coef"), [({"is_masked": True}, 0.1), ({"advantage": 0.0}, 0.0)])
def test_a_step_with_nothing_to_learn_changes_nothing(change, kl_coef, groups):
    engine = Recorder(tiny_engine("gpt_oss", weight_decay=0.1))
    learn(engine, groups)  # gives the optimizer momentum
    before = engine.weights()
    metrics = learn(engine, [[replace(episode, **change) for episode in group] for group in groups], kl_coef=kl_coef)
    assert all(map(math.isfinite, metrics.values()))
    assert metrics["loss"] == metrics["grad_norm"] == 0
    assert metrics["logprob_gap"] > 0
    assert worst_error(engine.weights(), before) == 0
    assert len(engine.samples) == engine.optimizer_state().num_updates == 1


@pytest.mark.parametrize(("kl_coef", "num_groups"), [(0.0, 3), (0.1, 4)])
def test_flat_groups_and_repeated_completions_cost_no_backward_pass(kl_coef, num_groups, groups):
    engine = Recorder(tiny_engine("gpt_oss"))
    learn(engine, groups, kl_coef=kl_coef)
    assert len(engine.samples[0]) == 3 * num_groups


@pytest.mark.parametrize("grpo", [{}, {"kl_coef": 0.1}, {"kl_coef": 0.1, "updates_per_rollout": 2}])
def test_metrics_describe_the_policy_that_sampled(grpo, groups):
    metrics = learn(tiny_engine("gpt_oss"), groups, **grpo)
    watched = [episode for group in groups for episode in (group if grpo else group[:1])]
    with torch.no_grad():
        policy, base = (
            (torch.cat([full_logits(model, episode.sample) for episode in watched]) / TEMPERATURE).log_softmax(1)
            for model in (adapted(tiny_model("gpt_oss")), tiny_model("gpt_oss"))
        )
    tokens = torch.cat([torch.from_numpy(e.sample.token_ids[e.sample.supervised]) for e in watched])[:, None]
    log_ratio = (base - policy).gather(1, tokens)
    assert metrics["kl"] == pytest.approx(float((log_ratio.exp() - log_ratio - 1).mean()), rel=1e-4)
    assert metrics["entropy"] == pytest.approx(float(-(policy.exp() * policy).sum(1).mean()), rel=1e-4)
    if grpo:
        gaps = policy.gather(1, tokens)[:, 0] - torch.cat([episode.sampler_logprobs for episode in watched])
        assert metrics["logprob_gap"] == pytest.approx(float(gaps.abs().mean()), rel=1e-4)


def test_a_gradient_that_is_not_finite_is_reported_and_not_applied(groups):
    engine = tiny_engine("gpt_oss")
    before = engine.weights()
    poisoned = [[replace(groups[0][0], advantage=math.inf), *groups[0][1:]], *groups[1:]]
    assert not math.isfinite(learn(engine, poisoned, updates_per_rollout=2)["grad_norm"])
    assert worst_error(engine.weights(), before) == 0


def test_a_step_that_has_changed_the_adapter_does_not_pass_for_skipped(groups, capsys):
    engine = tiny_engine("gpt_oss")
    poisoned = [*groups[:-1], [replace(episode, advantage=math.inf) for episode in groups[-1]]]
    assert math.isfinite(learn(engine, poisoned, updates_per_rollout=2)["grad_norm"])
    assert engine.optimizer_state().num_updates == 1
    assert "update 2 is not finite" in capsys.readouterr().out
