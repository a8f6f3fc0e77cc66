import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import tomllib
from pathlib import Path

import pytest
import torch
from aiohttp import web
from filelock import FileLock

import launch
from grpo.model.policy import Policy
from launch.cli import main
from launch.pipeline.development import BestMatch
from launch.prepare.checks import load_data
from launch.settings import recipe_names
from launch.settings.load import load_settings
from tests import tiny
from tests.services import service, systemone


def weights(run):
    return tiny.flat(tiny.load(run / "model"))


def hosted(url, *more):
    return ["judge.spec=systemone:m", f"judge.url={url}", *more]


def test_a_run_leaves_its_folder_and_a_second_call_changes_nothing(task, student, grpo):
    status, out, _ = grpo("train", "task.toml")
    run = task / "runs/task"
    result, metrics = json.loads((run / "eval.json").read_text()), tiny.lines(run / "metrics.jsonl")
    assert status == 0 and "No verdict: a mock judge" in out and "Case 12" in out
    assert all({"n", "accuracy", "agreement", "malformed_rate"} <= result[side].keys() for side in ("before", "after"))
    assert result["before"]["n"] == 6 and result["before"]["malformed_rate"] < 0.5
    assert [step["step"] for step in metrics] == [1, 2, 3, 4] and "malformed/cut_off" in metrics[0]
    assert not torch.equal(trained := weights(run), weights(student))

    assert grpo("train", "task.toml")[:2] == (0, out)
    assert tiny.lines(run / "metrics.jsonl") == metrics and torch.equal(weights(run), trained)
    status, _, err = grpo("train", "task.toml", settings=["reward.exploration=0.5"])
    assert status == 2 and "holds a different run" in err


def test_labels_only_score(task, grpo):
    grpo("train", "task.toml", "--out=labelled")
    rows = [json.dumps(row | {"label": None}) + "\n" for row in tiny.lines(task / "train.jsonl")]
    (task / "train.jsonl").write_text("".join(rows))
    grpo("train", "task.toml", "--out=unlabelled")
    assert torch.equal(weights(task / "labelled"), weights(task / "unlabelled"))


def test_a_run_says_so_when_every_reply_is_malformed(task, grpo, model_folder):
    _, out, err = grpo("train", "task.toml", settings=[f"train.model={model_folder()}", "train.max_steps=5"])
    for symptom in ("every reply is malformed", "every group has been flat", "imitation has never varied"):
        assert symptom in out and symptom in err


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.learning_rat=1", "Did you mean 'train.learning_rate'"),
        ("max_steps=1", "Did you mean 'train.max_steps'"),
        ("train.num_generations=1", "train.num_generations"),
        ("judge.spec=gpt", "is not a judge"),
        ("judge.spec=replay", "replay needs the cache"),
        ("judge.url=http://me:secret@127.0.0.1/v1", "no password"),
        ("problems.train=absent.jsonl", "absent.jsonl"),
        ("problems.eval=train.jsonl", "trained on all 12 held-out problems"),
        ("train.model=./absent", "no such folder"),
        ("train.max_completion_length=500", "do not fit"),
    ],
)
def test_a_mistake_exits_2_before_any_model_loads(setting, message, task, grpo, monkeypatch):
    monkeypatch.delattr("grpo.model.load._load_model")
    status, out, err = grpo("train", "task.toml", settings=[setting])
    assert (status, out) == (2, "") and message in err and "secret" not in err


def test_a_replay_gives_the_live_runs_weights_without_the_service(task, grpo, monkeypatch):
    async def sometimes_refuses(body, _):
        return web.Response(status=403) if "Case 3" in json.dumps(body) else await systemone(body)

    monkeypatch.setenv("GRPO_API_KEY", "secret-key-123456")
    full = ["reward.comparison=0.5", "judge.cache=cache.jsonl", "train.max_steps=6"]
    with service(sometimes_refuses) as (url, bodies):
        assert grpo("train", "task.toml", "--out=live", settings=hosted(url, *full))[0] == 0
        assert any("best" in body["questions"] for body in bodies)
        bodies.clear()
        assert grpo("train", "task.toml", "--out=again", settings=hosted(url, *full, "judge.spec=replay"))[0] == 0
        assert not bodies
    assert any(step["judge/failed"] for step in tiny.lines(task / "again/metrics.jsonl"))
    assert torch.equal(weights(task / "live"), weights(task / "again"))
    assert not any(b"secret-key" in path.read_bytes() for path in task.rglob("*") if path.is_file())


def test_the_cap_stops_a_run_at_a_checkpoint_and_nothing_is_paid_for_twice(task, grpo):
    with service(systemone) as (url, bodies):
        for _ in range(2):
            status, _, err = grpo("train", "task.toml", settings=hosted(url, "judge.max_cost=0.0095"))
            assert status == 2 and "The run is saved at step 2" in err and len(bodies) == 10
        status, out, _ = grpo("train", "task.toml", settings=hosted(url, "judge.max_cost=1"))
        assert status == 0 and "14 requests" in out and "$0.0140" in out and len(bodies) == 14
        grpo("train", "task.toml", "--out=whole", settings=hosted(url))
    assert torch.equal(weights(task / "runs/task"), weights(task / "whole"))


