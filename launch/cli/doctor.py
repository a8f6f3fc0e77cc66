"""`grpo doctor`: which fast paths work on this machine, and what to install for the others."""

from argparse import Namespace
from typing import Any

import torch
import transformers

from grpo.config import Config
from grpo.model.load import TOKEN_BUDGETS, load_policy, load_text
from grpo.model.processes import Processes, has_bf16_gpu, has_gpu, say_what_is_not_used
from grpo_kernels.paths import Paths, add_bf16_products, choose_paths
from grpo_kernels.trial import BYTES
from launch.cli.flags import version_of

PACKAGES = "torch transformers accelerate triton kernels flash-attn flash-attn-3 fla-core causal-conv1d".split()
EXTRA = 'pip install -c constraints.txt ".[gpu]"'


def run_doctor(args: Namespace) -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cuda, bf16 = has_gpu(), has_bf16_gpu()
    say_what_is_not_used()
    gpu = cuda and f"{torch.cuda.get_device_name()}, {'bf16' if bf16 else 'fp32'}"
    print(gpu or f"CPU, {torch.get_num_threads()} threads")
    print(", ".join(f"{name} {version_of(name)}" for name in PACKAGES))
    if args.model:
        config = Config(model=args.model, cpu_bf16=True)
        paths = load_policy(config, load_text(config), Processes()).paths
    else:
        model = small_qwen().to("cuda" if cuda else "cpu")
        paths = choose_paths(model, bf16, replay_budget=TOKEN_BUDGETS["cuda"])
        add_bf16_products(paths, model, BYTES)
    print(f"\nChecked against their plain twins, on {args.model or 'a small random Qwen3.5'}:")
    for name, active, advice in _rows(paths, cuda, bf16):
        print(f"  {name:<34}{'on' if active else f'off: {advice}'}")
    print(f"Attention is {paths.attention}.")
    for tokens, timing in paths.pass_seconds.items():
        print(f"A pass of {tokens} tokens takes {', '.join(f'{1e3 * s:.1f} ms {way}' for way, s in timing.items())}.")
    for warning in paths.warnings:
        print(f"Failed: {warning}.")
    return int(bool(paths.warnings))


def small_qwen(**changes: Any) -> Any:
    """Two layers with Qwen3.5-0.8B's heads, so that the same kernels are compiled, and nothing to download."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 20_000, "num_hidden_layers": 2} | changes
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16}
    config = transformers.Qwen3_5TextConfig(**sizes, **heads, layer_types=["linear_attention", "full_attention"])
    return transformers.Qwen3_5ForCausalLM(config).eval()


def _rows(paths: Paths, cuda: bool, bf16: bool) -> list[tuple[str, bool, str]]:
    unsuited = "not for this architecture"
    no_bf16 = "needs AVX-512's bf16, and a model that gains by it and passes the trial"
    on_a_gpu = [
        ("flash-attention", "flash" in paths.attention, f"try {EXTRA}, and this command with a network"),
        ("flash-linear-attention (Qwen3.5)", "fla" in paths.recurrent_kernels, f"try {EXTRA}"),
        ("causal-conv1d (Qwen3.5)", "causal_conv1d" in paths.recurrent_kernels, "try pip install causal-conv1d"),
        ("Triton head", paths.triton_head, "needs Triton and a C compiler"),
        ("CUDA graphs in decoding", paths.cuda_graphs, "see below" if paths.shared_keys else unsuited),
        ("CUDA graphs of whole passes", bool(paths.replayed_tokens), "see below" if paths.shared_keys else unsuited),
    ]
    return [
        ("one pass a prompt", paths.shared_prompts, unsuited),
        ("shared keys, static decoding", paths.shared_keys, unsuited),
        ("packed short rows", paths.packed_rows, "only on a CPU" if cuda else unsuited),
        ("joined projections in decoding", paths.joined_decoding, "only on a CPU" if cuda else unsuited),
        ("large products in bf16", paths.bf16_products, "only on a CPU" if cuda else no_bf16),
        *((name, active, advice if bf16 else "needs an NVIDIA GPU with bf16") for name, active, advice in on_a_gpu),
    ]
