"""Stand-ins for compiled kernels on the simulated GPU.

Those for flash-attention have the signatures of flash-attn 2.8 and of version 3, refuse what those refuse, and are one
launch each way. transformers finds them as it would the real packages.
"""

import sys
import tempfile
from collections import Counter
from importlib.machinery import ModuleSpec
from itertools import pairwise
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

calls = Counter()  # By package, and whether with gradients. A replayed graph makes none.


def _sequences(q, k, query_bounds, key_bounds, most_queries, most_keys):
    query_bounds, key_bounds = query_bounds.tolist(), key_bounds.tolist()
    # The real kernels would leave the other rows of their results unwritten.
    assert (query_bounds[0], query_bounds[-1], key_bounds[0], key_bounds[-1]) == (0, len(q), 0, len(k))
    for queries, keys in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        assert 0 <= queries[1] - queries[0] <= most_queries and 0 <= keys[1] - keys[0] <= most_keys
        if queries[1] > queries[0]:
            yield slice(*queries), slice(*keys)


def _weights(q, k, scale, causal, window):
    """[H, Q, S]. The last query lines up with the last key."""
    scores = torch.einsum("qhe,she->hqs", q, k) * scale
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) & causal | (behind > window) & (window >= 0)
    return scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num(0.0)


def _for_each_head(q, k, v):
    return q.float(), *(part.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))


@torch.library.custom_op("simulated::flash", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, most: list[int], scale: float, mask: list[int]
) -> Tensor:
    mixed, (q, k, v) = torch.empty_like(q), _for_each_head(q, k, v)
    for queries, keys in _sequences(q, k, cu_q, cu_k, *most):
        mixed[queries] = torch.einsum(
            "hqs,she->qhe", _weights(q[queries], k[keys], scale, bool(mask[0]), mask[1]), v[keys]
        )
    return mixed


@torch.library.custom_op("simulated::flash_backward", mutates_args=())
def _backward(
    d_mixed: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, most: list[int], scale: float,
    mask: list[int],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dtype, key_heads, (q, k, v) = q.dtype, k.shape[1], _for_each_head(q, k, v)
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    for queries, keys in _sequences(q, k, cu_q, cu_k, *most):
        weights, upstream = _weights(q[queries], k[keys], scale, bool(mask[0]), mask[1]), d_mixed[queries].float()
        d_weights = torch.einsum("qhe,she->hqs", upstream, v[keys])
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        d_q[queries] = torch.einsum("hqs,she->qhe", d_scores, k[keys])
        d_k[keys] = torch.einsum("hqs,qhe->she", d_scores, q[queries])
        d_v[keys] = torch.einsum("hqs,qhe->she", weights, upstream)
    return d_q.to(dtype), *(part.unflatten(1, (key_heads, -1)).sum(2).to(dtype) for part in (d_k, d_v))


def _keep(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:5])
    ctx.rest = inputs[5:]


_forward.register_autograd(
    lambda ctx, d_mixed: (*_backward(d_mixed, *ctx.saved_tensors, *ctx.rest), *[None] * 5), setup_context=_keep
)


def attend(package, q, k, v, cu_q, cu_k, most_queries, most_keys, scale, causal, window_size, softcap):
    if not (q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)):
        raise RuntimeError("FlashAttention only supports fp16 and bf16, and the same for queries, keys and values")
    if q.shape[2] > 256 or (package == "flash_attn_interface" and q.shape[2] % 8):
        raise RuntimeError("FlashAttention only supports a head size of at most 256, and a multiple of 8")
    assert q.dim() == 3 and k.shape == v.shape and k.shape[2] == q.shape[2] and q.shape[1] % k.shape[1] == 0
    assert all(bounds.dtype == torch.int32 and bounds.is_contiguous() for bounds in (cu_q, cu_k))
    assert all(tensor.is_cuda for tensor in (q, k, v, cu_q, cu_k)) and not softcap
    calls[package, torch.is_grad_enabled() and q.requires_grad] += 1
    most, mask = [int(most_queries), int(most_keys)], [int(causal), window_size[0]]
    return _forward(q, k, v, cu_q, cu_k, most, scale or q.shape[2] ** -0.5, mask)


def varlen_2(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    assert not dropout_p and alibi_slopes is None and block_table is None and not return_attn_probs
    assert max_seqlen_q > 1 or q.shape[1] == k.shape[1] or len(q) == len(cu_seqlens_q) - 1  # It would reshape `q`.
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attend("flash_attn", q, k, v, *lengths, softmax_scale, causal, window_size, softcap)


def varlen_3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None, softmax_scale=None,
    causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), attention_chunk=0,
    softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0,
):  # fmt: skip
    assert seqused_q is seqused_k is qv is q_descale is k_descale is v_descale is None and not attention_chunk
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return attend("flash_attn_interface", q, k, v, *lengths, softmax_scale, causal, window_size, softcap)


def _on_whole_rows(varlen):
    def flash_attn_func(q, k, v, **options):
        bounds = [torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * part.shape[1] for part in (q, k)]
        flat = [part.flatten(0, 1) for part in (q, k, v)]
        return varlen(*flat, *bounds, q.shape[1], k.shape[1], **options).view(q.shape)

    return flash_attn_func


def _add_module(name, **members):
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None))


def install():
    from transformers import modeling_flash_attention_utils as theirs
    from transformers.utils import import_utils

    install.folder = folder = tempfile.TemporaryDirectory()
    sys.path.append(folder.name)
    packages = (
        ("flash_attn", "flash-attn", "2.8.3", varlen_2),
        ("flash_attn_interface", "flash-attn-3", "3.0", varlen_3),
    )
    for package, name, version, varlen in packages:
        functions = {"flash_attn_varlen_func": varlen, "flash_attn_func": _on_whole_rows(varlen)}
        _add_module(package, **functions, flash_attn_with_kvcache=None)
        (info := Path(folder.name, f"{name.replace('-', '_')}-{version}.dist-info")).mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "top_level.txt").write_text(package)
    _add_module("flash_attn.bert_padding", pad_input=theirs._pad_input, unpad_input=theirs._unpad_input)
    for remembered in vars(import_utils).values():  # What is installed, and whether there is a GPU
        if hasattr(remembered, "cache_clear"):
            remembered.cache_clear()

    from grpo_kernels import head
    from grpo_kernels.gpu import triton_head

    triton_head.read_logits, triton_head.logits_gradient = head.read_logits, head.logits_gradient
