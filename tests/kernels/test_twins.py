"""Each fast path against its plain twin."""

import pytest
import torch
import transformers

from grpo_kernels import choose, packed
from grpo_kernels import head as head_module
from grpo_kernels import linear as linear_module
from grpo_kernels.decode import Sampling, decode, pick, plain_decode
from grpo_kernels.head import Head, plain_token_logprobs, token_logprobs
from grpo_kernels.linear import linear, speed_up_layers
from grpo_kernels.lines import StaticLines, lines_for
from grpo_kernels.paths import choose_paths
from grpo_kernels.prefix import checkpoint_activations, prefill
from grpo_kernels.score import plain_score, score
from grpo_kernels.trial import BYTES, fp32_fault
from tests import tiny

FORKABLE = ["llama", "qwen3", "qwen3_5", "qwen3_5_vision", "gemma2", "gemma3", "gpt2"]
OPENING = list(range(10, 40))
TREES = {
    "uneven": (
        [[7]] * 3 + [[8, 9, 10, 11, 12, 13, 14, 15, 16]] * 3 + [[20, 21]],
        [[5], [6, 7, 8, 9, 10, 11, 12, 13], [6, 7], [30, 31, 32, 33], [30, 31, 34], [30, 31, 32, 33], [9, 9, 9]],
    ),
    "common opening": ([OPENING] * 2 + [[*OPENING, 5, 6, 7, 8]] * 2, [[5, 6, 7], [8], [9, 10, 11, 2], [9, 10, 12, 2]]),
    "all the same": ([OPENING] * 3, [[5, 6, 2]] * 3),
    "single tokens": ([[5], [5], [6]], [[7], [8], [9]]),
    "one-token branches": ([[5, 6]] * 2, [[7, 2], [8, 2]]),
}


@pytest.fixture(autouse=True)
def _tiny_layers_take_the_real_path(monkeypatch):
    monkeypatch.setattr(linear_module, "MIN_WEIGHTS", 0)


def value_and_gradient(function, model, prompts, completions):
    model.zero_grad(set_to_none=False)  # So the first call finds no `.grad`, and later ones add to one.
    logprobs, entropy = function(model, prompts, completions, 0.7)
    (logprobs * torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0))).sum().backward()
    return logprobs.detach(), entropy, torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("architecture", FORKABLE)
def test_shared_scoring_equals_row_by_row(architecture, checkpointing, model_folder):
    plain, fast = tiny.load(model_folder(architecture)), tiny.load(model_folder(architecture))
    speed_up_layers(fast)
    assert fp32_fault(fast, BYTES, score, lines_for(fast)) is None
    if checkpointing:
        checkpoint_activations(fast)
    for name, rows in TREES.items():
        pairs = zip(value_and_gradient(score, fast, *rows), value_and_gradient(plain_score, plain, *rows), strict=True)
        assert max(tiny.relative_error(*pair) for pair in pairs) < 2e-5, name


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_the_attention_that_a_gpu_takes_equals_row_by_row(architecture, model_folder, monkeypatch):
    for module in ("attention", "prefix"):
        monkeypatch.setattr(f"grpo_kernels.{module}.is_fused", lambda _: False)
    test_shared_scoring_equals_row_by_row(architecture, True, model_folder)
    test_the_step_that_a_gpu_captures_is_right_when_its_buffers_are_used_again(architecture, model_folder)


def tokens_read(model, work):
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].shape))
    work()
    return counts


def test_a_prompt_is_read_once_whatever_the_size_of_its_group(model_folder):
    model = tiny.load(model_folder())
    completions = [[50 + row, 6, 7] for row in range(16)]
    assert tokens_read(model, lambda: score(model, [OPENING] * 16, completions, 1.0)) == [(1, 30), (16, 2)]


def kept(model, rows=TREES["common opening"]):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        score(model, *rows, 1.0)
    return sum(sizes)


def test_a_prompts_keys_are_not_copied_for_its_rows(model_folder):
    model = tiny.load(model_folder())

    def cost_of_more_rows(prompt):
        few, many = (kept(model, ([prompt] * n, [[50 + row, 6, 7] for row in range(n)])) for n in (4, 16))
        return many - few

    assert cost_of_more_rows(OPENING * 4) == cost_of_more_rows(OPENING)


def test_checkpointing_keeps_fewer_activations(model_folder):
    model = tiny.load(model_folder("qwen3_5"))
    everything = kept(model)
    checkpoint_activations(model)
    assert kept(model) < everything / 4


