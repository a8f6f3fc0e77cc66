import dataclasses

import pytest

import grpo.trainer
from tests.parity.cases import ARCHITECTURES, CASES
from tests.parity.harness import TOLERANCE, compare


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_updates_and_metrics_match_trl(case, architecture, model_folder, tmp_path):
    result = compare(case, model_folder(architecture), tmp_path)
    assert result.update_error <= TOLERANCE
    assert result.metric_error <= TOLERANCE, result.worst_metric
    for name in case.active:
        assert any(step[name] > 0 for step in result.history), name


def population_std(right):
    return lambda rewards, scale: right(rewards, scale) * (rewards.shape[1] / (rewards.shape[1] - 1)) ** 0.5


def one_token_too_many(right):
    return lambda groups, config: right(groups, config) + 1


def no_kl_correction(right):
    def loss(logprobs, batch, config):
        return right(logprobs, batch, dataclasses.replace(config, use_bias_correction_kl=False))

    return loss


@pytest.mark.parametrize(
    ("function", "fault"),
    [("group_advantages", population_std), ("loss_denominator", one_token_too_many), ("grpo_loss", no_kl_correction)],
)
def test_a_planted_fault_is_caught(function, fault, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo.trainer, function, fault(getattr(grpo.trainer, function)))
    assert compare(CASES[0], model_folder(), tmp_path).update_error > 10 * TOLERANCE
