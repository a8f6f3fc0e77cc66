"""Writes what a release stores, as `tests/released/COMMIT.zip`, for later code to open.

It calls that release's own functions. Run it with the release's code first on the path, from outside the clone:

    PYTHONPATH=RELEASE:RELEASE/kernels python CLONE/tests/released/make.py COMMIT
"""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
QUESTIONS = [
    ({"type": "choice", "instructions": "Team?", "criteria": {"a": None, "b": "The other"}}, "a"),
    ({"type": "decision", "instructions": "Late?"}, True),
    ({"type": "score", "instructions": "Mood?", "criteria": ["calm", "cross"]}, 1),
]
TRAIN = """
[train]
model = "base"
max_steps = 4
prompts_per_step = 2
num_generations = 6
max_completion_length = 24
learning_rate = 1e-3
beta = 0.1
sft_steps = 2
save_steps = 2
save_total_limit = 1
"""
FILES = {
    "typed.toml": f'[problems]\ntrain = "problems.jsonl"\n[judge]\nspec = "mock"\n{TRAIN}',
    "plain.toml": f'[problems]\ntrain = "rows.jsonl"\n[reward]\nverifiers = ["rules.py:long"]\n{TRAIN}',
    "rules.py": "def long(text, reference, trajectory):\n    return len(text) / 10\n",
    "rows.jsonl": "".join(json.dumps({"prompt": f"Row {number}:"}) + "\n" for number in range(10)),
}
# A table run, whose judge is corrected by a guess and whose best step is kept, and a run under the anchor
TABLE = """
[problems]
train = "table.csv"
[table]
state = "text"
question = "Team?"
options = ["a", "b"]
[judge]
spec = "mock"
[train]
model = "base"
max_steps = 4
learning_rate = 1e-3
cpu_bf16 = false
save_total_limit = 1
"""
SCRIPT = """
from grpo import Config, Trainer

SCALE = 10


def long(completions, **_):
    return [len(text) / SCALE for text in completions]


def train(folder, last_step=4, **settings):
    sizes = {"max_steps": 4, "num_generations": 4, "max_completion_length": 8, "save_total_limit": 1}
    config = Config(model="base", output_dir=folder, learning_rate=1e-3, **sizes, **settings)
    rows = [{"prompt": f"Row {number}:"} for number in range(8)]
    Trainer(config, rows, long, on_step=lambda _, step: "enough" if step["step"] == last_step else None).train()


if __name__ == "__main__":
    train("sharded-interrupted", 2, sharding="optimizer")
    train("sharded-finished", sharding="optimizer")
"""
LATER_FILES = {
    "table.toml": TABLE,
    "table.csv": "text\n" + "".join(f"Case {number} {'xo'[number % 2] * 4}\n" for number in range(260)),
    "anchored.toml": FILES["plain.toml"] + '[anchor]\nproblems = "dev.jsonl"\nevery = 2\n',
    "dev.jsonl": "".join(json.dumps({"prompt": f"Other {number}:"}) + "\n" for number in range(4)),
    "script.py": SCRIPT,
}


def grpo(*words, status=0):
    from launch.cli import main

    assert main(words) == status, words


def interrupted(*words, warm_up_steps=0):
    """Ctrl-C in the middle of the second step."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    updates = []

    def count(*_):
        updates.append(1)
        if len(updates) == warm_up_steps + 2:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count):
        grpo(*words, status=130)


def store():
    from problems import Problem, write_problems

    tiny = runpy.run_path(str(HERE.parent / "tiny.py"))
    tiny["SIZES"] |= {"num_hidden_layers": 1, "intermediate_size": 32}
    tiny["save_model"]("random")
    for name, text in FILES.items():
        Path(name).write_text(text)
    cases = [Problem(state=f"Case {n}", question=QUESTIONS[n % 3][0], label=QUESTIONS[n % 3][1]) for n in range(30)]
    write_problems("problems.jsonl", cases)
    warm_up = ["model=random", "sft_steps=500", "sft_learning_rate=5e-3", "prompts_per_step=3", "max_steps=1"]
    grpo("train", "typed.toml", "--out=warm", *(f"--set=train.{setting}" for setting in warm_up))
    shutil.copytree("warm/model", "base", ignore=shutil.ignore_patterns("student.json"))
    for scratch in ("random", "warm"):
        shutil.rmtree(scratch)

    grpo("train", "typed.toml", "--out=finished")
    interrupted("train", "typed.toml", "--out=interrupted", warm_up_steps=2)
    grpo("train", "typed.toml", "--out=adapter", "--set=train.lora_r=2")
    grpo("train", "plain.toml", "--out=plain-finished")
    shutil.rmtree("plain-finished/checkpoints")
    interrupted("train", "plain.toml", "--out=plain-interrupted")
    grpo("judge", "certify", "problems.jsonl", "--judge=mock", "--cache=cache.jsonl", "--out=certificate.json")
    grpo("export", "finished", "--out=export")
    for model in ("finished", "adapter"):
        grpo("eval", model, "problems.jsonl", f"--out={model}.json")


def store_later_features():
    """Those that the first release lacked."""
    for name, text in LATER_FILES.items():
        Path(name).write_text(text)
    for name in ("table", "anchored"):
        grpo("train", f"{name}.toml", f"--out={name}-finished")
        interrupted("train", f"{name}.toml", f"--out={name}-interrupted")
    launcher = "accelerate", "launch", "--multi_gpu", "--num_processes=2", "--main_process_port=0"
    subprocess.run([*launcher, "script.py"], check=True)

    # No test needs these, and they would double the archive.
    for name in ("table-finished", "anchored-finished", "sharded-finished", "finished", "adapter"):
        shutil.rmtree(f"{name}/checkpoints")
    for report in Path().glob("*-finished/report.html"):
        report.unlink()
    for name in ("sharded-interrupted/model", "anchored-finished/best", "table-finished/best"):
        shutil.rmtree(name)


if __name__ == "__main__":
    commit = sys.argv[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store()
        if commit != "2c14cf8":
            store_later_features()
        # The few absolute paths become relative, so that the folder can be unpacked anywhere.
        for path in [*Path().rglob("*.json"), *Path().rglob("*.md")]:
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        shutil.make_archive(str(HERE / commit), "zip")