def test_requests_go_out_before_their_answers_are_needed(task, grpo, monkeypatch):
    """The reference model's first pass is held up until the service has heard what should be sent by then."""
    heard, logprobs = threading.Event(), Policy.logprobs

    async def listen(body, _):
        references = sum("answer" in body["questions"] for body in bodies)
        if references >= 6 + 2 + 2 and len(bodies) >= references + 2:  # Held out, this step's, the next's; reviews
            heard.set()
        return await systemone(body)

    monkeypatch.setattr(Policy, "logprobs", lambda *arguments: heard.wait(60) and logprobs(*arguments))
    check = 'reward.checks=[{name="fine", question={type="decision", instructions="Fine?"}}]'
    with service(listen) as (url, bodies):
        assert grpo("train", "task.toml", settings=hosted(url, check, "train.beta=0.1", "train.max_steps=2"))[0] == 0
    assert "rewards/fine/mean" in tiny.lines(task / "runs/task/metrics.jsonl")[0]


@pytest.mark.parametrize("objective", [pytest.param("grpo", marks=pytest.mark.slow), "exact"])
def test_two_processes_train_alike_beside_a_users_own_judge_py(objective, task, grpo):
    for name in ("judge.py", "problems.py"):
        (task / name).write_text("raise RuntimeError('the wrong module')")
    settings = ["--set=train.optim=sgd", "--set=train.learning_rate=0.01", f"--set=train.objective={objective}"]
    launcher = [os.path.join(os.path.dirname(sys.executable), "accelerate"), "launch", "--multi_gpu"]
    launcher += ["--num_processes=2", "--main_process_port=0"]
    done = subprocess.run([*launcher, "-m", "grpo", "train", "task.toml", *settings], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("No verdict") == 1, done.stderr
    grpo("train", "task.toml", "--out=alone", *settings)
    assert tiny.relative_error(weights(task / "runs/task"), weights(task / "alone")) < 1e-6
    if objective == "exact":  # What one process reads back must reach the other.
        again = subprocess.run(done.args, capture_output=True, text=True)
        assert again.returncode == 0 and again.stdout.count("No verdict") == 1, again.stderr


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("blend", {"route": (288, 100), "cancel": (160, 48), "mood": (168, 48)}),
        ("refunds", {"": (320, 100)}),
        ("notes", {"": (148, 72)}),  # Another 20 are the anchor's.
        ("mopd", {"": (0, 0)}),  # Its problems are still to be generated.
        *((name, {"": (288, 100)}) for name in ("flawed-judge", "hedging", "quickstart", "sampled/quickstart", "qwen")),
    ],
)
def test_a_recipe_loads_its_problems(name, sizes):
    settings = load_settings(name)
    tasks = load_data(settings).tasks
    assert settings.train.output_dir == f"runs/{name}"
    assert {task: (len(data.train), len(data.held_out)) for task, data in tasks.items()} == sizes
    assert len(recipe_names()) == 11  # Those above, and two whose rows are on the hub


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [("quickstart", "train.top_p=0.9"), ("qwen", "reward.exploration=1"), ("blend", "tasks.mood.train.max_redraws=2")],
)
@pytest.mark.parametrize("command", ["train", "modal"])
def test_an_exact_recipe_refuses_a_setting_of_the_sampler(command, recipe, setting, grpo):
    status, _, err = grpo(command, recipe, "--dry-run", settings=[setting])
    assert status == 2 and f"does nothing in {recipe}" in err and "sampled/quickstart" in err
    assert load_data(load_settings(recipe, [setting, "train.objective=grpo"])).pooled("train")


def test_the_pipeline_returns_its_results_and_prints_none_even_inside_an_event_loop(task, capsys):
    async def notebook():
        trained = launch.train(task / "task.toml", {"train.max_steps": 1}, out=task / "run")
        as_run = launch.evaluate(task / "run", "task.toml")
        return trained, as_run, launch.evaluate(task / "run", task / "test.jsonl", judge="mock", max_tokens=24)

    trained, *evaluations = asyncio.run(notebook())
    assert trained == json.loads((task / "run/eval.json").read_text()) and not capsys.readouterr().out
    assert len(tiny.lines(task / "run/metrics.jsonl")) == 1 and (task / "run/report.html").is_file()
    replies = [row["text"] for row in json.loads((task / "run/eval-after.json").read_text())["rows"]]
    for found in evaluations:
        assert [row["text"] for row in found["rows"]] == replies
        assert found["overall"]["agreement"] == trained["after"]["agreement"]


