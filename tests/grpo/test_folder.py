"""A run replaces only what it wrote, takes no other reward for its own, and runs no code from its folder."""

import os
import pickle
import re
import stat
from argparse import Namespace
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from grpo.errors import SetupError, TrainingError
from grpo.model.sharded.optimizer import read_rows
from grpo.run import files
from grpo.run.code import captured_values
from problems import verifiers
from tests import tiny


@pytest.mark.parametrize("name", ["config.json", "paths.json", "stopped.json", "wandb.json", ".lock"])
def test_a_users_file_with_a_name_of_ours_is_kept(name, make_trainer, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text('{"version": 1}')
    with pytest.raises(SetupError, match="not written by typed-grpo"):
        make_trainer()
    assert (tmp_path / "run" / name).read_text() == '{"version": 1}'


def test_what_is_put_in_a_run_outlives_its_resumption(make_trainer, tmp_path):
    run, settings = tmp_path / "run", {"max_steps": 3, "save_steps": 1, "save_total_limit": 1}
    make_trainer(on_step=lambda *_: "enough", **settings).train()
    names = ["model/notes/a.txt", "model.partial/b.txt", "checkpoints/c.partial", "checkpoints/step-000001/d.txt"]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(name)
    make_trainer(**settings).train()
    assert [next(run.rglob(Path(name).name)).read_text() for name in names] == names
    assert not (run / "checkpoints/step-000001").exists()

    (run / "model/generation_config.json").write_text('{"max_new_tokens": 9}')
    make_trainer(**settings).train()
    assert (run / "model/generation_config.json").read_text() == '{"max_new_tokens": 9}'

    (run / "completions.jsonl").unlink()
    (run / "completions.jsonl").symlink_to(run / names[0])
    with pytest.raises(SetupError, match=r"completions\.jsonl was not written"):
        make_trainer(**settings)


def test_a_replacement_is_never_more_open_than_what_it_replaces(tmp_path):
    folder = tmp_path / "private"
    files.write_json(folder / "a.json", 1)
    (folder / "a.json").chmod(0o600)
    folder.chmod(0o750)
    with files.replacing(folder) as unfinished:
        files.write_json(unfinished / "a.json", 2)
        assert stat.S_IMODE(unfinished.parent.stat().st_mode) == 0o700
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "a.json")] == [0o750, 0o600]
    assert (folder / "a.json").read_text() == "2\n" and os.listdir(tmp_path) == ["private"]


def test_neither_a_folder_nor_what_a_link_leads_to_is_lost(tmp_path):
    files.write_json(tmp_path / "mine/a.json", 1)
    with pytest.raises(TrainingError):
        files.write_json(tmp_path / "mine", 2)
    (tmp_path / "link").symlink_to(tmp_path / "mine")
    with files.replacing(tmp_path / "link") as unfinished:
        files.write_json(unfinished / "a.json", 3)
    assert [(tmp_path / name / "a.json").read_text() for name in ("mine", "link")] == ["1\n", "3\n"]


@dataclass(slots=True)
class Scaled:
    scale: object

    def score(self, completions, **_):
        return [self.scale] * len(completions)


def by_default(number):
    return lambda completions, scale=number, **_: [scale] * len(completions)


def by_class(number):
    class Reward:
        scale = number

        def __call__(self, completions, **_):
            return [self.scale] * len(completions)

    return Reward()


def by_arguments(number, **others):
    args = Namespace(scale=number, **others)
    return lambda completions, **_: [args.scale] * len(completions)


@pytest.mark.parametrize(
    "build",
    [
        by_default,
        by_class,
        by_arguments,
        lambda number: lru_cache(by_default(number)),
        lambda number: partial(Scaled.score, Scaled(number)),
        lambda number: Scaled({"weights": [0, number]}).score,
        lambda number: Scaled({str(key): number for key in range(500)}).score,
        lambda number: Scaled(np.full(3, number)).score,
        lambda number: Scaled(re.compile("a" * number)).score,
        lambda number: Scaled({"a", number}).score,
        lambda number: Scaled([None, min, max][number]).score,
        lambda number: verifiers.length(number).as_gate(),
    ],
)
def test_a_captured_value_tells_one_reward_from_another(build):
    first, same, other = (captured_values({"reward": build(number)}) for number in (1, 1, 2))
    assert first == same != other


def test_a_key_and_what_is_never_read_are_no_part_of_a_reward():
    def with_key(api_key):
        return lambda **_: [api_key]

    assert captured_values({"": with_key("a")}) == captured_values({"": with_key("b")})
    assert captured_values({"": by_arguments(1, resume=True)}) == captured_values({"": by_arguments(1, resume=False)})


class Counting:
    def __init__(self, scale):
        self.scale, self.calls, self.cache = scale, 0, {}

    def __call__(self, completion_ids, **_):
        self.calls += 1
        self.cache[self.calls] = tiny.low_ids(completion_ids)
        return [self.scale * score for score in self.cache[self.calls]]


def test_a_reward_with_state_resumes_until_a_setting_of_it_changes(make_trainer):
    reward = Counting(1)
    make_trainer(reward, on_step=lambda *_: "enough").train()
    with pytest.raises(SetupError, match="other code"):
        make_trainer(Counting(3))
    assert make_trainer(Counting(1)).state.global_step == 1
    assert make_trainer(reward).train()["step"] == make_trainer(reward).state.global_step == 2
    reward.scale = 3
    with pytest.raises(SetupError, match="other code"):
        make_trainer(reward)


def test_a_changed_tool_is_another_run(make_trainer):
    def shop(price):
        def look_up(item: str) -> str:
            """Gives a price.

            Args:
                item: Its name.
            """
            return f"{item} costs {price}"

        return look_up

    rows = [{"prompt": [{"role": "user", "content": text}]} for text in "ab"]
    make_trainer(rows=rows, tools=[shop(1)], max_steps=1).train()
    with pytest.raises(SetupError, match="other code for look_up"):
        make_trainer(rows=rows, tools=[shop(2)], max_steps=1)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_index_of_a_sharded_checkpoint_runs_no_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    optimizer, rest = torch.optim.SGD([torch.zeros(3)]), {"state": {0: {}}}
    dcp.save({"0.exp_avg": torch.arange(3.0)}, checkpoint_id=tmp_path, no_dist=True)
    read_rows(optimizer, tmp_path, rest)
    assert rest["state"][0]["exp_avg"].tolist() == [0, 1, 2]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        read_rows(optimizer, tmp_path, rest)
    assert not (tmp_path / "ran").exists()
