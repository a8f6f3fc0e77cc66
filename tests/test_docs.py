"""The manual's examples run, its settings and commands exist, and its links lead somewhere."""

import dataclasses
import re
import shlex
import tomllib
from pathlib import Path
from unittest.mock import patch

import pytest

from grpo import Config, Trainer
from grpo.objectives import OBJECTIVES
from grpo.sampling.tools import Tools
from launch.cli import main
from launch.cli.flags import parser
from launch.settings.schema import FreeTextSettings, ProblemSettings, Settings
from problems import Problem, read_problems
from problems.prompt import PromptFormat
from problems.rewards.settings import RewardSettings
from problems.verifiers import BUILT_IN
from tests import tiny

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("[RC]*.md")), *sorted((ROOT / "docs").glob("*.md"))]
ROUTING = read_problems(ROOT / "launch/recipes/quickstart/test.jsonl")[0].question
STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S), 1)
    ]


def commands(block):
    lines = (line.strip().removeprefix("python run.py ") for line in block.replace("\\\n", " ").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("grpo ")]


def trained(steps):
    def check(names, printed):
        (run,) = Path("runs").iterdir()
        before, after = (tiny.flat(tiny.load(folder)) for folder in (names["config"].model, run / "model"))
        return len(tiny.lines(run / "metrics.jsonl")) == steps and not before.equal(after)

    return check


def shortens_replies(objective):
    model = tiny.save_model(Path("tiny"), "llama")
    config = Config(model=model, max_steps=30, max_completion_length=8, learning_rate=0.03, num_generations=32)
    with patch.dict(OBJECTIVES, grpo=objective):
        trainer = Trainer(config, [{"prompt": "Hi"}], lambda completions, **_: [0.0] * len(completions))
    trainer.train()
    first, *_, last = (step["completions/mean_length"] for step in trainer.state.log_history)
    return last < first / 2


# By page and number, what each example should leave behind: in its names, its output or its folder.
OUTCOMES = {
    "README-1": trained(3),
    "python-1": trained(2),
    "deploy-1": lambda names, printed: (
        names["messages"] == PromptFormat(2).prompt(Problem(state="My parcel is late.", question=ROUTING))
    ),
    "judges-1": lambda names, printed: 0 < float(printed) < 1,
    "models-1": lambda names, printed: Tools([names["look_up"]]).schemas[0]["function"]["name"] == "look_up",
    "rewards-1": lambda names, printed: names["polite"]("Sorry.").passed and not names["polite"]("No.").passed,
    "python-2": lambda names, printed: names["result"]["after"]["n"] == len(names["scores"]["rows"]) == 100,
    "CONTRIBUTING-1": trained(2),
    "CONTRIBUTING-2": lambda names, printed: names["asks"]("Why?").passed and not names["asks"]("No.").passed,
    "CONTRIBUTING-3": lambda names, printed: names["mentions"]("billing " * 9, ROUTING)["billing"] > 0.95,
    "CONTRIBUTING-4": lambda names, printed: shortens_replies(names["Shortest"]),
}


@pytest.mark.parametrize("block", blocks("python"))
def test_python_examples_do_what_they_say(block, model_folder, tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(block.replace(STUDENT, model_folder()), names)
    assert OUTCOMES[request.node.callspec.id](names, capsys.readouterr().out)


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
    quick = [
        f"--set={setting}" for setting in (f"train.model={model_folder()}", "judge.spec=mock", "train.max_steps=1")
    ]
    for start in (
        "grpo problems import messages.csv",
        "grpo train task.toml --out runs/sft",
        "grpo export runs/quickstart",
    ):
        for command in commands(next(block.values[0] for block in blocks("sh") if block.values[0].startswith(start))):
            command = [word.replace("runs/quickstart", "runs/grpo") for word in command]
            later = ["--set=train.max_steps=1"] * (command[0] == "train" and "train.objective=sft" not in command)
            assert main(command + (quick if "quickstart" in command else later)) == 0, command
    assert Path("runs/messages/report.html").is_file() and Path("router/Modelfile").is_file()


def test_every_setting_and_verifier_is_described():
    text = "".join(page.read_text() for page in PAGES)
    names = [field.name for field in dataclasses.fields(Config)]
    names += [*ProblemSettings.model_fields, *RewardSettings.model_fields, *FreeTextSettings.model_fields, *BUILT_IN]
    assert [name for name in names if not re.search(rf"[`.]{name}[`\]]", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], heading
