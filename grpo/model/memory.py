"""An estimate of one process's peak memory, from a model's outline. docs/scaling.md compares it with measurements."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from grpo.config import Config
from grpo.model.batching import SAMPLING_HEADROOM
from grpo.model.load import TOKEN_BUDGETS
from grpo_kernels.attention import can_share_keys
from grpo_kernels.head import CPU_CHUNK_LOGITS, GPU_CHUNK_LOGITS

PROGRAM = {"cpu": 0.55e9, "cuda": 0.8e9}  # Python and the libraries; or CUDA's context and kernels
FOUR_BITS = 0.5 + 4 / 64  # Bytes a weight, with a scale for every 64
OPTIMISER = {"sgd": 0, "adamw_8bit": 2, "paged_adamw_8bit": 2}  # Bytes a trained weight; otherwise 8
# Bytes that a token leaves for the backward pass, for each input and output of a linear layer. Fitted to runs.
KEPT = {("cpu", False): 4.0, ("cpu", True): 4.6, ("cuda", False): 3.6, ("cuda", True): 3.6}  # By device and adapter
CHUNK = 64  # Tokens. A recurrent layer pads each row to this.


class Work(NamedTuple):
    """One task's step on one process, at its largest."""

    groups: int
    prompt: int  # Tokens
    rows: int  # Distinct completions in a group
    length: int  # Tokens in each
    sampled: bool  # Whether the policy writes them
    held_out: int = 0  # Prompts that get one greedy reply, of up to `max_completion_length` tokens


class Part(NamedTuple):
    name: str
    size: float  # Bytes
    remedy: str = ""


class Sizes(NamedTuple):
    """Counts of numbers, not of bytes."""

    trained: int
    frozen: int
    packable: int  # Of the frozen weights, those that 4 bits can hold
    hidden: int
    vocabulary: int
    layers: int
    features: int  # The inputs and outputs of every linear layer but the head
    cache: int  # A token's keys and values
    state: int  # A row's recurrent states

    @classmethod
    def of(cls, model: Any) -> "Sizes":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        linears = [own for name, own in model.named_modules() if type(own) is nn.Linear and "lora_" not in name]
        linears = [own for own in linears if own is not head]
        layers, kinds = config.num_hidden_layers, getattr(config, "layer_types", None) or []
        recurrent, heads = kinds.count("linear_attention"), getattr(config, "num_attention_heads", 1)
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        state = math.prod(
            getattr(config, f"linear_{own}", 0) for own in ("num_value_heads", "key_head_dim", "value_head_dim")
        )
        return cls(
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            frozen=sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
            packable=sum(own.weight.numel() for own in linears if not own.weight.requires_grad),
            hidden=config.hidden_size,
            vocabulary=len(head.weight),
            layers=layers,
            # GPT-2 has no linear layers by that name, and a Transformer's usual are 16 times its width.
            features=sum(own.in_features + own.out_features for own in linears) or 16 * layers * config.hidden_size,
            cache=2 * (layers - recurrent) * (getattr(config, "num_key_value_heads", None) or heads) * head_size,
            state=recurrent * state,
        )


def estimate(
    model: Any, config: Config, work: Sequence[Work], device: str, reference: bool, processes: int = 1
) -> list[Part]:
    """What is held at the peak. `model` may be on the meta device, with the weights to be trained marked as such."""
    sizes, gpu = Sizes.of(model), device == "cuda"
    width = 2 if gpu and config.bf16 else 4
    budget = config.token_budget or TOKEN_BUDGETS[device]
    trained = sizes.trained / (processes if config.sharding == "full" else 1)
    optimised = sizes.trained / (1 if config.sharding == "none" else processes)
    packed = sizes.packable if config.load_in_4bit else 0
    frozen = packed * FOUR_BITS + (sizes.frozen - packed) * width
    adapter = "lower lora_r" if sizes.frozen else "set lora_r, or sharding"
    parts = [
        Part("the program", PROGRAM[device]),
        Part(
            "frozen weights",
            frozen / (processes if config.sharding == "full" else 1),
            "" if packed else "set load_in_4bit",
        ),
        Part("trained weights and gradients", 8 * trained, adapter),
        Part("optimiser", OPTIMISER.get(config.optim, 8) * optimised, 'set optim = "adamw_8bit", or sharding'),
        Part("reference", 4 * trained * reference, "set beta = 0, unless this is DPO"),
    ]
    update = max((_update(sizes, own, config, device, budget) for own in work), key=lambda part: part.size)
    if gpu and config.bf16:
        parts.append(Part("trained weights in bf16", 2 * trained, adapter))

    shares_keys, calls = can_share_keys(model.config.get_text_config()), []
    for own in work:
        calls += [own] * (own.sampled and not config.use_vllm)
        calls += [Work(own.held_out, own.prompt, 1, config.max_completion_length, True)] * bool(own.held_out)
    lines, reading = map(
        max, zip((0, 0), *(_decoding(sizes, own, width, budget, shares_keys) for own in calls), strict=True)
    )
    remedy = "lower token_budget, or max_completion_length"
    if gpu and shares_keys:  # CUDA graphs keep their buffers through the update.
        parts.append(Part("the decoder's cache", lines, remedy))
        lines = 0
    passing = max(update, Part("decoding", lines + reading, remedy), key=lambda part: part.size)
    return [part for part in (*parts, passing) if part.size]


def _update(sizes: Sizes, work: Work, config: Config, device: str, budget: int) -> Part:
    rows = min(work.rows, max(2, (budget - work.prompt) // work.length))
    groups = min(work.groups, max(1, budget // (work.prompt + rows * work.length)))
    written = groups * rows * work.length
    tokens = groups * work.prompt + written
    kept = tokens * sizes.features * KEPT[device, bool(sizes.frozen)]
    chunks = groups * (math.ceil(work.prompt / CHUNK) + rows * math.ceil(work.length / CHUNK))
    kept += chunks * sizes.state * (8 if device == "cuda" else 32)  # Without its kernels, it keeps far more.
    remedy = "lower token_budget, or set activation_checkpointing"
    if config.activation_checkpointing:  # Each layer's input and cache, and all of one layer with its gradients
        kept = 4 * tokens * (sizes.layers * sizes.hidden + sizes.cache) + 2 * kept / sizes.layers
        remedy = "lower token_budget"
    if device == "cuda":  # The head's gradient is made whole, in bf16 and then in fp32.
        head = 2 * min(written * sizes.vocabulary, GPU_CHUNK_LOGITS) + 6 * sizes.vocabulary * sizes.hidden * (
            not sizes.frozen
        )
    else:
        head = 8 * min(written * sizes.vocabulary, CPU_CHUNK_LOGITS)
    return Part("activations", kept + head, remedy)


def _decoding(sizes: Sizes, work: Work, width: int, budget: int, shares_keys: bool) -> tuple[float, float]:
    """The lines that are being written, and the passing memory for reading their prompts or picking their tokens."""
    length = work.length + (0 if shares_keys else work.prompt)
    groups = min(work.groups, max(1, budget * SAMPLING_HEADROOM // (4 * work.prompt + work.rows * length)))
    rows, read = groups * work.rows, groups * work.prompt
    lines = width * sizes.cache * (read + rows * length) + 4 * sizes.state * rows
    reading = read * (3 * sizes.cache + width * sizes.features / sizes.layers) + 4 * sizes.state * groups
    return lines, max(reading, 12 * rows * sizes.vocabulary)
