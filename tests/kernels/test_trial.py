"""The start-up trial can fail. Under a CPU's bf16 autocast, faults are planted in what a GPU would run."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from grpo import Config
from grpo.model import adapters
from grpo_kernels import attention, joined, linear, trial
from grpo_kernels.gpu.weights import keep_narrow
from grpo_kernels.lines import StaticLines
from grpo_kernels.paths import choose_paths
from grpo_kernels.score import plain_score, score
from grpo_kernels.trial import BYTES, MAX_ERROR, TEXT, Probe
from tests import tiny

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ProductsAsOnAGpu(TorchDispatchMode):
    """Factors in bf16 and sums in fp32. A CPU without bf16 instructions would take minutes over its own."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default) and args[0].dtype == torch.bfloat16:
            return operation(*(factor.float() for factor in args)).bfloat16()
        return operation(*args, **kwargs or {})


@pytest.fixture(params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def folder(request, model_folder):
    with ProductsAsOnAGpu() if request.param == "real" else nullcontext():
        yield REAL if request.param == "real" else model_folder()


@pytest.fixture
def probe(folder):
    return Probe.of(transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"])


def faults(chosen):
    return [warning for warning in chosen.warnings if "Triton" not in warning]  # That has no CPU to run on.


def in_bf16(faulty, right):
    """A GPU's kernels would not be at work in the fp32 check that comes first."""
    return lambda *args, **kwargs: (faulty if torch.is_autocast_enabled("cpu") else right)(*args, **kwargs)


def no_backward_pass(patch):
    mix = attention._mix
    patch.setattr(attention, "_mix", in_bf16(lambda *args: [part.detach() for part in mix(*args)], mix))
    return "sharing prompts in bf16 is off", "the gradient of short rows"


def ignored_tokens(patch):
    read = StaticLines._read
    patch.setattr(
        StaticLines, "_read", in_bf16(lambda lines, model, ids, at: read(lines, model, ids * 0 + 40, at), read)
    )
    return "sharing prompts in bf16 is off", "decoding"


def test_right_paths_pass_within_bounds_that_mean_something(folder, probe):
    chosen = choose_paths(tiny.load(folder), bf16=True, probe=probe)
    assert chosen.cuda_graphs and not faults(chosen)
    assert max(chosen.bounds.values()) < MAX_ERROR


@pytest.mark.parametrize("plant", [no_backward_pass, ignored_tokens])
def test_a_planted_fault_is_caught(plant, folder, probe, monkeypatch):
    path, part = plant(monkeypatch)
    (warning,) = faults(choose_paths(tiny.load(folder), bf16=True, probe=probe))
    assert warning.startswith(path) and part in warning


def test_a_model_that_amplifies_rounding_gets_no_wider_bound(model_folder, monkeypatch):
    results = trial.results

    def noisy(model, probe, bf16, *args, **kwargs):
        found = results(model, probe, bf16, *args, **kwargs)
        return {part: values * (1.5 if bf16 else 1) for part, values in found.items()}

    monkeypatch.setattr(trial, "results", noisy)
    chosen = choose_paths(tiny.load(model_folder()), bf16=True)
    assert set(chosen.bounds.values()) == {MAX_ERROR} and not chosen.shared_prompts


def test_a_run_probes_with_its_own_tokenizer_and_the_trial_leaves_no_trace(make_trainer, model_folder, monkeypatch):
    seen = []
    monkeypatch.setattr("grpo.model.load.choose_paths", lambda *args: seen.append(args[3]) or choose_paths(*args))
    make_trainer()
    assert TEXT.startswith(tiny.tokenizer().decode(seen[0].prompts[0] + seen[0].long[0], skip_special_tokens=True))

    model = tiny.load(model_folder())
    model.model.norm.weight.requires_grad_(False)
    before = [(name, weight.requires_grad, None) for name, weight in model.named_parameters()]
    choose_paths(model, bf16=True)
    assert [(name, weight.requires_grad, weight.grad) for name, weight in model.named_parameters()] == before


@pytest.mark.skipif(not linear.HAS_BF16, reason="this processor has no bf16")
@pytest.mark.parametrize("fault", [None, "products", "decoding"])
def test_a_cpu_multiplies_in_bf16_only_if_that_passes_the_trial(fault, make_trainer, monkeypatch):
    def logprobs(policy):
        return plain_score(policy.model, BYTES.prompts, BYTES.long, 1.0)[0]

    assert not make_trainer(cpu_bf16=True, out="small").policy.paths.bf16_products
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    rounded, join = linear._rounded, joined._joined
    if fault == "products":
        monkeypatch.setattr(linear, "_rounded", lambda rows: 30 * rounded(rows))
    if fault == "decoding":
        monkeypatch.setattr(
            joined, "_joined", lambda dtype, *layers: join(dtype, *layers[:: -1 if dtype == torch.bfloat16 else 1])
        )

    tried, exact = make_trainer(cpu_bf16=True).policy, make_trainer(out="exact").policy
    assert tried.paths.bf16_products == (not fault)
    assert [warning.startswith("cpu_bf16 is off") for warning in tried.paths.warnings] == [True] * bool(fault)
    assert torch.equal(logprobs(tried), logprobs(exact)) == bool(fault)


def adapted(folder, dtype, four_bits=False):
    """As it is loaded on a GPU."""
    config = Config(model=folder, lora_r=4, load_in_4bit=four_bits)
    options = adapters.quantization(config, adapted=True, bf16=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map="cpu", **options)
    model = adapters.unwrap(adapters.attach(model, config, None)).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data = 0.02 * torch.randn(weight.shape, generator=generator)
    keep_narrow(model)
    return model


def test_a_model_in_4_bits_keeps_its_fast_paths_under_the_usual_tolerance(folder, probe):
    chosen = choose_paths(adapted(folder, torch.bfloat16, four_bits=True), bf16=True, probe=probe)
    assert chosen.cuda_graphs and not faults(chosen)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5", "gemma2", "gpt2"])
def test_frozen_weights_in_bf16_give_what_their_fp32_copy_gives(architecture, bf16, tmp_path):
    folder, results = tiny.save_model(tmp_path, architecture, torch.bfloat16), []
    for dtype in (torch.bfloat16, torch.float32):
        model = adapted(folder, dtype)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            logprobs = score(model, BYTES.prompts, BYTES.short, 1.0)[0]
        gradients = torch.autograd.grad(
            logprobs.sum(), [weight for weight in model.parameters() if weight.requires_grad]
        )
        results.append((logprobs, torch.cat([part.flatten() for part in gradients])))
        assert (torch.bfloat16 in {weight.dtype for weight in model.parameters()}) == (dtype == torch.bfloat16)
    for found, expected in zip(*results, strict=True):
        # Loading in bf16 rounds the constant by which Gemma scales its embeddings.
        assert tiny.relative_error(found, expected) < (1e-5 if architecture != "gemma2" else 0.02 if bf16 else 1e-3)
