"""`grpo/minimal.py` makes the trainer's update and TRL's, and learns. As a script, this is one of its ranks."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from grpo import minimal
from tests import tiny
from tests.grpo.test_processes import finish, free_port, start
from tests.parity import harness
from tests.services import service

SETTINGS = {"max_steps": 4, "num_iterations": minimal.UPDATES_PER_STEP, "beta": minimal.BETA, "temperature": 1.0}
CASE = harness.Case("minimal", SETTINGS | {"max_grad_norm": 1.0, "learning_rate": 0.5})
PROMPTS = 2  # In a step, so that two processes can have one each


def weights_after_each_step(folder):
    """On the completions and rewards that the harness gives the other two."""
    accelerator, model, reference = minimal.load(folder)
    policy, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), CASE.settings["learning_rate"]))
    weights, spread = [tiny.flat(model)], harness.reward_funcs(CASE)[0]
    for step in range(2):
        groups, rewards = [], []
        state = SimpleNamespace(state=SimpleNamespace(global_step=step * minimal.UPDATES_PER_STEP))
        for row in harness.ROWS[step * PROMPTS :][:PROMPTS][accelerator.process_index :: accelerator.num_processes]:
            prompts = [row["prompt"]] * harness.GENERATIONS
            drawn = harness.fixed_completions(CASE)(prompts, state)
            replies = pad_sequence(list(map(torch.tensor, drawn["completion_ids"])), batch_first=True, padding_value=-1)
            groups.append(minimal.Group(torch.tensor(drawn["prompt_ids"][0]), replies.clamp(min=0), replies >= 0))
            rewards.append(torch.tensor(spread(drawn["completion_ids"], prompts)))
        minimal.update(accelerator, policy, reference, optimizer, groups, rewards)
        weights.append(tiny.flat(model))
    return torch.stack(weights)


@pytest.mark.parametrize(("architecture", "processes"), [("llama", 1), ("qwen3_5", 1), ("llama", 2)])
def test_its_update_is_the_trainers_and_trls(architecture, processes, model_folder, tmp_path, monkeypatch):
    folder, first_reward = model_folder(architecture), harness.reward_funcs(CASE)[:1]
    monkeypatch.setattr(harness, "PROMPTS", PROMPTS)
    monkeypatch.setattr(harness, "reward_funcs", lambda _: first_reward)
    if processes == 1:
        found = weights_after_each_step(folder)
    else:
        meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        command = [sys.executable, "-m", "tests.parity.test_minimal", folder, tmp_path]
        outcomes = finish(*(start(command, **meeting, RANK=rank, LOCAL_RANK=rank) for rank in "01"))
        assert not any(status for _, status in outcomes), outcomes
        found, other = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
        assert found.equal(other)

    ours, history, rollout = harness.run_ours(CASE, folder, tmp_path / "ours")
    theirs, _ = harness.run_trl(CASE, folder, tmp_path / "trl", rollout)
    assert any(step["clip_ratio/region_mean"] for step in history) and history[-1]["kl"] > 0
    for expected in (ours, theirs):
        updates = torch.stack(expected[:: minimal.UPDATES_PER_STEP]).diff(dim=0)
        assert max(map(tiny.relative_error, found.diff(dim=0), updates)) < harness.TOLERANCE


def test_a_reply_that_the_judge_failed_on_is_left_out_of_its_group():
    assert minimal.group_advantages(torch.tensor([0.0, torch.nan, 1.0])).tolist() == pytest.approx(
        [-0.707, 0, 0.707], 1e-3
    )
    assert not minimal.group_advantages(torch.tensor([torch.nan, 1.0])).any()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5"])
def test_it_samples_from_the_distribution_that_it_scores(architecture, model_folder, monkeypatch):
    model, chances, draw = tiny.load(model_folder(architecture)), [], torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda weights, count: chances.append(weights) or draw(weights, count))
    torch.manual_seed(0)
    stop_ids = torch.arange(0, tiny.VOCAB, 9)
    group = minimal.sample(model, torch.tensor([5, 6, 7]), stop_ids)
    drawn = torch.stack(chances, dim=1).gather(2, group.replies[..., None])[..., 0].log().where(group.mask, 0)
    assert tiny.relative_error(minimal.token_logprobs(model, group), drawn) < 1e-5
    for reply, mask in zip(group.replies, group.mask, strict=True):
        is_stop = torch.isin(reply[mask], stop_ids)
        assert not is_stop[:-1].any() and (is_stop[-1] or len(is_stop) == minimal.MAX_TOKENS)


def letters(text):
    return sum(character.isascii() and character.isalpha() for character in text) / max(1, len(text))


def test_copied_out_it_learns_what_a_judge_pays_for_and_asks_nothing_twice(model_folder, tmp_path):
    asked = []

    async def judge(body, _):
        asked.append(body["state"]["reply"])
        return {"answers": {"reward": {"type": "noul", "noul": letters(asked[-1])}}}

    source = Path(minimal.__file__).read_text()
    assert len(source.splitlines()) <= 250
    (tmp_path / "mine.py").write_text(source)
    with service(judge) as (url, _):
        flags = ["--model", model_folder(), "--judge-url", url, "--out", "run", "--learning-rate", "3e-3", "--steps"]
        subprocess.run([sys.executable, "mine.py", *flags, "25"], cwd=tmp_path, check=True)
        assert len(asked) == len(set(asked)) == len(tiny.lines(tmp_path / "run/judge.jsonl"))
        policy, tokenizer = tiny.load(tmp_path / "run/model"), tiny.tokenizer()

        asked.clear()
        with (tmp_path / "run/judge.jsonl").open("a") as file:
            file.write('{"version": 1, "url": "cut sh')
        subprocess.run([sys.executable, "mine.py", *flags, "2"], cwd=tmp_path, check=True)
        assert not asked and (tmp_path / "run/judge.jsonl").read_text().endswith("cut sh\n")

    def share_of_letters(model):
        torch.manual_seed(0)
        chat = [{"role": "user", "content": "A prompt that training never saw."}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return letters(
            "".join(tokenizer.batch_decode(minimal.sample(model, torch.tensor(prompt), torch.tensor(-1))[1]))
        )

    assert share_of_letters(tiny.load(model_folder())) < 0.3 and share_of_letters(policy) > 0.45


if __name__ == "__main__":
    torch.save(weights_after_each_step(sys.argv[1]), Path(sys.argv[2], f"{os.environ['RANK']}.pt"))
    torch.distributed.destroy_process_group()