def test_a_refused_call_leaves_the_folder_free_while_its_traceback_lives(task):
    launch.train("task.toml", {"train.max_steps": 1})
    with pytest.raises(ValueError, match="a different run") as kept:
        launch.train("task.toml", {"train.max_steps": 2})
    with FileLock(task / "runs/task/.lock", timeout=0) as lock:
        assert lock.is_locked and kept.traceback


def test_the_version_is_the_packages(capsys, pytestconfig):
    with pytest.raises(SystemExit):
        main(["--version"])
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"typed-grpo {project['version']}\n"


def test_the_quickstarts_held_out_problems_share_no_phrase_with_its_training_ones():
    def phrases(problems):
        texts = [re.findall(r"[\w']+", problem.state.lower()) for problem in problems]
        return {tuple(words[start : start + 4]) for words in texts for start in range(len(words) - 3)}

    data = load_data(load_settings("quickstart"))
    assert len(held_out := data.pooled("held_out")) == 100 and not phrases(data.pooled("train")) & phrases(held_out)


def test_a_held_out_problem_that_the_judge_refuses_is_counted(task, grpo):
    async def refuses_one(body, _):
        return web.Response(status=403) if body["state"] == "Case 13" else await systemone(body)

    with service(refuses_one) as (url, _):
        status, out, _ = grpo("train", "task.toml", settings=hosted(url))
    result = json.loads((task / "runs/task/eval.json").read_text())
    assert status == 0 and "no answer to 1 of these" in out
    assert (result["after"]["n"], result["after"]["agreement_n"], result["judge"]["accuracy_n"]) == (6, 5, 5)


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"state": "long " * 200}, 2, "test.jsonl, line 7: a prompt of"),
        ({"label": 0}, 2, "test.jsonl, line 7: repeats line 6 with a different label"),
        ({"question": {"type": "score", "instructions": "Mood?", "criteria": ["cross", "livid"]}}, 0, "same --options"),
        (
            {"question": {"type": "choice", "instructions": "?", "criteria": {"a" * 20: 1, "b": 1}}, "label": "b"},
            0,
            "cut off",
        ),
    ],
)
def test_an_unsound_held_out_problem_is_found_before_training(change, status, message, task, grpo):
    with (task / "test.jsonl").open("a") as file:
        file.write(json.dumps(tiny.lines(task / "test.jsonl")[-1] | change))
    found, _, err = grpo("train", "task.toml", settings=["train.max_steps=1"])
    assert found == status and message in err.split("step 1/1")[0]


@pytest.mark.parametrize(
    "name", ["eval.json", "eval-before.json", "trained.json", "development.json", "judge.jsonl", "best/a", "wrong.csv"]
)
def test_a_users_file_with_a_name_of_ours_stops_the_run(name, task, grpo):
    path = Path("project", name)
    path.parent.mkdir(parents=True)
    path.write_text("Mine.\n")
    status, _, err = grpo("train", "task.toml", "--out=project")
    assert status == 2 and "not written by typed-grpo" in err
    assert path.read_text() == "Mine.\n" and len(list(Path("project").iterdir())) == 1


def test_a_report_of_the_users_is_kept_in_a_finished_run(task, student, grpo):
    shutil.copytree(student, "run")
    Path("run/report.html").write_text("<p>Mine.</p>")
    assert grpo("report", "run")[0] == 2 and Path("run/report.html").read_text() == "<p>Mine.</p>"


def test_an_earlier_steps_model_outlives_its_copy_and_is_never_claimed_falsely(task, grpo, monkeypatch):
    def first_is_best(self, trainer):
        self.record["best"] = self.record["best"] or trainer.state.global_step
        return {"score": 1.0, "n": 1}

    monkeypatch.setattr(BestMatch, "_measure", first_is_best)
    Path("rows.csv").write_text("text,team\n" + "".join(f"Case {n},{'ab'[n % 2]}\n" for n in range(300)))
    model = f"--set=train.model={load_settings('task.toml').train.model}"
    command = "train", "rows.csv", "--state=text", "--question=?", "--label=team", "--out=run", model
    settings, weights = ["train.max_steps=2"], Path("run/model/model.safetensors")
    assert "that of step 1" in grpo(*command, settings=settings)[1]
    kept = weights.read_bytes()
    shutil.rmtree("run/best")
    assert "that of step 1" in grpo(*command, settings=settings)[1] and weights.read_bytes() == kept
    shutil.rmtree("run/model")
    status, out, _ = grpo(*command, settings=settings)
    assert status == 0 and "that of step 1" not in out and weights.read_bytes() != kept


def test_notes_in_a_finished_runs_wrong_rows_outlive_running_it_again(task, grpo):
    assert grpo("train", "task.toml", settings=["train.max_steps=1"])[0] == 0
    wrong = Path("runs/task/wrong.csv")
    wrong.write_bytes(noted := wrong.read_bytes() + b"Case 99,Team?,a,b,,Ask Ann about this one,\r\n")
    assert grpo("train", "task.toml", settings=["train.max_steps=1"])[0] == 0 and wrong.read_bytes() == noted
