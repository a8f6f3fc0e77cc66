"""The policy of a fully sharded run. It differs in that a micro-batch is one pass, and in how weights are reached."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from grpo.model import adapters
from grpo.model.policy import Policy, save_model
from grpo.model.processes import Processes
from grpo.model.sharded import local_rows
from grpo.model.sharded.shards import Shards, wait_for_all
from grpo.records import Sample
from grpo_kernels.choose import Fork
from grpo_kernels.decode import OnEnd, Sampling
from grpo_kernels.gpu import to_device
from grpo_kernels.packed import packed_score
from grpo_kernels.paths import Paths
from grpo_kernels.score import padded_score, plain_score, score
from grpo_kernels.trial import Probe, Scorer

# How far a path's log-probabilities may be from the plain ones, as a root mean square in nats
FP32_TOLERANCE, BF16_TOLERANCE = 1e-3, 0.1


@dataclass(kw_only=True)
class ShardedPolicy(Policy):
    shards: Shards
    copy: int = 0  # Which of the shards' frozen copies this is, if any

    def describe(self) -> dict[str, Any]:
        """The update reads a group's prompt once only if it packs the rows."""
        return super().describe() | {"shared_prompts": self.paths.packed_rows, "shards": self.processes.count}

    def weights(self) -> dict[str, torch.nn.Parameter]:
        return {} if self.copy else self.shards.trained

    def frozen_copy(self) -> Policy:
        return replace(self, copy=self.shards.freeze())

    def read_weights(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: whole for name, whole in self.shards.collect(self.copy).items() if name in names}

    def write_weights(self, weights: dict[str, Tensor]) -> None:
        self.shards.assign(self.copy, weights)

    def _logprobs(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        prompts, completions = [sample.prompt_ids for sample in samples], [sample.ids for sample in samples]
        arguments = adapters.unwrap(self.model), prompts, completions, temperature
        with self.shards.using(self.copy), self._autocast():
            if self.paths.packed_rows:
                return packed_score(*arguments)
            return padded_score(*arguments, usual_head=self.paths.shared_prompts)

    def sample(self, prompts: Sequence[list[int]], noise: Tensor, sampling: Sampling, on_end: OnEnd) -> None:
        with self._decoding():
            super().sample(prompts, noise, sampling, on_end)

    def choose(self, prompts: Sequence[list[int]], replies: Sequence[Fork]) -> list[list[float]]:
        with self._decoding():
            return super().choose(prompts, replies)

    def zero_gradients(self) -> None:
        wait_for_all()  # Or a process that is ahead would add to gradients that are still to be cleared here.
        super().zero_gradients()

    def sum_gradients(self) -> list[Tensor]:
        """Each backward pass has summed them. What comes back has their norm: it is that of each process's rows."""
        wait_for_all()
        rows = [local_rows(weight.grad) for weight in self.weights().values() if weight.grad is not None]
        norms = self.processes.gather(torch.nn.utils.get_total_norm(rows).item())
        return [to_device(norms, self.device)]

    def save(self, folder: Path) -> None:
        """The main process writes. Each of the others must make this call too, or be waiting for it."""
        if weights := self.shards.collect(self.copy):
            save_model(self.model, self.text, folder, weights)

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        with self.shards.using(self.copy), torch.no_grad():
            self.shards.empty_pass()  # The decoder takes hold of the head before its first pass would gather it.
            yield


@torch.no_grad()
def confirm_paths(paths: Paths, model: Any, probe: Probe, processes: Processes, bf16: bool) -> None:
    """Keeps the paths that every process has, and that also hold for the real weights, once those are split.

    The miniature's logits are too small to show all that a model may do to them, such as capping them.
    """
    rows = probe.prompts, [completion[:16] for completion in probe.long]  # Of like length, as padding counts as right

    def holds(is_chosen: bool, scorer: Scorer) -> bool:
        if not all(processes.gather(is_chosen)):
            return False
        with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
            (expected, _), (found, _) = plain_score(model, *rows, 1.0), scorer(model, *rows, 1.0)
        error = (found - expected).square().mean().sqrt().item()
        return all(processes.gather(error <= (BF16_TOLERANCE if bf16 else FP32_TOLERANCE)))

    paths.shared_prompts = holds(paths.shared_prompts, score)
    paths.shared_keys &= paths.shared_prompts
    paths.packed_rows = holds(paths.packed_rows, packed_score)
    if not paths.packed_rows:
        paths.warnings.append("sharded, it takes the plain path, which is exact but reads a prompt once for each reply")
