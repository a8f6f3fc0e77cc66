"""Small trials of a model, by which a fast path is compared with its plain twin before it is trusted.

Each returns the path's *fault* as a sentence, or None if it has passed.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grpo_kernels.decode import Prefill
from grpo_kernels.gpu.weights import Casts
from grpo_kernels.lines import DecodeCache, ForkedLines, lines_for
from grpo_kernels.prefix import MIN_SHARED_OPENING, prefill
from grpo_kernels.score import plain_score, score

# Ordinary prose. On tokens that a model has rarely seen, rounding alone moves its results as far as a fault would.
TEXT = (
    "The old bridge crosses the river at the north end of the town, where the water is slow and the banks are low. "
    "Every morning, farmers drive over it on their way to the market, and children walk across it to school. "
    "Last winter, a storm brought down two trees and closed the road for a week, so people had to take the ferry. "
    "The council met in the spring and agreed to build a second bridge, a little further south. "
    "Work will begin next year, and it should take about eighteen months. Until then, heavy trucks must go the long "
    "way round, which adds twenty minutes to the journey."
)
Scorer = Callable[..., tuple[Tensor, Tensor]]
FP32_TOLERANCE = 1e-2
CPU_BF16_TOLERANCE = 0.05  # Relative
MAX_ERROR = 0.25  # However much a model amplifies rounding, a result that is further off than this is of no use.
# Each step's parent lines. They part, go on and end; the second list comes twice to each of two sizes of graph.
FEW_STEPS = [[0, 0, 1], [0, 1, 2], [2, 0]]
MANY_STEPS = [[0, 0, 1], [0, 1, 2], [0, 1, 2] * 3, list(range(9)), [8, 0]]


class Probe(NamedTuple):
    """Three rows, cut from one text."""

    prompts: list[list[int]]  # Two are the same, and all have an opening that is worth sharing.
    short: list[list[int]]  # Completions
    long: list[list[int]]  # Enough for a GPU to copy the cache, and for a recurrent kernel to work in several chunks

    @classmethod
    def of(cls, text: Sequence[int]) -> "Probe":
        """From `TEXT` in the model's own tokens."""
        ids, cut = list(islice(cycle(text), 100)), MIN_SHARED_OPENING + 1
        first, second, elsewhere = ids[cut:], ids[cut + 3 :], ids[50:]
        prompts = [ids[:cut], ids[:cut], ids[: cut + 3]]
        short = [first[:4], [first[0], *elsewhere[:2]], second[:2]]
        return cls(prompts, short, [first[:81], elsewhere[:3], second[:17]])

    @classmethod
    def in_tokens_of(cls, tokenizer: Any) -> "Probe":
        return cls.of(tokenizer(TEXT, verbose=False)["input_ids"])


BYTES = Probe.of(TEXT.encode())  # For random weights, to which one token is as good as another


