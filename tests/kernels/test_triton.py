"""The Triton kernels without a GPU. Triton reads TRITON_INTERPRET as it is imported, so each test is a process."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from grpo_kernels.head import Head, plain_token_logprobs, token_logprobs
from tests import tiny


def compare_with_the_twin(device):
    torch.manual_seed(0)
    for vocabulary, scale, softcap, autocast in [(248_320, 1, None, False), (50, 0.5, 3, False), (9000, 1, None, True)]:
        inputs = [torch.randn(shape, device=device) for shape in [(5, 8), (vocabulary, 8), (vocabulary,)]]
        if not softcap:
            inputs[2][: vocabulary // 20] = -torch.inf  # Banned tokens, which in the largest case fill a whole block
        hidden, weight, bias = (tensor.requires_grad_() for tensor in inputs)
        head, upstream = Head(weight, bias, scale, softcap), torch.randn(5, device=device)
        targets = torch.tensor([vocabulary - 1, *torch.randint(vocabulary // 20, vocabulary, (4,))], device=device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            fast = token_logprobs(hidden, head, targets, 0.7, triton=True)
            plain = plain_token_logprobs(head.logits(hidden), targets, 0.7)
        results = [(*pair, *torch.autograd.grad(pair[0], inputs, upstream)) for pair in (fast, plain)]
        assert all(tiny.relative_error(*pair) < (2e-2 if autocast else 1e-4) for pair in zip(*results, strict=True))


def compile_for_an_h100():
    import triton
    from triton.backends.compiler import GPUTarget

    from grpo_kernels.gpu import triton_head

    for kernel in (triton_head.forward_kernel, triton_head.backward_kernel):
        for dtype, capped in (("*bf16", False), ("*fp32", True)):
            constants = {"CAPPED": capped, "BLOCK": triton_head.BLOCK}
            types = {"raw": dtype, "targets": "*i64", "size": "i32"} | dict.fromkeys(constants, "constexpr")
            types |= dict.fromkeys(("scale", "softcap", "temperature"), "fp32")
            source = triton.compiler.ASTSource(
                kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants
            )
            built = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": triton_head.WARPS})
            assert "sm_90" in built.asm["ptx"] and built.asm["cubin"]


@pytest.mark.skipif(not find_spec("triton"), reason="Triton has Linux builds only")
@pytest.mark.parametrize(("call", "interpret"), [("compare_with_the_twin('cpu')", "1"), ("compile_for_an_h100()", "0")])
def test_the_kernels(call, interpret, tmp_path, pytestconfig):
    env = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"from tests.kernels.test_triton import *; {call}"]
    done = subprocess.run(command, env=env, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
