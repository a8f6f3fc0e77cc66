"""The correction for vLLM against TRL's, on what a server drew whose probabilities are not the trainer's."""

import pytest

from tests.parity.harness import TOLERANCE, Case, compare
from tests.vllm_stand_in import standing_in

MODIFIED = "sampling/frac_modified_importance_sampling_ratio"
RATIOS = [f"sampling/{kind}importance_sampling_ratio/{how}" for kind in ("", "raw_") for how in ("min", "mean", "max")]
NOT_LOGGED = {*RATIOS, "sampling/sampling_logp_difference/max"} - {"sampling/importance_sampling_ratio/mean"}
# To TRL, a completion that is cut off just after a padding token has ended.
ENDED = {"completions/clipped_ratio", *(f"completions/{how}_terminated_length" for how in ("min", "mean", "max"))}
REUSE = {"num_iterations": 2, "learning_rate": 0.3}
NARROW = {"vllm_importance_sampling_clip_min": 0.6, "vllm_importance_sampling_clip_max": 1.2}
CASES = {
    "sequence_mask": {},
    "sequence_truncate": NARROW | REUSE | {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "token_mask": NARROW | {"loss_type": "cispo"},
    "token_truncate": NARROW | REUSE,
}


def compared(mode, model, folder, **only_ours):
    settings = CASES[mode] | {"vllm_importance_sampling_mode": mode, "max_steps": 2}
    unlike = (
        NOT_LOGGED | ENDED | ({MODIFIED, *RATIOS} if "token" in mode else set())
    )  # Ours are means over completions.
    with standing_in(model) as server:
        server.skew = 2.0
        return compare(Case(mode, settings, True, only_ours=server.settings | only_ours, unlike=unlike), model, folder)


@pytest.mark.parametrize("mode", CASES)
def test_the_update_is_trls(mode, model_folder, tmp_path):
    result = compared(mode, model_folder(), tmp_path)
    assert result.update_error < TOLERANCE and result.metric_error < TOLERANCE, result
    assert any(0 < step[MODIFIED] < 1 for step in result.history)


def test_a_missing_cap_would_be_noticed(model_folder, tmp_path):
    result = compared("sequence_mask", model_folder(), tmp_path, vllm_importance_sampling_clip_max=None)
    assert result.update_error > 100 * TOLERANCE
