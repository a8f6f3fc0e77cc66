"""The manual's examples run, its settings and commands exist, and its links lead somewhere."""

import dataclasses
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from grpo import Config
from launch.cli import main
from launch.cli.flags import parser
from launch.settings.schema import ProblemSettings, Settings
from problems.rewards.settings import RewardSettings
from problems.verifiers import BUILT_IN

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language):
    found = (
        (page, block) for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
    )
    return [pytest.param(block, id=page.stem) for page, block in found]


def commands(block):
    lines = (line.strip().removeprefix("python run.py ") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("grpo ")]


@pytest.mark.parametrize("block", blocks("python"))
def test_python_examples_run(block, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block.replace(STUDENT, model_folder()), {})
    assert "Trainer(" not in block or list(tmp_path.glob("runs/*/model"))


@pytest.mark.parametrize("block", blocks("toml"))
def test_settings_are_valid(block):
    tables = {"problems": {}, "train": {}} | tomllib.loads(block)
    assert Settings.model_validate(tables | {"train": {"model": STUDENT} | tables["train"]})


@pytest.mark.parametrize("block", [block for block in blocks("sh") if commands(block.values[0])])
def test_commands_and_flags_exist(block):
    assert all(parser().parse_args(command).run for command in commands(block))


def test_a_table_becomes_a_student_and_goes_through_every_stage(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("messages.csv").write_text("text,team\n" + "".join(f"Case {n},{'ab'[n % 2]}\n" for n in range(20)))
    small = f'model = "{model_folder()}"\nmax_steps = 60\nlearning_rate = 0.01\nmax_completion_length = 20'
    Path("task.toml").write_text(
        f'[problems]\ntrain = "messages.jsonl"\n[reward]\nteacher = "labels"\n[train]\n{small}'
    )
    quick = [f"--set={own}" for own in (f"train.model={model_folder()}", "judge.spec=mock", "train.max_steps=1")]
    for start in (
        "grpo problems import messages.csv",
        "grpo train task.toml --out runs/sft",
        "grpo export runs/quickstart",
    ):
        for command in commands(next(own.values[0] for own in blocks("sh") if own.values[0].startswith(start))):
            command = [word.replace("runs/quickstart", "runs/grpo") for word in command]
            later = ["--set=train.max_steps=1"] * (command[0] == "train" and "train.objective=sft" not in command)
            assert main(command + (quick if "quickstart" in command else later)) == 0, command
    assert Path("runs/messages/report.html").is_file() and Path("router/Modelfile").is_file()


def test_every_setting_and_verifier_is_described():
    text = "".join(page.read_text() for page in PAGES)
    names = [field.name for field in dataclasses.fields(Config)]
    names += [*ProblemSettings.model_fields, *RewardSettings.model_fields, *BUILT_IN]
    assert [name for name in names if not re.search(rf"[`.]{name}[`\]]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
