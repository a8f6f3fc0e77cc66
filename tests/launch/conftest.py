import pytest

import launch
from launch.cli import main
from problems import Problem, write_problems
from tests.launch.tables import message, write

QUESTIONS = [
    ({"type": "choice", "instructions": "Team?", "criteria": {"a": None, "b": None}}, "a"),
    ({"type": "decision", "instructions": "Late?"}, True),
    ({"type": "score", "instructions": "Mood?", "criteria": ["calm", "cross"]}, 1),
]
SETTINGS = """
[problems]
train = "train.jsonl"
eval = "test.jsonl"
[judge]
spec = "mock"
[train]
model = "{model}"
max_steps = 4
prompts_per_step = 2
num_generations = 6
max_completion_length = 24
learning_rate = 1e-4
sft_steps = 0
save_steps = 2
"""


def write_task(folder, model):
    for name, states in (("train", range(12)), ("test", range(12, 18))):
        rows = [Problem(state=f"Case {n}", question=QUESTIONS[n % 3][0], label=QUESTIONS[n % 3][1]) for n in states]
        write_problems(folder / f"{name}.jsonl", rows)
    (folder / "task.toml").write_text(SETTINGS.format(model=model))


@pytest.fixture(scope="session")
def student(model_folder, tmp_path_factory):
    """The run of a tiny model whose warm-up has taught it the format, so that most of its replies are valid."""
    folder = tmp_path_factory.mktemp("student")
    write_task(folder, model_folder())
    warm_up = ["sft_steps=250", "sft_learning_rate=5e-3", "prompts_per_step=3", "max_steps=1"]
    assert (
        main(["train", str(folder / "task.toml"), f"--out={folder}/run", *(f"--set=train.{s}" for s in warm_up)]) == 0
    )
    return folder / "run"


@pytest.fixture(scope="session")
def sorter(model_folder, tmp_path_factory):
    """The run of a student that answers "a" to oooo and "b" to xxxx."""
    folder = tmp_path_factory.mktemp("sorter")
    write(folder / "rows.csv", [("text", "team"), *((message(n), "ab"[n % 2]) for n in range(400))])
    settings = {"table.state": "text", "table.question": "Team `of` this?", "table.label": "team"}
    settings |= {"train.model": model_folder(), "train.max_steps": 250, "train.learning_rate": 0.003}
    launch.train(folder / "rows.csv", settings, folder / "run")
    return folder / "run"


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def task(student, tmp_path, monkeypatch):
    """A working folder with task.toml, train.jsonl and test.jsonl."""
    write_task(tmp_path, student / "model")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def grpo(capsys):
    """Runs the command line, with a --set for each of `settings`. Returns its status, output and error output."""

    def run(*arguments, settings=()):
        capsys.readouterr()
        status = main([*map(str, arguments), *(f"--set={setting}" for setting in settings)])
        return status, *capsys.readouterr()

    return run