@pytest.mark.parametrize("sampling", [{}, {"top_k": 2}, {"top_p": 0.3, "temperature": 0.5}], ids=str)
@pytest.mark.parametrize("architecture", FORKABLE)
def test_cached_decoding_equals_decoding_afresh(architecture, sampling, model_folder):
    model = tiny.load(model_folder(architecture))
    sampling = Sampling(frozenset(range(0, tiny.VOCAB, 7)), **sampling)
    for prompts, _ in (TREES["uneven"], TREES["common opening"]):
        noise = torch.rand(len(prompts), 10, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        noise[1, :4] = noise[0, :4]  # Two rows that go together, then part.
        fast, plain = decode(model, prompts, noise, sampling), plain_decode(model, prompts, noise, sampling)
        assert [draw.ids for draw in fast] == [draw.ids for draw in plain]
        for ours, twin in zip(fast, plain, strict=True):
            assert ours.logprobs == pytest.approx(twin.logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_the_step_that_a_gpu_captures_is_right_when_its_buffers_are_used_again(architecture, model_folder):
    model, memory, sampling = tiny.load(model_folder(architecture)), StaticLines(graphs=True), Sampling({5, 9, 40, 77})
    generator, addresses = torch.Generator().manual_seed(0), set()
    for prompts in ([OPENING, [5, 6], [7]], [[8, 9, 10]], [[11], OPENING[:20]]):
        noise = torch.rand(4 * len(prompts), 36, dtype=torch.float64, generator=generator)
        noise[1, :4] = noise[0, :4]
        rows = [prompt for prompt in prompts for _ in range(4)]
        fast, plain = decode(model, rows, noise, sampling, memory=memory), plain_decode(model, rows, noise, sampling)
        assert [draw.ids for draw in fast] == [draw.ids for draw in plain]
        assert fast[0].logprobs == pytest.approx(plain[0].logprobs, abs=1e-4)
        addresses.add(tuple(buffer.data_ptr() for layer in memory._buffers for buffer in layer))
        with torch.no_grad():
            for weight in model.parameters():  # As an update would
                weight *= 1.05
    assert len(addresses) == 1


def test_buffers_and_so_graphs_outlast_turns_and_tasks_of_other_shapes(model_folder):
    model, memory, sampling = tiny.load(model_folder("qwen3_5")), StaticLines(graphs=True), Sampling({5, 9, 40, 77})
    first_turn, later_turn = [OPENING] * 4 + [[5, 6]] * 4, [[*OPENING, 20 + row] for row in range(7)]
    inputs = []
    for rows, length in [(first_turn, 12), (later_turn, 7), (later_turn[:2], 3), (first_turn, 5)] * 2:
        noise = torch.rand(len(rows), length, dtype=torch.float64, generator=torch.Generator().manual_seed(length))
        fast, plain = decode(model, rows, noise, sampling, memory=memory), plain_decode(model, rows, noise, sampling)
        assert [draw.ids for draw in fast] == [draw.ids for draw in plain]
        inputs.append(memory._inputs)
    assert all(buffer is inputs[1] for buffer in inputs[1:])


def test_calls_that_are_too_unlike_do_not_add_up_their_buffers(model_folder):
    model, memory = tiny.load(model_folder()), StaticLines(graphs=True)
    for widths, length in (([1] * 16, 2), ([2], 400), ([1] * 16, 2)):
        with torch.no_grad():
            memory.start(model, prefill(model, [[5, 6 + row] for row in range(len(widths))])[1], widths, length)
        assert memory._keys_values[0].shape[::2] == (sum(widths), length)


def test_finished_rows_leave_the_batch(model_folder):
    model, draws = tiny.load(model_folder()), []
    noise = torch.rand(8, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(frozenset(range(0, tiny.VOCAB, 5)))
    shapes = tokens_read(model, lambda: draws.extend(decode(model, [OPENING] * 8, noise, sampling)))
    assert len({len(draw.ids) for draw in draws}) > 2
    assert shapes[0] == (1, 30)
    assert sum(rows for rows, _ in shapes[1:]) <= sum(len(draw.ids) - 1 for draw in draws)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 5, 1.0), (1.4, 0, 0.7), (0.9, 6, 0.8)]
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_draws_from(temperature, top_k, top_p, monkeypatch):
    monkeypatch.setattr("grpo_kernels.decode.BLOCK", 5)
    logits = 2 * torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    expected = transformers.TemperatureLogitsWarper(temperature)(None, logits)
    expected = transformers.TopKLogitsWarper(top_k or 12)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).softmax(-1)[0]
    grid = torch.arange(10_000, dtype=torch.float64) / 10_000
    lines, sampling = torch.zeros(len(grid), dtype=torch.long), Sampling(frozenset(), temperature, top_k, top_p)
    tokens, logprobs = (part.tolist() for part in pick(logits, lines, grid, sampling))
    shares = torch.tensor(tokens).bincount(minlength=12) / len(grid)
    assert torch.allclose(shares, expected, atol=2e-4)
    assert not shares[expected == 0].any()
    assert logprobs == pytest.approx((logits[0] / temperature).log_softmax(0)[tokens].tolist(), abs=1e-6)


