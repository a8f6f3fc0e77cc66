"""The model being trained: loading it, sampling from it and scoring with it."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, set_seed

from grpo import adapters
from grpo.config import Config
from grpo.errors import SetupError
from grpo.group import Sample
from grpo.processes import Processes
from grpo.text import Text, loading
from grpo_kernels.cache import checkpoint_activations
from grpo_kernels.decode import OnEnd, Sampling, decode, plain_decode
from grpo_kernels.layers import speed_up_layers
from grpo_kernels.lines import Lines, StaticLines
from grpo_kernels.paths import Paths, Unavailable, choose_paths
from grpo_kernels.score import plain_score, score

# A CPU gains little from more than a thousand tokens at once. A GPU needs several to be kept busy.
TOKEN_BUDGETS = {"cpu": 1024, "cuda": 4096}


@dataclass(frozen=True)
class Policy:
    model: Any  # A transformers causal model, or a peft model around one
    text: Text
    bf16: bool
    token_budget: int
    paths: Paths
    lines: Lines | None  # The decoder's memory, where CUDA graphs need it to last from step to step

    @classmethod
    def load(cls, config: Config, text: Text, processes: Processes, checkpoint: Path | None = None) -> "Policy":
        device = processes.accelerator.device
        bf16 = config.bf16 and device.type == "cuda"
        if "flash" in config.attn_implementation and not bf16:
            raise SetupError(f"attn_implementation: {config.attn_implementation} needs a GPU and bf16. Leave it unset.")
        set_seed(config.seed)  # A new adapter starts out the same in every process.
        model = _load_model(config, text, str(checkpoint or config.model), device, bf16)
        set_seed((config.seed + processes.rank) % 2**32)  # As in TRL, for a rollout function that draws at random.
        try:
            paths = choose_paths(adapters.unwrap(model), bf16, config.attn_implementation)
        except Unavailable as error:
            raise SetupError(f"attn_implementation: {error}") from error
        for warning in paths.warnings:
            processes.say(f"Warning: {config.model}: {warning}.")
        if config.activation_checkpointing:
            try:
                checkpoint_activations(adapters.unwrap(model))
            except NotImplementedError as error:
                raise SetupError(f"turn activation_checkpointing off for {config.model}: {error}") from error
        lines = StaticLines(graphs=True) if paths.cuda_graphs else None
        return cls(model, text, bf16, config.token_budget or TOKEN_BUDGETS[device.type], paths, lines)

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    def describe(self) -> dict[str, Any]:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"
        machine = {"device": name, "torch": torch.__version__, "bf16": self.bf16, "token_budget": self.token_budget}
        return machine | asdict(self.paths)

    def weights(self) -> dict[str, torch.nn.Parameter]:
        """The trained weights, by name."""
        return {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def frozen_copy(self) -> "Policy":
        """The policy as it is now. What is never trained, such as an adapter's base model, is shared."""
        shared = {id(weight): weight for weight in self.model.parameters() if not weight.requires_grad}
        return replace(self, model=copy.deepcopy(self.model, shared).requires_grad_(False), lines=None)

    def sample(self, prompts: Sequence[list[int]], noise: Tensor, sampling: Sampling, on_end: OnEnd) -> None:
        arguments = adapters.unwrap(self.model), prompts, noise, sampling, on_end
        with self._autocast():
            decode(*arguments, self.lines) if self.paths.shared_prompts else plain_decode(*arguments)

    def logprobs(self, samples: Sequence[Sample], temperature: float) -> tuple[Tensor, Tensor]:
        """Each completion token's log-probability and entropy, both [B, T]."""
        prompts, completions = [sample.prompt_ids for sample in samples], [sample.ids for sample in samples]
        arguments = adapters.unwrap(self.model), prompts, completions, temperature
        with self._autocast():
            return score(*arguments, self.paths.triton_head) if self.paths.shared_prompts else plain_score(*arguments)

    def save(self, folder: Path) -> None:
        save_model(self.model, self.text, folder)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, dtype=torch.bfloat16, enabled=self.bf16)


def save_model(model: Any, text: Text, folder: Path) -> None:
    model.save_pretrained(folder)
    text.tokenizer.save_pretrained(folder)
    if (folder / "generation_config.json").exists() and text.all_stop_ids:
        # Elsewhere too, a reply must end where it did in training.
        GenerationConfig.from_pretrained(folder, eos_token_id=text.all_stop_ids).save_pretrained(folder)


def _load_model(config: Config, text: Text, source: str, device: torch.device, bf16: bool) -> Any:
    adapted = config.lora_r > 0 or text.base_name != config.model
    name = text.base_name if adapted else source
    with loading(name):
        # Weights stay fp32 whatever the checkpoint holds: bf16 would round a small update away.
        model = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            device_map=device,
            trust_remote_code=config.trust_remote_code,
            **adapters.quantization(config, adapted, bf16),
        )
    if device.type == "cpu":
        # Loaded weights may be views of the file, whose alignment changes how products round. Copying the others too
        # would leave their memory stranded in the heaps of the threads that loaded them.
        for weight in model.parameters():
            if not weight.untyped_storage().resizable():
                weight.data = weight.data.clone()
    if adapted:
        model = adapters.attach(model, config, source if source != text.base_name else None)
    if device.type == "cpu":
        speed_up_layers(model)
    return model.eval()  # Dropout would make the policy that is trained differ from the one that sampled.