@torch.no_grad()
def fp32_fault(model: Any, probe: Probe, scorer: Scorer | None = None, lines: DecodeCache | None = None) -> str | None:
    """A quick trial, without gradients, of a way to score or to decode. Only rounding may set it apart."""
    gap, rows = 0.0, (probe.prompts, probe.short)
    try:
        if scorer:
            gap = (scorer(model, *rows, 1.0)[0] - plain_score(model, *rows, 1.0)[0]).abs().max().item()
        if lines:
            gap = max(gap, _relative_error(decoding(model, lines, probe), decoding(model, ForkedLines(), probe)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An architecture that we have never seen can fail in any way.
        return _cause(error)
    return None if gap <= FP32_TOLERANCE else f"its results are off by {gap:.2g}"


@torch.no_grad()
def rounding_fault(model: Any, probe: Probe, switch_on: Callable[[], object], lines: DecodeCache | None) -> str | None:
    """Holds a CPU's products in bf16 to those in fp32. The rows are long, as a product of a few is never rounded."""

    def found(lines: DecodeCache | None) -> list[Tensor]:
        logprobs = plain_score(model, probe.prompts, probe.long, 1.0)[0]
        return [logprobs, decoding(model, lines, probe)] if lines else [logprobs]

    exact = found(lines and ForkedLines())
    try:
        switch_on()
        error = max(map(_relative_error, found(lines), exact))
    except RuntimeError as failure:  # oneDNN's
        return _cause(failure)
    return None if error <= CPU_BF16_TOLERANCE else f"its results are off by {error:.0%}"


class Bf16Trial:
    """Holds a GPU's paths to the plain one in fp32. How far bf16 alone strays from that says how far a path may."""

    def __init__(self, model: Any, probe: Probe) -> None:
        self._model, self._probe = model, probe
        self._exact, rounded = (results(model, probe, bf16, plain_score, ForkedLines()) for bf16 in (False, True))
        self.bounds = {part: min(3 * error + 0.01, MAX_ERROR) for part, error in self._errors(rounded).items()}

    def fault(self, switch_on: Callable[[], object] = lambda: None, **path: Any) -> str | None:
        """`path` is the keywords of `results`."""
        try:
            switch_on()
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".* without CUDA graphs")  # Or it would pass by falling back.
                errors = self._errors(results(self._model, self._probe, True, casts=True, **path))
        except Exception as error:  # Compilers, drivers and downloads each have errors of their own.
            return _cause(error)
        worst = max(errors, key=lambda part: errors[part] / self.bounds[part])
        if errors[worst] <= self.bounds[worst]:
            return None
        return f"it differs from its plain twin by {errors[worst]:.0%} in {worst}, over {self.bounds[worst]:.0%}"

    def _errors(self, found: dict[str, Tensor]) -> dict[str, float]:
        return {part: _relative_error(found[part], exact) for part, exact in self._exact.items()}


@torch.no_grad()
def decoding(
    model: Any,
    lines: DecodeCache,
    probe: Probe = BYTES,
    steps: list[list[int]] = FEW_STEPS,
    order: int = 1,
    read: Prefill = prefill,
) -> Tensor:
    """The hidden states of those steps. An `order` of -1 swaps the prompts."""
    lines.start(model, read(model, probe.prompts[1:][::order])[1], [8, 8], len(steps))
    tokens = (probe.long[0][step : step + len(parents)] for step, parents in enumerate(steps))
    return torch.cat([lines.advance(*step).float().clone() for step in zip(steps, tokens, strict=True)])


def results(
    model: Any,
    probe: Probe,
    bf16: bool,
    scorer: Scorer = score,
    lines: DecodeCache | None = None,
    read: Prefill = prefill,
    casts: bool = False,
) -> dict[str, Tensor]:
    """Log-probabilities, a gradient that has come through every layer and fork, and decoded states."""
    rounding = partial(torch.autocast, model.device.type, torch.bfloat16, enabled=bf16)
    logprobs, gradients, lines = [], [], lines or lines_for(model)
    with _only_an_offset_learns(model) as gradient, torch.enable_grad():
        with rounding():  # So that a graph is recorded on other inputs than those that it is tried on
            scorer(model, probe.prompts[::-1], [row[::-1] for row in probe.short[::-1]], 0.8)
        for rows in (probe.short, probe.long):
            with rounding():
                found = scorer(model, probe.prompts, rows, 0.8)[0].flatten()
            gradient.zero_()
            found.sum().backward()
            logprobs.append(found.detach())
            gradients.append(gradient.clone())
    with rounding(), Casts().in_place_of_weights(model) if casts else nullcontext():
        decoded = torch.cat([decoding(model, lines, probe, MANY_STEPS, order, read) for order in (1, -1)])
    # The two lengths take different routes, and a sum would let the long rows' gradient drown the other.
    return {
        "log-probabilities": torch.cat(logprobs),
        "the gradient of short rows": gradients[0],
        "the gradient of long rows": gradients[1],
        "decoding": decoded,
    }


@contextmanager
def _only_an_offset_learns(model: Any) -> Iterator[Tensor]:
    """The gradient [D] of a vector that is added to every token's embedding. The weights' would take far more room."""
    embedding, trained = model.get_input_embeddings(), [weight for weight in model.parameters() if weight.requires_grad]
    embedding.offset = torch.nn.Parameter(torch.zeros(embedding.weight.shape[1], device=model.device))
    embedding.offset.grad = torch.zeros_like(embedding.offset)
    try:
        for weight in trained:
            weight.requires_grad_(False)
        with embedding.register_forward_hook(lambda layer, _, output: output + layer.offset):
            yield embedding.offset.grad
    finally:
        del embedding.offset
        for weight in trained:
            weight.requires_grad_(True)


def _relative_error(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