@pytest.mark.parametrize("autocast", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("bias", "scale", "softcap"), [(False, 1.0, None), (True, 0.5, 1.5)])
def test_chunked_head_equals_the_whole(bias, scale, softcap, autocast, monkeypatch):
    monkeypatch.setattr(head_module, "CPU_CHUNK_LOGITS", 0)
    monkeypatch.setattr(head_module, "MIN_WIDTH", 16)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(11, 8), (50, 8), (50,)][: 2 + bias]]
    head, targets = Head(inputs[1], inputs[2] if bias else None, scale, softcap), torch.randint(50, (11,))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        fast = token_logprobs(inputs[0], head, targets, 0.7)
        plain = plain_token_logprobs(head.logits(inputs[0]), targets, 0.7)
    upstream = torch.randn(11)
    results = [(*pair, *torch.autograd.grad(pair[0], inputs, upstream)) for pair in (fast, plain)]
    assert max(tiny.relative_error(*pair) for pair in zip(*results, strict=True)) < (1e-2 if autocast else 1e-5)


@pytest.mark.parametrize("rows", [3, 1100])
def test_the_head_adds_to_a_gradient_that_is_there_and_allows_chunks_of_banned_tokens(rows):
    torch.manual_seed(0)
    hidden, weight = torch.randn(rows, 128, requires_grad=True), (0.3 * torch.randn(2000, 128)).requires_grad_()
    head = Head(weight, torch.zeros(2000).masked_fill(torch.arange(2000) < 700, -torch.inf))
    targets, upstream = torch.randint(700, 2000, (rows,)), tuple(torch.randn(2, rows))
    plain = plain_token_logprobs(head.logits(hidden), targets, 0.7)
    expected = *plain, *torch.autograd.grad(plain, [hidden, weight], upstream)
    weight.grad = gradient = torch.ones_like(weight)
    fast = token_logprobs(hidden, head, targets, 0.7)
    torch.autograd.backward(fast, upstream)
    found = *fast, hidden.grad, gradient - 1
    assert max(tiny.relative_error(*pair) for pair in zip(found, expected, strict=True)) < 1e-5


@pytest.mark.parametrize("onednn", {False, hasattr(torch.ops.mkldnn, "_linear_pointwise")})
@pytest.mark.parametrize("rows", [5, 50])
def test_cpu_products_equal_plain_ones(rows, onednn, monkeypatch):
    monkeypatch.setattr(linear_module, "ONEDNN", onednn)
    monkeypatch.setattr(linear_module, "SLOW_MKL", onednn)
    torch.manual_seed(0)
    tensors = [torch.randn(shape, requires_grad=True) for shape in [(rows, 3, 256), (300, 256), (300,)]]
    fast, plain = (f(tensors[0].transpose(0, 1), *tensors[1:]) for f in (linear, torch.nn.functional.linear))
    upstream = torch.randn(3, rows, 300)
    results = [(out, *torch.autograd.grad(out, tensors, upstream)) for out in (fast, plain)]
    assert max(tiny.relative_error(*pair) for pair in zip(*results, strict=True)) < 1e-5
    inputs, weight, _ = tensors
    weight.grad = torch.ones_like(weight)  # A gradient that is there is added to in place.
    linear(inputs.transpose(0, 1), weight).backward(upstream)
    assert tiny.relative_error(weight.grad, 1 + results[1][2]) < 1e-5


def test_lean_layers_keep_fewer_activations(model_folder):
    model = tiny.load(model_folder())
    everything = kept(model)
    speed_up_layers(model)
    assert kept(model) < 0.75 * everything


def test_the_head_keeps_no_logits_for_the_backward_pass():
    sizes, weight = [], torch.randn(300, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        token_logprobs(torch.randn(200, 4), Head(weight), torch.zeros(200, dtype=torch.long), 1.0)
    assert max(sizes) == weight.numel()


def test_the_probe_notices_a_model_that_does_more_to_its_logits(model_folder):
    model = tiny.load(model_folder())
    model.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits)
    assert "off by" in choose_paths(model, bf16=False).warnings[0]


