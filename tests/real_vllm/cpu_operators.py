"""A vLLM plugin: plain PyTorch for the compiled CPU operators that its CUDA wheel lacks. Their names are private.

A cache is [blocks, heads, places in a block, D]. A token's slot is its block times the block's size, plus its place.
"""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention, silu


def find_slots(starts, positions, tables, slots, block_size):
    rows = torch.repeat_interleave(starts.diff().long())
    used = positions[: len(rows)]
    slots[: len(rows)] = tables[rows, used // block_size].long() * block_size + used % block_size


def store(keys, values, key_cache, value_cache, slots, *_, **__):
    tokens = (slots >= 0).nonzero().flatten()  # Padding has no slot.
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places] = keys[tokens]
    value_cache[blocks, :, places] = values[tokens]


def attention(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    size = key_cache.shape[2]
    for (start, end), length, table in zip(pairwise(query_start_loc.tolist()), seq_lens, block_table, strict=False):
        positions = torch.arange(length)
        blocks, places = table[positions // size].long(), positions % size
        parts = query[start:end], key_cache[blocks, :, places], value_cache[blocks, :, places]  # [tokens, heads, D]
        sees = positions <= positions[start - end :, None]
        by_head = [part.transpose(0, 1) for part in parts]
        output[start:end] = scaled_dot_product_attention(*by_head, sees, scale=scale, enable_gqa=True).transpose(0, 1)


def gated(output, both):
    half = output.shape[-1]
    output[...] = silu(both[..., :half]) * both[..., half:]


def register():
    from vllm import _custom_ops

    torch.ops._C.init_cpu_memory_env = lambda _: None
    torch.ops._C.compute_slot_mapping_kernel_impl = find_slots
    torch.ops._C.silu_and_mul = gated
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.zeros(1)
    _custom_ops.cpu_attn_reshape_and_cache = store
    _custom_ops.cpu_attention_with_kv_cache = attention
