"""With the real `modal` package, and never an account: the app is built, and its function's body runs here."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from modal.types import FileEntryType
from packaging.requirements import Requirement

from grpo.sampling.vllm.client import Client
from grpo_kernels.gpu.recurrent import hopper_trap
from launch.modal import client, container
from launch.modal.job import REQUIREMENTS, VLLM, make_job
from launch.settings import RECIPES
from launch.settings.load import load_settings
from tests import tiny
from tests.services import completion, service, writer
from tests.vllm_stand_in import put_on_path, standing_in

pytestmark = pytest.mark.filterwarnings("ignore:.*executing locally")


def run_here(source, overrides, root, gpu="H100"):
    """As Modal would: mount the files, then call the function."""
    job = make_job(source, overrides, load_settings(source, overrides), "run", gpu, 1, str(root))
    for target, local in job.files.items():
        os.makedirs(os.path.dirname(target), exist_ok=True)
        shutil.copytree(local, target, dirs_exist_ok=True) if local.is_dir() else shutil.copy(local, target)
    return client.build(job)[1].local(*client.arguments(job))


def stored_state(run):
    return json.loads((run / "status.json").read_text())["state"]


class Folder:
    """A folder with the methods of a volume that we call."""

    def __init__(self, root):
        self.root = root

    def read_file(self, path):
        yield (self.root / path).read_bytes()

    def batch_upload(self, force):
        return nullcontext(self)

    def put_file(self, file, path):
        (target := self.root / path.lstrip("/")).parent.mkdir(exist_ok=True)
        target.write_bytes(file.read())

    def listdir(self, path, recursive=False):
        for found in (self.root / path.strip("/")).glob("**/*" if recursive else "*"):
            kind = FileEntryType.DIRECTORY if found.is_dir() else FileEntryType.FILE
            yield SimpleNamespace(path=str(found.relative_to(self.root)), type=kind, mtime=found.stat().st_mtime)


def test_a_dry_run_needs_no_account_and_shows_no_key(grpo, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    monkeypatch.setenv("HF_TOKEN", "secret-token")
    status, out, _ = grpo("modal", "mopd", "--gpu=h100:2", "--dry-run")
    shown = dict(line.split(": ", 1) for line in out.splitlines())
    assert status == 0 and "secret-token" not in out
    assert "torch==" in shown["Image"] and shown["GPU"].startswith("H100:2") and "typed-grpo-runs" in shown["Volumes"]
    assert shown["Secrets"] == "OPENROUTER_API_KEY, HF_TOKEN" and "NOT SET" in shown["Keys"]
    assert shown["Command"].startswith("accelerate launch --multi_gpu --num_processes=2")
    assert "$0.13, capped at $1.00" in out  # 200 prompts of 450 tokens at $0.15, and 1,200 problems of 160 at $0.60


def test_the_cost_of_a_table_is_that_of_the_plan_that_a_gpu_would_get(grpo, model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("grpo_kernels.linear.HAS_BF16", False)
    monkeypatch.setattr("grpo.model.processes.has_gpu", lambda: False)
    (tmp_path / "rows.csv").write_text("text\n" + "".join(f"Message {number}\n" for number in range(20_000)))
    (tmp_path / "task.toml").write_text(
        f'[train]\nmodel = "{model_folder()}"\n[problems]\ntrain = "rows.csv"\n[judge]\nspec = "chat:some/model"\n'
        '[table]\nstate = "text"\nquestion = "Which team?"\noptions = ["billing", "shipping"]\n'
    )
    status, out, _ = grpo("modal", tmp_path / "task.toml", "--dry-run")
    assert status == 0 and "The plan: 800 steps of 16 rows" in out
    assert "roughly 28,200 requests" in out  # Two orders of the 12,800 that it draws, 1,000 held out and 300 more


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("modal mopd --dry-run --gpu=H1000", "Did you mean 'H100'"),
        ("modal mopd --dry-run --gpu=H100:9", "from 1 to 8"),
        ("modal mopd --dry-run --hours=240", "--hours"),
        ("modal mopd --dry-run --name=../x", "cannot name a run"),
        ("modal mopd --dry-run --set=judge.url=http://localhost:8000/v1", "cannot reach"),
        ("modal mopd --dry-run --set=problems.train=absent.jsonl", "absent.jsonl"),
        ("modal mopd --dry-run --set=train.model=./absent", "no folder"),
        ("modal mopd --dry-run --set=problems.eval=absent.jsonl", "absent.jsonl"),
        ("modal mopd --dry-run --set=generate.url=http://192.168.1.5/v1", "cannot reach"),
        ("modal mopd --dry-run --set=train.use_vllm=true --gpu=H100:2", 'vllm_mode="server"'),
        ("modal mopd --dry-run --set=train.use_vllm=true --set=train.vllm_mode=server", "ask for two"),
        ("modal quickstart --set=train.report_to=wandb", "WANDB_API_KEY first"),
        ("train mopd --set=problems.answers=absent.jsonl", "absent.jsonl"),
        (f"modal {RECIPES}/quickstart/test.jsonl --dry-run", "Give a settings file"),
        ("modal table.csv --set=table.state=text --dry-run", "Give a settings file"),
        ("modal table.csv --set=problems.prompt={text} --dry-run", "Give a settings file"),
        ("modal mopd --list", "give one of these"),
        ("modal", "give one of these"),
        ("modal mopd", "OPENROUTER_API_KEY first"),
        ("train mopd", "OPENROUTER_API_KEY first"),
    ],
)
def test_a_mistake_exits_2_before_anything_is_sent(arguments, message, grpo, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.delattr("launch.cli.modal._with_modal")
    status, _, err = grpo(*arguments.split())
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("shorter", "steps"),
    [
        (["generate.count=30", "exact.max_steps=2", "train.max_steps=4", "train.prompts_per_step=4"], 4),
        pytest.param(["exact.max_steps=10"], 60, marks=pytest.mark.slow),
    ],
    ids=["shortened", "whole"],
)
def test_the_flagship_is_interrupted_and_resumed_and_pays_for_nothing_twice(shorter, steps, model_folder, tmp_path):
    write, metrics, interrupted = writer(), tmp_path / "runs/run/metrics.jsonl", []

    async def deepseek(body, _):
        schema = body["response_format"]["json_schema"]
        if schema["name"] == "problems":
            return await write(body)
        if metrics.exists() and not interrupted:
            interrupted.append(os.kill(os.getpid(), signal.SIGINT))  # As Modal announces a pre-emption
        return completion({name: min(field["enum"]) for name, field in schema["schema"]["properties"].items()})

    with service(deepseek) as (url, bodies):
        overrides = [
            f"train.model={model_folder('qwen3_5_vision')}",
            f"judge.url={url}",
            f"generate.url={url}",
            *shorter,
        ]
        with pytest.raises(KeyboardInterrupt):
            run_here("mopd", overrides, tmp_path)
        assert stored_state(metrics.parent) == "interrupted" and len(tiny.lines(metrics)) < steps
        assert run_here("mopd", overrides, tmp_path) == 0
    run = metrics.parent
    assert "Resuming from" in (run / "log.txt").read_text()
    assert [line["step"] for line in tiny.lines(metrics)] == list(range(1, steps + 1))
    assert {"rewards/reason/mean", "rewards/comparison/mean", "rewards/plain/mean"} <= tiny.lines(metrics)[0].keys()
    problems = tiny.lines(run / "generated.jsonl")
    assert set(Counter(problem["question"]["type"] for problem in problems).values()) == {len(problems) // 3}
    assert json.loads((run / "eval.json").read_text())["after"]["agreement_n"] == len(problems) // 5
    assert len({json.dumps(body) for body in bodies}) == len(bodies)
    assert len(bodies) == len(tiny.lines(run / "spend.jsonl")) + len(tiny.lines(run / "generated.jsonl.spend"))


def test_a_users_files_travel_and_the_run_can_be_listed_followed_and_fetched(task, grpo, tmp_path_factory, monkeypatch):
    root = tmp_path_factory.mktemp("container")
    grpo("judge", "ask", "test.jsonl", "--judge=mock", "--cache=mine.jsonl")
    assert run_here("task.toml", ["judge.cache=mine.jsonl"], root, "H100:2") == 0
    assert str(task) not in (root / "runs/run/config.json").read_text()
    assert (root / "caches/mine.jsonl").read_bytes().startswith((task / "mine.jsonl").read_bytes())

    monkeypatch.setattr(client, "runs_volume", lambda: Folder(root / "runs"))
    assert grpo("modal", "--list")[1].split()[2:] == ["finished", "run"]
    assert grpo("modal", "--follow=run")[:2] == (0, (root / "runs/run/log.txt").read_text())
    assert [grpo("modal", "--fetch=run")[0] for _ in range(2)] == [0, 0]
    assert tiny.flat(tiny.load("runs/run/model")).equal(tiny.flat(tiny.load(root / "runs/run/model")))
    assert not (task / "runs/run/checkpoints").exists()
    assert grpo("modal", "--fetch=run", "--out=.")[0] == grpo("modal", "--follow=other")[0] == 2

    monkeypatch.delattr(client, "build")
    (root / "runs/run/status.json").write_text(json.dumps({"version": 1, "state": "running", "time": time.time()}))
    assert "running already" in grpo("modal", "task.toml", "--name=run")[2]
    (root / "runs/run/status.json").write_text(json.dumps({"version": 1, "state": "running", "time": 0}))
    assert "interrupted" in grpo("modal", "--list")[1]


def test_a_judge_in_the_users_file_travels(task):
    (task / "rule.py").write_text("def first(state, question):\n    return next(iter(question.options()))\n")
    job = make_job("task.toml", [], load_settings("task.toml", ["judge.spec=rule.py:first"]), "run", "H100", 1)
    assert job.files["/inputs/judge.spec/rule.py"].samefile("rule.py")
    assert "--set=judge.spec=/inputs/judge.spec/rule.py:first" in job.command


def test_a_second_judges_folder_travels_and_its_cache_is_kept_on_a_volume(task):
    (task / "second").mkdir()
    (task / "second.jsonl").touch()
    overrides = ["free_text.second_judge.spec=local:second", "free_text.second_judge.cache=second.jsonl"]
    job = make_job("notes", overrides, load_settings("notes", overrides), "run", "H100", 1)
    assert job.files["/inputs/free_text.second_judge.spec"].samefile("second")
    assert "--set=free_text.second_judge.spec=local:/inputs/free_text.second_judge.spec" in job.command
    assert "--set=free_text.second_judge.cache=/caches/second.jsonl" in job.command
    assert [job.files[sent].name for sent in job.seeds] == ["second.jsonl"]


def test_a_vllm_server_gets_the_last_gpu_and_lasts_as_long_as_the_trainer(model_folder, tmp_path, monkeypatch):
    overrides = ["train.use_vllm=true", "train.vllm_mode=server", "train.lora_r=20"]
    job = make_job("qwen", overrides, load_settings("qwen", overrides), "run", "H100:3", 1, str(tmp_path))
    assert "--num_processes=2" in job.command and any("on the last GPU" in line for line in job.description())
    ask = "import sys, urllib.request as r; print(url := sys.argv[1].split('=')[2]); r.urlopen(url + '/weight_info')"
    job, run = replace(job, command=[sys.executable, "-c", ask]), tmp_path / "runs/run"
    with standing_in(model_folder()) as server:
        put_on_path(server, tmp_path, monkeypatch)
        assert client.build(job)[1].local(*client.arguments(job)) == 0 and server.calls[-1] == "weight_info"
        assert not Client((run / "log.txt").read_text().strip(), 5).is_up()
    assert re.match("serve Qwen/.* --max-lora-rank=32 .* on GPU 2", (run / "vllm.log").read_text())

    assert container.run(*client.arguments(replace(job, server=["sh", "-c", "echo out of memory"]))) == 1
    assert "out of memory" in (run / "log.txt").read_text() and stored_state(run) == "failed"


def test_an_interruption_reaches_the_trainer_alone_and_a_failed_commit_ends_nothing(tmp_path, monkeypatch):
    trainer = (
        "import os, signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); "
        f"os.kill({os.getpid()}, signal.SIGINT); signal.sigwait([signal.SIGTERM]); print('saved')"
    )
    launcher = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {trainer!r}]); print('launcher lived')"
    monkeypatch.setattr(container, "modal", SimpleNamespace(is_local=lambda: False))  # It has no volumes to commit.
    with pytest.raises(KeyboardInterrupt):
        container.run([sys.executable, "-c", launcher], str(tmp_path), {}, ["runs"])
    assert (tmp_path / "log.txt").read_text().split("\n") == ["saved", "launcher lived", ""]


@pytest.mark.parametrize(
    ("outcome", "status", "state"), [(None, 0, "queued"), (KeyboardInterrupt(), 130, "interrupted")]
)
def test_a_submitted_run_is_known_before_its_container_starts(outcome, status, state, grpo, tmp_path, monkeypatch):
    app, function = Mock(run=lambda detach: suppress(KeyboardInterrupt)), Mock()
    function.spawn().get.side_effect = outcome
    monkeypatch.setattr(client, "build", lambda _: (app, function))
    monkeypatch.setattr(client, "runs_volume", lambda: Folder(tmp_path))
    assert grpo("modal", "quickstart", *["--detach"] * (outcome is None))[0] == status
    assert client.state("quickstart") == state


def test_the_images_pins_meet_our_requirements_and_are_the_tested_versions(pytestconfig):
    def pins(path):
        return dict(line.lower().split("==") for line in path.read_text().splitlines() if not line.startswith("#"))

    image, tested = pins(REQUIREMENTS), pins(pytestconfig.rootpath / "constraints.txt")
    project = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for needed in map(Requirement, [*project["dependencies"], *extras["gpu"], *extras["peft"]]):
        assert image[needed.name.replace(".", "-")] in needed.specifier
    assert all(image[name] == tested[name] for name in ("torch", "transformers", "accelerate", "triton"))
    assert extras["vllm"] == [VLLM]
    assert not hopper_trap(image["triton"], (9, 0))


@pytest.mark.parametrize(("name", "shape"), [("one-gpu", (1, 1)), ("multi-gpu", (1, 2)), ("multi-machine", (2, 16))])
def test_accelerate_reads_the_bundled_configs(name, shape):
    config = load_config_from_file(str(RECIPES / f"accelerate/{name}.yaml"))
    assert (config.num_machines, config.num_processes) == shape


def test_a_wheel_holds_every_file_of_every_package(pytestconfig, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(pytestconfig.rootpath, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "build"))
    homes = [source / ("kernels" if name == "grpo_kernels" else "") / name for name in client.PACKAGES]
    expected = {str(path.relative_to(home.parent)) for home in homes for path in home.rglob("*") if path.is_file()}
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    assert {
        "launch/recipes/mopd.toml",
        "problems/prepare/generate.py",
        "launch/recipes/quickstart/test.jsonl",
    } <= expected
    assert expected <= set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())


def test_volumes_are_committed_only_once_the_trainer_has_ended(tmp_path, monkeypatch):
    states = []
    stored = SimpleNamespace(commit=lambda: states.append(stored_state(tmp_path)))
    stand_in = SimpleNamespace(is_local=lambda: False, Volume=SimpleNamespace(from_name=lambda _: stored))
    monkeypatch.setattr(container, "modal", stand_in)
    assert container.run([sys.executable, "-c", ""], str(tmp_path), {}, ["runs"]) == 0 and states == ["finished"]
