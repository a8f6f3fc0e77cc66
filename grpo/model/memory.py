"""An estimate of one process's peak memory, from a model with no weights. docs/figures.md has measurements beside it.

Activations come from a formula. Counting what a pass saves on the meta device would miss the memory that is freed but
stays with the process, which under LoRA on a CPU is about two fifths of the peak.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from grpo.config import Config
from grpo.model.batching import SAMPLING_HEADROOM
from grpo.model.load import token_budget, weights_dtype
from grpo_kernels.attention import can_share_keys
from grpo_kernels.gpu.passes import MAX_WORK
from grpo_kernels.gpu.weights import can_stay_narrow
from grpo_kernels.head import GPU_CHUNK_LOGITS
from grpo_kernels.prefix import MAX_SHARED_BRANCH

PROGRAM = {"cpu": 0.55e9, "cuda": 0.8e9}  # Python and the libraries; or CUDA's context and kernels
FOUR_BITS = 0.5 + 4 / 64  # Bytes a weight, with a scale for every 64
OPTIMISER = {"sgd": 0, "adamw_8bit": 2, "paged_adamw_8bit": 2}  # Bytes a trained weight; otherwise 8
# For each token and each input or output of a linear layer: bytes kept for the backward pass, and bytes that are freed
# but stay with the process. By device, and by whether there is an adapter. A CPU's are fitted to runs of SmolLM2-135M.
BYTES_A_FEATURE = {
    ("cpu", False): (2.9, 3.8),
    ("cpu", True): (4.2, 7.0),
    ("cuda", False): (3.6, 0),
    ("cuda", True): (3.6, 0),
}
BYTES_A_STATE = {"cpu": 32, "cuda": 8}  # For each chunk of each row. flash-linear-attention keeps far less.
SHORTER = "lower token_budget, or max_completion_length"
CHUNK = 64  # Tokens. A recurrent layer pads each row to this.


class Work(NamedTuple):
    """One task's step on one process, at its largest."""

    groups: int
    prompt: int  # Tokens
    rows: int  # Distinct completions in a group
    length: int  # Tokens in each
    sampled: bool  # Whether the policy writes them
    held_out: int = 0  # Prompts that get one greedy reply, of up to `max_completion_length` tokens
    whole: bool = False  # Whether a group over the budget stays in one piece
    prompt_opening: int = 0  # Tokens with which all prompts begin
    reply_opening: int = 0  # And all of a group's completions


class Part(NamedTuple):
    name: str
    size: float  # Bytes
    remedy: str = ""


class Sizes(NamedTuple):
    """Counts of numbers, not of bytes."""

    trained: int
    frozen: int
    adapted: bool  # Whether the layers are frozen, and not only the embeddings
    narrow: int  # Of the frozen weights, those that a GPU leaves in bf16
    packable: int  # And those that 4 bits can hold
    unlayered: int  # The embedding and the head
    hidden: int
    vocabulary: int
    layers: int
    features: int  # The inputs and outputs of every linear layer but the head
    cache: int  # A token's keys and values
    state: int  # A row's recurrent states

    @classmethod
    def of(cls, model: Any) -> "Sizes":
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        modules = {name.removesuffix(".base_layer"): module for name, module in model.named_modules()}
        linears = {name: layer for name, layer in modules.items() if type(layer) is nn.Linear}
        linears = {name: layer for name, layer in linears.items() if layer is not head and "lora_" not in name}
        # A weight that two layers share stays narrow only if both allow it.
        wide = {weight for layer in model.modules() if not can_stay_narrow(layer) for weight in layer.parameters(False)}
        narrow = {layer.weight for layer in model.modules() if can_stay_narrow(layer)} - wide
        layers, hidden = config.num_hidden_layers, config.hidden_size
        recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
        state = (getattr(config, f"linear_{key}", 0) for key in ("num_value_heads", "key_head_dim", "value_head_dim"))
        # Where layers have other names, as in GPT-2, those of a usual Transformer stand in.
        features = sum(layer.in_features + layer.out_features for layer in linears.values()) or 16 * layers * hidden
        cache = sum(layer.out_features for name, layer in linears.items() if name.endswith(("k_proj", "v_proj")))
        embeddings = {head.weight, model.get_input_embeddings().weight}
        adapted = any(not weight.requires_grad for weight in set(model.parameters()) - embeddings)
        stays_narrow = adapted and weights_dtype(model.config, True) == torch.bfloat16
        return cls(
            trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
            frozen=sum(weight.numel() for weight in model.parameters() if not weight.requires_grad),
            adapted=adapted,
            narrow=sum(weight.numel() for weight in narrow) * stays_narrow,
            packable=sum(layer.weight.numel() for layer in linears.values() if not layer.weight.requires_grad),
            unlayered=sum(weight.numel() for weight in embeddings),
            hidden=hidden,
            vocabulary=len(head.weight),
            layers=layers,
            features=features,
            cache=cache or 2 * layers * hidden,
            state=recurrent * math.prod(state),
        )