@pytest.mark.parametrize("checkpointing", [False, True], ids=["kept", "recomputed"])
@pytest.mark.parametrize("block", [4, 64, None])  # Without blocks, as for a sharded model's long rows
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_packed_scoring_equals_row_by_row(architecture, block, checkpointing, model_folder, monkeypatch):
    monkeypatch.setattr(packed, "BLOCK", block)
    plain, fast = tiny.load(model_folder(architecture)), tiny.load(model_folder(architecture))
    speed_up_layers(fast)
    assert choose_paths(fast, bf16=False).packed_rows
    if checkpointing:
        checkpoint_activations(fast)
    for name, rows in TREES.items():
        found, expected = (
            value_and_gradient(packed.packed_score, fast, *rows),
            value_and_gradient(plain_score, plain, *rows),
        )
        assert max(map(tiny.relative_error, found, expected)) < 2e-5, name


def test_packing_reads_each_node_of_the_tree_once_and_is_only_for_plain_attention(model_folder):
    model = tiny.load(model_folder())
    assert tokens_read(model, lambda: packed.packed_score(model, *TREES["common opening"], 1.0)) == [(1, 30 + 4 + 4)]
    assert not any(packed.can_pack(tiny.load(model_folder(name)).config) for name in ("qwen3_5", "gemma2", "gpt2"))


REPLIES = [[9, 8, 20, 5], [9, 8, 21, 30, 31, 40, 5], [9, 8, 21, 30, 31, 41, 5], [9, 8, 21, 32, 5], [9, 8, 22, 5]]


@pytest.mark.parametrize("architecture", ["llama", "packed llama", "packed qwen3", "qwen3_5", "gemma2", "gpt2"])
def test_choosing_among_replies_equals_a_pass_for_every_fork(architecture, model_folder):
    is_packed, _, architecture = architecture.rpartition(" ")
    model, tree = tiny.load(model_folder(architecture)), choose.tree_of([*REPLIES, REPLIES[0]])
    prompts = [[*range(10, 30), *range(40, 40 + length)] for length in (1, 7, 7)]
    found = torch.tensor(choose.choose(model, prompts, [tree] * len(prompts), bool(is_packed)))
    assert torch.allclose(found, torch.tensor(choose.plain_choose(model, prompts, [tree] * len(prompts))), atol=1e-5)
    assert torch.allclose(found.sum(1), torch.ones(3)) and found[:, 0].equal(found[:, -1]) and found.std(0).min() > 0


@pytest.mark.parametrize("is_packed", [False, True])
def test_each_prompt_may_have_its_own_replies(is_packed, model_folder):
    model, text = tiny.load(model_folder()), list(range(10, 30))
    prompts = [[*text, 40], [*text, 41, 42], [*text, 43]]
    trees = list(map(choose.tree_of, (REPLIES, [[6, 7, 8, 5], [6, 7, 9, 5]], [[6, 5]])))
    found, exact = choose.choose(model, prompts, trees, is_packed), choose.plain_choose(model, prompts, trees)
    assert all(row == pytest.approx(other, abs=1e-5) for row, other in zip(found, exact, strict=True))


def test_rows_of_middling_length_are_packed_only_if_that_saves_tokens():
    prompts = [[number] * 250 for number in range(2) for _ in range(16)]
    even, uneven = ([[row] * (12 if row % step == 0 else 2) for row in range(32)] for step in (1, 16))
    assert packed.repays_packing(prompts, uneven) and not packed.repays_packing(prompts, even)
    assert not packed.repays_packing([prompt * 3 for prompt in prompts], uneven)


def test_an_unlikely_part_of_the_tree_is_not_read(model_folder, monkeypatch):
    model, tree = tiny.load(model_folder()), choose.tree_of(REPLIES)
    monkeypatch.setattr(choose, "NEGLIGIBLE", 0.9)
    (found,), (exact,) = (work(model, [[7, 6]], [tree]) for work in (choose.choose, choose.plain_choose))
    assert found == pytest.approx([exact[0], *[sum(exact[1:4]) / 3] * 3, exact[4]], abs=1e-6)
    assert tokens_read(model, lambda: choose.choose(model, [[7, 6]], [tree])) == [(1, 4)]


def test_products_in_bf16_are_near_those_in_fp32_and_so_are_their_gradients(model_folder, monkeypatch):
    monkeypatch.setattr(linear_module, "THIN", 0)
    plain, rounded = tiny.load(model_folder()), tiny.load(model_folder())
    speed_up_layers(rounded, bf16=True)
    for weight in rounded.parameters():
        weight.grad = torch.zeros_like(weight)
    results = []
    for model in (rounded, plain):
        logprobs = score(model, *TREES["common opening"], 1.0)[0]
        logprobs.sum().backward()
        results.append((logprobs.detach(), torch.cat([weight.grad.flatten() for weight in model.parameters()])))
    assert all(1e-6 < tiny.relative_error(*pair) < 0.02 for pair in zip(*results, strict=True))
