from tests import tiny
from tests.parity import harness
from tests.scripted import script


def add(a: int, b: int) -> int:
    return a + b


def test_an_update_on_our_episodes_matches_trls_on_the_same_tokens_and_mask(model_folder, tmp_path, monkeypatch):
    def next_turn(context, noise):
        call = f'{{"tool": "add", "arguments": {{"a": {int(noise * 90)}, "b": 1}}}}'
        return call if context.count("Result") < 2 and noise < 0.7 else "So." * int(1 + noise * 5)

    script(monkeypatch, next_turn)
    monkeypatch.setattr(harness, "ROWS", [{"prompt": [{"role": "user", "content": f"Add {n}."}]} for n in range(6)])
    seen = []

    def spread(completion_ids, **_):
        seen.extend(completion_ids)
        return [sum(ids) % 11 / 4 for ids in completion_ids]

    monkeypatch.setattr(harness, "reward_funcs", lambda _: [spread])
    case = harness.Case("tools", {"max_completion_length": 200, "max_steps": 2}, sampled=True, tools=(add,))
    result = harness.compare(case, model_folder(), tmp_path)
    assert {ids.count(tiny.END_OF_TURN) for ids in seen} == {1, 3, 5}  # No call, one and two
    assert result.update_error < harness.TOLERANCE
