"""The model being trained: loading it, sampling from it and scoring with it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, set_seed

from grpo import adapters
from grpo.config import Config
from grpo.errors import SetupError
from grpo.group import Sample
from grpo.processes import Processes
from grpo.text import Text, loading
from grpo_kernels.cache import checkpoint_activations
from grpo_kernels.decode import OnEnd, Sampling, decode, plain_decode
from grpo_kernels.layers import speed_up_layers
from grpo_kernels.probe import fast_path_obstacle
from grpo_kernels.score import plain_score, score


@dataclass(frozen=True)
class Policy:
    model: Any  # A transformers causal model, or a peft model around one
    text: Text
    bf16: bool
    fast: bool  # Whether it can take the shared-prompt paths

    @classmethod
    def load(cls, config: Config, text: Text, processes: Processes, checkpoint: Path | None = None) -> "Policy":
        set_seed(config.seed)  # A new adapter starts out the same in every process.
        source, device = str(checkpoint or config.model), processes.accelerator.device
        bf16 = config.bf16 and device.type == "cuda"
        adapted = config.lora_r > 0 or text.base_name != config.model
        with loading(config.model):
            # Weights stay fp32 whatever the checkpoint holds: bf16 would round a small update away.
            model = AutoModelForCausalLM.from_pretrained(
                text.base_name if adapted else source,
                dtype=torch.float32,
                device_map=device,
                trust_remote_code=config.trust_remote_code,
                **adapters.quantization(config, adapted, bf16),
            )
        if device.type == "cpu":
            # Loaded weights may be views of the file, whose alignment changes how products round.
            for weight in model.parameters():
                weight.data = weight.data.clone()
        if adapted:
            model = adapters.attach(model, config, source if source != text.base_name else None)
        if device.type == "cpu":
            speed_up_layers(model)
        model.eval()  # Dropout would make the policy that is trained differ from the one that sampled.

        obstacle = fast_path_obstacle(adapters.unwrap(model))
        if obstacle:
            processes.say(f"Warning: {config.model} takes the plain path, which is exact but much slower: {obstacle}.")
        if config.activation_checkpointing:
            try:
                checkpoint_activations(model)
            except NotImplementedError as error:
                raise SetupError(f"turn activation_checkpointing off for {config.model}: {error}") from error
        return cls(model, text, bf16, fast=obstacle is None)

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """The trained weights, by name."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def frozen_copy(self) -> "Policy":
        """The policy as it is now. What is never trained, such as an adapter's base model, is shared."""
        shared = {id(weight): weight for weight in self.model.parameters() if not weight.requires_grad}
        return replace(self, model=copy.deepcopy(self.model, shared).requires_grad_(False))

    def sample(self, prompts: Sequence[list[int]], noise: Tensor, sampling: Sampling, on_end: OnEnd) -> None:
        with self._autocast():
            (decode if self.fast else plain_decode)(adapters.unwrap(self.model), prompts, noise, sampling, on_end)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        """Each completion token's log-probability and entropy, both [B, T]."""
        prompts, completions = [sample.prompt_ids for sample in samples], [sample.ids for sample in samples]
        with self._autocast():
            return (score if self.fast else plain_score)(adapters.unwrap(self.model), prompts, completions, temperature)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.text.tokenizer.save_pretrained(folder)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.bf16)
