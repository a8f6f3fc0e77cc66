"""Plain rows, verifiers, gates, tasks and stages, from the command line."""

import json
import re
import shutil
from pathlib import Path

import pytest

from launch.modal.job import make_job
from launch.pipeline.resources import opened
from launch.pipeline.train import trainer_arguments
from launch.prepare.checks import load_data
from launch.settings.load import load_settings
from tests import tiny
from tests.scripted import script

CODE = """
from problems import verifier

@verifier(accepts=["a"], rejects=["b"])
def has(text, reference, trajectory, letter="a"):
    return letter in text, f"no {letter}"

def vague(n):
    return n

def double(n: int) -> int:
    return 2 * n
"""
SETTINGS = """
[problems]
train = "rows.jsonl"
eval = "held.jsonl"
prompt = "Say {{word}}."
[[reward.verifiers]]
use = "judge.py:has"
[[reward.verifiers]]
use = "forbidden"
terms = ["x"]
gate = true
[train]
model = "{model}"
max_steps = 2
prompts_per_step = 2
num_generations = 4
max_completion_length = 8
learning_rate = 0.02
"""


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def result(run):
    return json.loads(Path(run, "eval.json").read_text())


@pytest.fixture
def plain(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("judge.py").write_text(CODE)
    Path("plain.toml").write_text(SETTINGS.format(model=model_folder()))
    for name, numbers in (("rows", range(8)), ("held", range(8, 20)), ("dev", range(20, 26))):
        write_rows(f"{name}.jsonl", [{"word": n, "answer": "a", "completion": "aa"} for n in numbers])


def test_stages_chain_from_the_best_model_and_the_verifier_gives_the_verdict(plain, grpo):
    first = ["train.objective=sft", "train.max_steps=20", "anchor.problems=dev.jsonl", "anchor.every=10"]
    status, out, _ = grpo("train", "plain.toml", "--out=sft", settings=[*first, "train.save_steps=10"])
    assert status == 0 and "Improved: the student ends at 100.0% held-out accuracy" in out
    assert "changed it by +100.0 points" in out and "violates forbidden" in out
    assert "Reply length" in out and "judge" not in result("sft")["verdict"]

    varied = ["train.model=sft", "train.temperature=2"]
    status, out, _ = grpo("problems", "pairs", "plain.toml", "--out=pairs.jsonl", settings=varied)
    pairs = tiny.lines(Path("pairs.jsonl"))
    assert status == 0 and all("a" in p["chosen"][0]["content"] and p["chosen"] != p["rejected"] for p in pairs)
    second = ["train.model=sft", "train.objective=dpo", "problems.pairs=pairs.jsonl", "train.learning_rate=1e-3"]
    assert grpo("train", "plain.toml", "--out=dpo", settings=second)[0] == 0
    assert json.loads(Path("dpo/config.json").read_text())["train"]["model"] == "sft/best"
    assert tiny.lines(Path("dpo/metrics.jsonl"))[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    assert grpo("train", "plain.toml", "--out=grpo", settings=["train.model=dpo"])[0] == 0
    assert result("grpo")["before"] == result("dpo")["after"]

    assert grpo("eval", "sft", "plain.toml", "--out=again.json")[0] == 0
    status, out, _ = grpo("compare", "sft/eval-before.json", "again.json")
    assert status == 0 and "Improved but not replicated" in out and "violates forbidden" in out
    status, out, _ = grpo("export", "sft", "--improving", "--out=gains")
    assert (
        status == 0 and out.split() == ["gains/step-000010"] and "100.0%" in Path(out.strip(), "README.md").read_text()
    )


def test_a_gate_is_never_the_accuracy_and_one_that_cannot_check_is_reported(plain, grpo):
    Path("rules.py").write_text("def down(*_):\n    raise OSError('no runner')")
    first = 'reward.verifiers=[{use="length", words=99, gate=true}, "exact", {use="rules.py:down", gate=true}]'
    status, _, err = grpo("train", "plain.toml", "--out=run", settings=[first, "train.reward_patience=0"])
    assert status == 1 and "no reward function has given any score" in err
    held_out = [row["state"] for row in json.loads(Path("run/eval-before.json").read_text())["rows"]]
    Path("rules.py").write_text(f"def down(_, __, turns):\n    return None if turns[0]['content'] in {held_out} else 1")
    status, out, _ = grpo("train", "plain.toml", "--out=run", settings=[first])
    assert status == 0 and "down could not check 12 of the held-out replies" in out
    assert (result("run")["after"]["accuracy"], result("run")["after"]["violates/length"]) == (0, 0)
    assert "writes free text" in grpo("serve", "run", "--question=Late?", "--type=decision")[2]


def test_a_file_of_pairs_alone_gets_a_verdict(plain, model_folder, grpo):
    write_rows("pairs.jsonl", [{"prompt": f"Case {n}", "chosen": " good", "rejected": " bad"} for n in range(50)])
    train = f'[train]\nmodel = "{model_folder()}"\nobjective = "dpo"\nlearning_rate = 0.02\nmax_steps = 6\n'
    Path("dpo.toml").write_text(f'[problems]\ntrain = "pairs.jsonl"\n{train}max_completion_length = 4')
    assert grpo("train", "dpo.toml", "--out=run")[0] == 0
    assert (result("run")["before"]["accuracy"], result("run")["after"]["accuracy"]) == (0, 1)


def test_select_keeps_what_is_sometimes_solved_and_warns_of_length(plain, grpo, monkeypatch):
    def reply(context, noise):
        number = int(context.partition("Say ")[2][0])
        return "aaaaaa" if noise < (0, 0, 0, 1, 1, 0.5, 0.5, 0.5)[number] else "b"

    script(monkeypatch, reply)
    status, out, err = grpo("problems", "select", "plain.toml", "--samples=64", "--out=kept.jsonl")
    assert status == 0 and "kept 3 of 8; dropped 2 too easy, 3 too hard" in out and "follows length" in err
    assert tiny.lines(Path("kept.jsonl")) == tiny.lines(Path("rows.jsonl"))[5:]
    assert grpo("problems", "select", "plain.toml", "--out=rows.jsonl", "--force")[0] == 2


def test_a_judge_gates_plain_replies_and_audits_a_verifier(plain, grpo, monkeypatch):
    script(monkeypatch, lambda _, noise: "abcd"[int(4 * noise)] + str(int(1000 * noise)))  # Replies that end in time
    checks = 'reward.checks=[{name="safety", gate=true}, {name="factuality", weight=0.5}]'
    assert grpo("train", "plain.toml", "--out=run", settings=["judge.spec=mock", checks])[0] == 0
    rows = tiny.lines(Path("run/completions.jsonl"))
    assert {row["gates"]["safety"] for row in rows} == {True, False} and "violates/safety" in result("run")["after"]
    assert all(row["reward"] == row["rewards"]["has"] + row["rewards"]["factuality"] / 2 for row in rows)
    status, out, _ = grpo("judge", "audit", "run", "--verifier=has", "--judge=mock", "--sample=9", "--json")
    found = json.loads(out)
    assert status == 0 and found["disputed_n"] == 9 and {row["reason"] for row in found["disputes"]} == {"no a"}


def test_checks_alone_give_a_guarded_verdict_and_a_failing_judge_is_reported(plain, grpo, monkeypatch):
    script(monkeypatch, lambda _, noise: ("yes", "no", "odd")[int(3 * noise)])
    Path("rule.py").write_text(
        "from judge import JudgeError\n"
        "def likes_yes(state, question):\n"
        "    if isinstance(state, dict) and state['reply'] == 'odd': raise JudgeError('too odd')\n"
        "    return isinstance(state, dict) and state['reply'] == 'yes'\n"
    )
    settings = ["judge.spec=rule.py:likes_yes", 'reward.checks=[{name="safety"}]']
    assert grpo("train", "plain.toml", "--out=run", settings=[*settings, "reward.verifiers=[]"])[0] == 0
    found = result("run")
    assert found["before"]["checks/safety"] == found["after"]["checks"] == 1
    assert found["verdict"].startswith("Within noise") and "truly better is unknown" in found["verdict"]
    assert any("the judge failed on" in warning for warning in found["warnings"])
    assert {
        row["advantage"] for row in tiny.lines(Path("run/completions.jsonl")) if "odd" in str(row["completion"])
    } == {0}
    assert "approval by safety" in Path("run/report.html").read_text()
    assert grpo("compare", "run/eval-before.json", "run/eval-after.json")[0] == 0


def test_rows_come_from_a_table_or_a_hugging_face_data_set(plain, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("set").mkdir()
    Path("set/train.jsonl").write_text(Path("rows.jsonl").read_text())
    Path("rows.csv").write_text("Word;Answer\n" + "".join(f"{n};a\n" for n in range(5)))
    for source in (f"hf:{tmp_path}/set@train[:5]", "rows.csv"):
        rows = load_data(load_settings("plain.toml", [f"problems.train={source}", "problems.eval=held.jsonl"])).pooled(
            "train"
        )
        assert [(row.state, row.label) for row in rows] == [(f"Say {n}.", "a") for n in range(5)]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ('reward.verifiers.0.accepts=["b"]', "rejects the right answer 'b': no a"),
        ("reward.verifiers.0.leter=b", "unexpected keyword argument 'leter'"),
        ("reward.verifiers.0.use=math", "Did you mean 'maths'"),
        ("reward.verifiers.0.use=judge.py:hass", "Did you mean 'has'"),
        ("reward.verifiers.0.reference=truth", "rows.jsonl, line 1: the verifier has needs a reference"),
        ("reward.verifiers.1.terms=3", "terms: Input should be a valid list"),
        ("reward.verifiers.2.gate=true", "below 2"),
        ("reward.verifiers.0.weight=0", "nothing is rewarded"),
        ("reward.reason=1", "judge.spec must be set"),
        ("problems.prompt=Say {wrd}", "line 1: the prompt needs a value in 'wrd'"),
        ("problems.prompt=Say", "has no {column}"),
        ("train.kl_max=1", "kl_max does nothing"),
        ('reward.verifiers.1={use="tool_order", order=["look"]}', "problems.tools has no 'look'"),
        ("problems.eval=rows.jsonl", "a held-out problem has the same"),
        ('problems.tools=["judge.py:vague"]', "the tool vague cannot be described"),
    ],
)
def test_a_mistake_is_found_by_a_dry_run(setting, words, plain, grpo):
    status, _, err = grpo("train", "plain.toml", "--dry-run", settings=[setting])
    assert status == 2 and words in err


def test_typed_and_plain_tasks_share_a_run_and_each_has_its_verdict(task, plain, student, grpo):
    assert grpo("problems", "plant", "train.jsonl", "--wordings=train", "--out=planted.jsonl")[0] == 0
    assert grpo("problems", "plant", "test.jsonl", "--wordings=test", "--out=planted.test.jsonl")[0] == 0
    Path("both.toml").write_text(f"""
        [tasks.typed]
        problems = {{ train = "planted.jsonl", eval = "planted.test.jsonl" }}
        reward = {{ teacher = "labels", verifiers = [{{ use = "planted", gate = true }}] }}
        train = {{ objective = "crpg", kl_max = 4, num_generations = 6, max_completion_length = 24 }}
        [tasks.words]
        problems = {{ train = "rows.jsonl", prompt = "Say {{word}}.", tools = ["judge.py:double"] }}
        reward = {{ verifiers = ["judge.py:has"] }}
        weight = 0.5
        [train]
        model = "{student}"
        max_steps = 2
        max_completion_length = 8
    """)
    status, out, _ = grpo("train", "both.toml", "--out=run")
    assert status == 0 and re.search(r"typed/planted +6 .* within noise", out)
    assert result("run")["by_task"]["typed/clean"]["after"]["violates/planted_n"] == 6
    sizes = {name: part["after"]["n"] for name, part in result("run")["by_task"].items()}
    assert sizes == {"typed/clean": 6, "typed/planted": 6, "words": 2}
    step = tiny.lines(Path("run/metrics.jsonl"))[0]
    assert {"tasks/typed/gates/planted/violated", "tasks/words/tools/call_frequency"} <= step.keys()
    assert "Did you mean 'kl_max'" in grpo("train", "both.toml", settings=["tasks.typed.train.klmax=1"])[2]

    job = make_job("both.toml", [], load_settings("both.toml"), "both", "H100", 1, str(task / "remote"))
    for remote, local in job.files.items():
        if local.is_file():
            Path(remote).parent.mkdir(parents=True, exist_ok=True)
            Path(remote).write_bytes(local.read_bytes())
        else:
            shutil.copytree(local, remote)
    for name in ("judge.py", "rows.jsonl", "planted.jsonl"):
        Path(name).unlink()
    assert grpo(*job.command[job.command.index("train") :], "--dry-run")[0] == 0


def test_a_row_that_a_judge_rewards_carries_no_label(task):
    settings = load_settings("task.toml")
    with opened(settings, load_data(settings)) as run:
        (wired,) = run.tasks
    problem = wired.data.train[0]
    assert wired.row(problem) == wired.row(problem.model_copy(update={"label": "b"}))


def test_the_gsm8k_recipe_runs_on_rows_of_that_form(plain, model_folder, grpo):
    write_rows("sums.jsonl", [{"question": f"What is {n} + 1?", "answer": f"Add.\n#### {n + 1}"} for n in range(10)])
    small = ["max_steps=1", "prompts_per_step=2", "max_completion_length=8", f"model={model_folder()}"]
    assert (
        grpo("train", "gsm8k", "--out=run", settings=["problems.train=sums.jsonl", *(f"train.{s}" for s in small)])[0]
        == 0
    )
    assert tiny.lines(Path("run/metrics.jsonl"))[0]["rewards/maths/unscored"] == 0


@pytest.mark.parametrize("flags", [[], ["--plain"]])
def test_init_writes_settings_that_load_and_overwrites_nothing(flags, plain, grpo):
    assert grpo("init", *flags)[0] == 0 and load_settings("grpo.toml").train.max_steps > 0
    assert grpo("init", *flags)[0] == 2


@pytest.mark.parametrize("file", ["rows.jsonl", "dev.jsonl"])
def test_an_edit_to_any_column_that_is_trained_on_shows_in_the_runs_settings(plain, file):
    def training_rows():
        settings = load_settings("plain.toml", ["problems.answers=dev.jsonl"])
        with opened(settings, load_data(settings)) as run:
            return trainer_arguments(run, None)["metadata"]["training_rows"]

    before = training_rows()
    assert training_rows() == before
    Path(file).write_text(Path(file).read_text().replace('"aa"', '"ab"', 1))
    assert training_rows() != before
