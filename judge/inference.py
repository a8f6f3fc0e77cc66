"""Loading a local judge's model, and reading the logits of the token that follows each of some prompts.

Shapes:  B  prompts     P  openings that they share     S, T  tokens     V  the vocabulary
         D  the hidden size     H  heads     E  a head's size
"""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.cache_utils import DynamicCache, DynamicLayer

from judge.types import JudgeUnusable

Ids = list[int]

CPU = torch.device("cpu")
# On AMD's processors MKL leaves AVX-512 unused, and oneDNN multiplies over twice as fast. On Intel's they are alike.
ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Known to go on from a cache, with no limit on a padded row's length. Another might ignore the cache in silence.
CAN_SHARE = {"llama", "qwen2", "qwen3", "smollm3"}
WORTH_SHARING = 0.75  # Of the tokens. If more are left, a second pass over the weights costs what is saved.

# transformers overrules flan-t5's config, finds that its head is not tied after all, and blames the config.
logging.getLogger("transformers.modeling_utils").addFilter(lambda record: "NOT tie them" not in record.getMessage())


def load_for_inference(kind: Any, source: str, device: torch.device, cpu_bf16: bool = False) -> Any:
    """With the model's own layers. The Hub's kernels need a network, and would change answers under one name."""
    # An older card or processor only emulates it.
    has_bf16 = cpu_bf16 and torch.cpu._is_avx512_bf16_supported() if device == CPU else _capability(device) >= (8, 0)
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    try:
        model = kind.from_pretrained(source, dtype=dtype, use_kernels=False, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise JudgeUnusable(f"cannot load {source!r}: {str(error).strip().splitlines()[0]}") from error
    if device == CPU:
        speed_up_layers(model)
    return model.to(device).eval().requires_grad_(False)


def _capability(device: torch.device) -> tuple[int, int]:
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).item()  # It fails on a card that this torch has no code for.
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise JudgeUnusable(f"torch cannot use this GPU ({cause}). Set CUDA_VISIBLE_DEVICES= for the CPU.") from error
    return torch.cuda.get_device_capability(device)


def speed_up_layers(model: Any) -> None:
    """On a CPU. The results are those of the layers' own `forward`, to rounding."""
    # glibc keeps as much free memory as twice the largest block, under 32 MB, that it has been given back. Otherwise
    # it returns every layer's activations to the system, and the next layer pays for a page fault every 4 kB.
    torch.empty(2**25 - 2**16, dtype=torch.uint8)
    for module in model.modules():
        if type(module) is NewGELUActivation:  # It spells the formula out, in eight passes over the activations.
            module.forward = partial(nn.functional.gelu, approximate="tanh")
        elif type(module) is nn.Linear and module.weight.dtype == torch.float32 and ONEDNN:
            module.forward = partial(_onednn_linear, module.weight, module.bias)  # type: ignore[method-assign]
        elif type(module).__name__ == "T5LayerCrossAttention" and model.dtype == torch.float32:
            module.EncDecAttention.forward = partial(_folded_attention, module.EncDecAttention)


def _onednn_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(inputs.contiguous(), weight, bias, "none", [], "")


def _folded_attention(module: Any, hidden: Tensor, **given: Any) -> tuple[Tensor, Any, Any]:
    """T5's cross-attention. A lone query [B, 1, D] is carried back through the keys' weights, and meets the prompt's
    states as they are. That spares their keys and values, which are a seventh of the work of reading a prompt."""
    if hidden.shape[1] > 1 or given.get("cache") is not None:
        return type(module).forward(module, hidden, **given)
    heads = module.n_heads, -1
    to_keys, to_values = module.k.weight.unflatten(0, heads), module.v.weight.unflatten(0, heads)  # [H, E, D]
    states = given["key_value_states"][:, None]  # [B, 1, S, D]
    queries = torch.einsum("bthe,hed->bthd", module.q(hidden).unflatten(2, heads), to_keys)
    mixed = nn.functional.scaled_dot_product_attention(queries, states, states, given["mask"], scale=1)  # [B, 1, H, D]
    return module.o(torch.einsum("bthd,hed->bthe", mixed, to_values).flatten(2)), None, None


def padded(rows: Sequence[Ids], device: torch.device, side: str) -> tuple[Tensor, Tensor]:
    """Ids and their mask, each [B, T]."""
    tensors = [torch.tensor(row).to(device, non_blocking=True) for row in rows]
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return pad(tensors), pad([*map(torch.ones_like, tensors)])


def plain_next_logits(model: Any, rows: Sequence[Ids]) -> Tensor:  # [B, V]
    is_seq2seq = model.config.is_encoder_decoder
    ids, mask = padded(rows, model.device, "right" if is_seq2seq else "left")
    extra: dict[str, Any] = {"position_ids": _positions(mask), "logits_to_keep": 1}
    if is_seq2seq:
        extra = {"decoder_input_ids": torch.full_like(ids[:, :1], model.config.decoder_start_token_id)}
    return model(input_ids=ids, attention_mask=mask, use_cache=False, **extra).logits[:, -1]


def next_logits(model: Any, rows: Sequence[Ids]) -> Tensor:  # [B, V]
    """`plain_next_logits`, with a text read once for all the orders and replies that follow it.

    An encoder cannot do that, as each of its tokens also sees those after it.
    """
    openings, parents = _openings(rows)
    rests = [row[len(openings[parent]) :] for row, parent in zip(rows, parents, strict=True)]
    is_worth_it = _area(openings) + _area(rests) <= WORTH_SHARING * _area(rows)
    if not (model.config.model_type in CAN_SHARE and is_worth_it and all(openings)):
        return plain_next_logits(model, rows)
    cache = DynamicCache(config=model.config)
    if any(type(layer) is not DynamicLayer for layer in cache.layers):
        return plain_next_logits(model, rows)

    # Padding goes before an opening and after a rest, so that none comes between a row's tokens.
    ids, mask = padded(openings, model.device, "left")  # [P, S]
    read = partial(model, cache=cache, use_cache=True)
    read(input_ids=ids, attention_mask=mask, position_ids=_positions(mask), logits_to_keep=1)
    cache.reorder_cache(index := torch.tensor(parents, device=model.device))
    ids, rest_mask = padded(rests, model.device, "right")  # [B, T]
    mask = torch.cat([mask[index], rest_mask], dim=1)  # [B, S + T]
    ends, end_of_row = (rest_mask.sum(1) - 1).unique(return_inverse=True)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": _positions(mask)[:, -ids.shape[1] :]}
    return read(**inputs, logits_to_keep=ends).logits[range(len(rows)), end_of_row]


def _openings(rows: Sequence[Ids]) -> tuple[list[Ids], list[int]]:
    """Rows that agree in a third of their tokens get one opening. Returns those, and the number of each row's."""
    openings: list[Ids] = []
    parents = [0] * len(rows)
    for number, row in sorted(enumerate(rows), key=lambda entry: entry[1]):
        pairs = zip(openings[-1] if openings else [], row[:-1], strict=False)
        if (common := len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))) >= len(row) / 3:
            openings[-1] = row[:common]
        else:
            openings.append(row[:-1])
        parents[number] = len(openings) - 1
    return openings, parents


def _area(rows: Sequence[Ids]) -> int:
    return len(rows) * max(map(len, rows))


def _positions(mask: Tensor) -> Tensor:
    return (mask.cumsum(1) - 1).clamp(min=0)