def estimate(
    model: Any, config: Config, work: Sequence[Work], device: str, reference: bool, processes: int = 1
) -> list[Part]:
    """What is held at the peak. `model` may be on the meta device, with the weights to be trained marked as such."""
    sizes, shares_keys = Sizes.of(model), can_share_keys(model.config.get_text_config())
    width = 2 if device == "cuda" and config.bf16 else 4  # Bytes in a number that no optimiser updates
    budget = token_budget(config, device)
    parts = [Part("the program", PROGRAM[device]), *_weights(sizes, config, width, reference, processes)]

    calls = [task for task in work if task.sampled]
    calls += [Work(task.held_out, task.prompt, 1, config.max_completion_length, True) for task in work if task.held_out]
    decodings = [_decoding(sizes, call, width, budget, shares_keys) for call in calls if not config.use_vllm]
    lines = [lines for lines, _ in decodings]
    decoding = [Part("decoding", max((passing for _, passing in decodings), default=0), SHORTER)]
    if width == 2 and decodings and config.sharding != "full":
        wide = 0 if config.load_in_4bit else sizes.frozen - sizes.narrow  # Frozen, but held in fp32
        parts.append(Part("the decoder's weights", 2 * (sizes.trained + wide)))
    if width == 2 and shares_keys:  # CUDA graphs keep their buffers, which grow to suit every call.
        parts.append(Part("the decoder's cache", sum(lines), SHORTER))
    else:
        decoding.append(Part("the decoder's cache", max(lines, default=0), SHORTER))
    updates = [_update(sizes, task, config, device, budget) for task in work]
    # That copy is made once the activations are gone, but what they leave behind is still there.
    copy = 4 * sizes.trained / (processes if config.sharding == "full" else 1)
    if config.trust_region and any(task.sampled for task in work):
        before = Part("the weights before a step", copy, "set trust_region = 0")
        updates += [[before, *(part for part in update if part.name != "activations")] for update in updates]
    return [part for part in (*parts, *max(decoding, *updates, key=total)) if part.size]


def total(parts: Sequence[Part]) -> float:
    return sum(part.size for part in parts)


def _weights(sizes: Sizes, config: Config, width: int, reference: bool, processes: int) -> list[Part]:
    shards = processes if config.sharding == "full" else 1
    packed = sizes.packable if config.load_in_4bit else 0
    narrow = max(0, sizes.narrow - packed)
    frozen = packed * FOUR_BITS + narrow * width + (sizes.frozen - packed - narrow) * 4
    moments = OPTIMISER.get(config.optim, 8) * sizes.trained / (1 if config.sharding == "none" else processes)
    fewer = "lower lora_r" if sizes.adapted else "set lora_r, or sharding"
    if shards > 1:  # The embedding and the head stay whole, with their gradients.
        copies = Part("gathered weights", sizes.unlayered * (width if sizes.frozen else 8))
    else:
        copies = Part("trained weights in bf16", 2 * sizes.trained * (width == 2), fewer)
    return [
        Part("frozen weights", frozen / shards, "set load_in_4bit" if sizes.adapted and not packed else ""),
        Part("trained weights and gradients", 8 * sizes.trained / shards, fewer),
        Part("optimiser", moments, 'set optim = "adamw_8bit", or sharding'),
        Part("reference", 4 * sizes.trained * reference / shards, "set beta = 0, unless this is DPO"),
        copies,
    ]


def _update(sizes: Sizes, work: Work, config: Config, device: str, budget: int) -> list[Part]:
    """The largest micro-batch, cut as `batching` would cut it."""
    room = max(budget - work.prompt, work.prompt) // work.length
    rows = work.rows if work.whole else math.ceil(work.rows / math.ceil(work.rows / max(1, room)))
    groups = min(work.groups, max(1, budget // (work.prompt + rows * work.length)))
    written = groups * (work.reply_opening + rows * (work.length - work.reply_opening))
    opening = 0 if sizes.state else work.prompt_opening
    tokens = opening + groups * (work.prompt - opening) + written
    chunks = groups * (math.ceil(work.prompt / CHUNK) + rows * math.ceil(work.length / CHUNK))

    per_feature, stranded = BYTES_A_FEATURE[device, sizes.adapted]
    kept = tokens * sizes.features * per_feature + chunks * sizes.state * BYTES_A_STATE[device]
    remedy = "lower token_budget, or set activation_checkpointing"
    if config.activation_checkpointing:  # Each layer's input and cache, and all of one layer with its gradients
        kept = 4 * tokens * (sizes.layers * sizes.hidden + sizes.cache) + 2 * kept / sizes.layers
        remedy = "lower token_budget"
    head = 0  # A CPU's chunks of logits are too small to count.
    if device == "cuda":  # A trained head's gradient is made whole, in bf16 and then in fp32.
        head = 2 * min(written * sizes.vocabulary, GPU_CHUNK_LOGITS)
        head += 0 if sizes.frozen else 6 * sizes.vocabulary * sizes.hidden
    # Graphs keep their activations and their casts of the weights, beside those of any pass that is not replayed.
    replays = device == "cuda" and config.bf16 and not config.activation_checkpointing and config.sharding != "full"
    replays &= work.length <= MAX_SHARED_BRANCH and tokens <= min(budget, MAX_WORK / (sizes.trained + sizes.frozen))
    graphs = Part("CUDA graphs", replays * (kept + 2 * sizes.trained), remedy)
    holes = Part("holes in the heap", tokens * sizes.features * stranded, "lower token_budget")
    return [Part("activations", kept + head, remedy), graphs, holes]


def _decoding(sizes: Sizes, work: Work, width: int, budget: int, shares_keys: bool) -> tuple[float, float]:
    """The lines that are being written, and the passing memory for reading their prompts or picking their tokens."""
    length = work.length + (0 if shares_keys else work.prompt)
    groups = min(work.groups, max(1, budget * SAMPLING_HEADROOM // (4 * work.prompt + work.rows * length)))
    rows, read = groups * work.rows, groups * work.prompt
    lines = width * sizes.cache * (read + rows * length) + 4 * sizes.state * rows
    reading = read * (3 * sizes.cache + width * sizes.features / sizes.layers) + 4 * sizes.state * groups
    return lines, max(reading, 12 * rows * sizes.vocabulary)
