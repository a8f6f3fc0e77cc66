"""Writes what a release stores, as `tests/released/COMMIT.zip`, for later code to open.

It calls that release's own functions. Run it with the release's code first on the path, from outside the clone:

    PYTHONPATH=RELEASE:RELEASE/kernels python CLONE/tests/released/make.py COMMIT
"""

import json
import os
import runpy
import shutil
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


def store():
    from grpo.policy import Policy

    from launch.cli import main
    from problems import Problem, write_problems

    def grpo(*words):
        assert main(words) == 0, words

    def interrupted(*words):
        """Ctrl-C in the middle of the second step."""
        sample, calls = Policy.sample, []

        def counted(policy, prompts, noise, sampling, on_end):
            calls.extend([1] * (sampling.top_k != 1))
            if len(calls) == 2:
                os.kill(os.getpid(), 2)
            sample(policy, prompts, noise, sampling, on_end)

        Policy.sample = counted
        assert main(words) == 130
        Policy.sample = sample

    tiny = runpy.run_path(HERE.parent / "tiny.py")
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
    interrupted("train", "typed.toml", "--out=interrupted")
    grpo("train", "typed.toml", "--out=adapter", "--set=train.lora_r=2")
    grpo("train", "plain.toml", "--out=plain-finished")
    shutil.rmtree("plain-finished/checkpoints")
    interrupted("train", "plain.toml", "--out=plain-interrupted")
    grpo("judge", "certify", "problems.jsonl", "--judge=mock", "--cache=cache.jsonl", "--out=certificate.json")
    grpo("export", "finished", "--out=export")
    for model in ("finished", "adapter"):
        grpo("eval", model, "problems.jsonl", f"--out={model}.json")

    # The few absolute paths become relative, so that the folder can be unpacked anywhere.
    for path in [*Path().rglob("*.json"), *Path().rglob("*.md")]:
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))


if __name__ == "__main__":
    commit = sys.argv[1]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        store()
        shutil.make_archive(str(HERE / commit), "zip")
