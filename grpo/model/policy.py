"""The model being trained: sampling from it, and the log-probabilities that it gives to completions."""

import copy
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import GenerationConfig

from grpo.model import adapters
from grpo.model.batching import batch_of, pack_groups
from grpo.model.processes import Processes
from grpo.model.tokens import Tokenization
from grpo.records import Batch, Group, Sample, samples_of
from grpo_kernels.choose import Fork, choose, plain_choose
from grpo_kernels.decode import OnEnd, Sampling, decode, plain_decode
from grpo_kernels.gpu.graphs import has_hooks
from grpo_kernels.gpu.passes import Passes
from grpo_kernels.gpu.weights import Casts
from grpo_kernels.joined import JoinedLines, can_join
from grpo_kernels.lines import DecodeCache
from grpo_kernels.packed import packed_score, repays_packing
from grpo_kernels.paths import Paths
from grpo_kernels.prefix import PrefixCache
from grpo_kernels.score import plain_score, read_trees, score


@dataclass
class Policy:
    model: Any  # A transformers causal model, or a peft model around one
    text: Tokenization
    processes: Processes
    bf16: bool
    token_budget: int
    paths: Paths
    lines: DecodeCache | None  # The decoder's memory, where it must last, as for CUDA graphs
    frozen: "Policy | None" = None  # A copy from the start of training, if an objective needs one
    recall: PrefixCache | None = None  # What the decoder has read in earlier turns
    passes: Passes | None = None  # Whole passes as CUDA graphs
    casts: Casts | None = None  # The weights in bf16, for the decoder
    update_passes: Counter[str] = field(default_factory=Counter)  # How many each attention has served
    joins: bool = False  # Whether the decoder may copy the weights, into the memory that the gradients have left
    own_base: str = ""  # A mark for a model that the caller loaded, whose frozen weights may not be those of any file

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def reference(self) -> "Policy":
        """The policy as training began. Until then, that is this one."""
        return self.frozen or self

    def describe(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        machine = {"device": name, "torch": torch.__version__, "bf16": self.bf16, "token_budget": self.token_budget}
        replayed = self.passes.replayed_updates if self.passes else 0
        return machine | asdict(self.paths) | {"update_passes": dict(self.update_passes), "replayed_passes": replayed}

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """The trained weights, by name."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def frozen_copy(self) -> "Policy":
        """The policy as it is now. What is never trained, such as an adapter's base model, is shared."""
        shared = [weight for weight in self.model.parameters() if not weight.requires_grad]
        shared += [weight.quant_state for weight in shared if hasattr(weight, "quant_state")]  # The scales of 4 bits
        model = copy.deepcopy(self.model, {id(kept): kept for kept in shared}).requires_grad_(False)
        passes, casts = self.passes and Passes(self.paths.replayed_tokens), self.casts and Casts()
        return replace(self, model=model, lines=None, passes=passes, casts=casts)

    def read_weights(self, names: Collection[str]) -> dict[str, Tensor]:
        return {name: weight.data for name, weight in self.model.named_parameters() if name in names}

    def write_weights(self, weights: dict[str, Tensor]) -> None:
        for name, value in weights.items():
            self.model.get_parameter(name).data.copy_(value)

    def in_turns(self) -> "Policy":
        """The same policy, whose decoder keeps its work from one `sample` to the next. Drop it before an update."""
        return replace(self, lines=self._lines(), recall=PrefixCache())

    def sample(self, prompts: Sequence[list[int]], noise: Tensor, sampling: Sampling, on_end: OnEnd) -> None:
        arguments = adapters.unwrap(self.model), prompts, noise, sampling, on_end
        prefill = self.recall or (passes.prefill if (passes := self._passes()) else None)
        with self._autocast(), self.casts.in_place_of_weights(self.model) if self.casts else nullcontext():
            decode(*arguments, self._lines(), prefill) if self.paths.shared_prompts else plain_decode(*arguments)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        """Each completion token's log-probability and entropy, both [B, T]."""
        if torch.is_grad_enabled():
            self.update_passes[self.model.config._attn_implementation] += 1
        return self._logprobs(samples, temperature)

    def _logprobs(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        prompts, completions = [sample.prompt_ids for sample in samples], [sample.ids for sample in samples]
        arguments = adapters.unwrap(self.model), prompts, completions, temperature
        with self._autocast():
            if self.paths.packed_rows and repays_packing(prompts, completions):
                return packed_score(*arguments)
            if self.paths.shared_prompts:
                passes = self._passes()
                return score(*arguments, self.paths.triton_head, passes.read_trees if passes else read_trees)
            return plain_score(*arguments)

    def choose(self, prompts: Sequence[list[int]], replies: Sequence[Fork]) -> list[list[float]]:
        """For each prompt, the probability of each of its replies if nothing else may be written."""
        model = adapters.unwrap(self.model)
        openings = [root.opening for root in replies]
        packed = self.paths.packed_rows and self.device.type == "cpu" and repays_packing(prompts, openings)
        with self._autocast():
            if self.paths.shared_prompts:
                return choose(model, prompts, replies, packed)
            return plain_choose(model, prompts, replies)

    @torch.no_grad()
    def with_logprobs(
        self, groups: Sequence[Group], temperature: float, name: Literal["logprobs", "ref_logprobs"]
    ) -> list[Group]:
        """The groups, with this model's log-probabilities in that field of each sample."""
        measured: dict[int, Sample] = {}  # Packing changes their order.
        for packed in pack_groups(groups, self.token_budget):
            samples = samples_of(packed)
            logprobs, _ = self.logprobs(samples, temperature)  # [B, T]
            for sample, row in zip(samples, logprobs.tolist(), strict=True):
                measured[id(sample)] = replace(sample, **{name: row[: len(sample.ids)]})
        return [replace(group, samples=[measured[id(sample)] for sample in group.samples]) for group in groups]

    def micro_batches(self, groups: Sequence[Group], whole: bool = False) -> list[Batch]:
        """This process's share of the groups, as many at a time as its memory allows."""
        share = self.processes.share(groups)
        return [batch_of(packed, self.device) for packed in pack_groups(share, self.token_budget, whole)]

    def zero_gradients(self) -> None:
        self.joins = False
        if self.casts:
            self.casts.expire()
        for weight in self.weights().values():
            # Zeros rather than None: a step on flat groups alone still moves Adam's momentum, as it does in TRL.
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()

    def release_gradients(self) -> None:
        """Between updates they hold nothing of use, and the decoder's copy of the weights can have their memory."""
        if self.casts:
            self.casts.lasts = True
        self.joins = self.paths.joined_decoding and can_join(adapters.unwrap(self.model))  # A hook may be new.
        if self.joins:
            adapters.unwrap(self.model).base_model.layers.zero_grad()

    def stop_training(self) -> None:
        """From here on the caller may change the weights, and has the gradients' memory back."""
        self.model.zero_grad()
        if self.casts:
            self.casts.expire()

    def sum_gradients(self) -> list[Tensor]:
        """Over all processes. Each loss is already divided by the whole step's denominator, so this is no mean."""
        gradients = [weight.grad for weight in self.weights().values() if weight.grad is not None]
        self.processes.sum_in_place(gradients)
        return gradients

    def save(self, folder: Path) -> None:
        save_model(self.model, self.text, folder)

    def _lines(self) -> DecodeCache | None:
        return self.lines or (JoinedLines(self.paths.bf16_products) if self.joins else None)

    def _passes(self) -> Passes | None:
        return self.passes if self.passes and not has_hooks(self.model) else None

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.bf16)


def save_model(model: Any, text: Tokenization, folder: Path, weights: dict[str, Tensor] | None = None) -> None:
    if getattr(model.config, "mtp_num_hidden_layers", 0):  # transformers does not load those layers.
        model.config.mtp_num_hidden_layers = 0
    model.save_pretrained(folder, state_dict=weights)
    if text.is_part_of_a_model and (adapter := folder / "adapter_model.safetensors").exists():
        adapters.add_nested_names(adapter)
    text.tokenizer.save_pretrained(folder)
    if (folder / "generation_config.json").exists() and text.all_stop_ids:
        # Elsewhere too, a reply must end where it did in training.
        GenerationConfig.from_pretrained(folder, eos_token_id=text.all_stop_ids).save_pretrained(folder)
