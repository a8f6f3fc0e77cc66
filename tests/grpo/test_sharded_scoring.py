"""Scoring with one call of the model, against its plain twin."""

from functools import partial

import pytest

from grpo.model.sharded.policy import flat_score, padded_score
from grpo_kernels.score import plain_score
from tests import tiny
from tests.kernels.test_twins import OPENING, TREES, tokens_read, value_and_gradient

SCORERS = {
    "flat": flat_score,
    "padded": partial(padded_score, usual_head=True),
    "any head": partial(padded_score, usual_head=False),
}


@pytest.mark.parametrize(
    ("scorer", "architecture"),
    [("flat", "llama"), ("flat", "qwen3"), ("padded", "qwen3_5"), ("padded", "gemma2"), ("any head", "mamba")],
)
def test_one_pass_equals_row_by_row(scorer, architecture, model_folder):
    model = tiny.load(model_folder(architecture))
    for name, rows in TREES.items():
        found, expected = (value_and_gradient(own, model, *rows) for own in (SCORERS[scorer], plain_score))
        assert max(map(tiny.relative_error, found, expected)) < 2e-5, name


def test_a_flat_pass_reads_each_prompt_and_each_distinct_completion_once(model_folder):
    model, completions = tiny.load(model_folder()), [[5, 6, 2], [7, 8, 2], [5, 6, 2]]
    assert tokens_read(model, lambda: flat_score(model, [OPENING] * 3, completions, 1.0)) == [(1, len(OPENING) + 4)]
