"""Scoring with one call of the model, as a sharded one needs, against its plain twin."""

from functools import partial

import pytest

from grpo_kernels.packed import MAX_ROW, packed_score
from grpo_kernels.score import padded_score, plain_score
from tests import tiny
from tests.kernels.test_twins import OPENING, TREES, tokens_read, value_and_gradient


@pytest.mark.parametrize(("architecture", "usual_head"), [("qwen3_5", True), ("gemma2", True), ("mamba", False)])
def test_padded_rows_equal_row_by_row(architecture, usual_head, model_folder):
    model, padded = tiny.load(model_folder(architecture)), partial(padded_score, usual_head=usual_head)
    for name, rows in TREES.items():
        found, expected = (value_and_gradient(scorer, model, *rows) for scorer in (padded, plain_score))
        assert max(map(tiny.relative_error, found, expected)) < 2e-5, name


def test_long_packed_rows_equal_row_by_row_and_read_each_prompt_and_distinct_completion_once(model_folder):
    model, prompt = tiny.load(model_folder()), OPENING * (MAX_ROW // len(OPENING) + 1)
    rows = [prompt] * 3, [[5, 6, 2], [7, 8, 2], [5, 6, 2]]
    found, expected = (value_and_gradient(scorer, model, *rows) for scorer in (packed_score, plain_score))
    assert max(map(tiny.relative_error, found, expected)) < 2e-5
    assert tokens_read(model, lambda: packed_score(model, *rows, 1.0)) == [(1, len(prompt) + 4)]
