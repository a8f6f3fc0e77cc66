"""From a table to a student, on exact groups."""

import json
from pathlib import Path

import pytest
import torch

import launch
from grpo.run.folder import RunFolder
from judge.specs import MockJudge
from judge.types import Verdict
from launch.pipeline import development
from launch.pipeline.start import exact_stage, prepare
from launch.pipeline.train import train_and_examine
from launch.prepare.checks import load_data
from launch.prepare.plan import planned
from launch.settings.load import load_settings
from launch.student.model import Student
from problems import Problem
from tests import tiny
from tests.services import service, systemone

ASKING = ["--state=text", "--question=Team?"]


def table(name, rows):
    Path(name).write_text("text,team\n" + "".join(f"{text},{team}\n" for text, team in rows))


def cases(numbers):
    return [(f"{n} {'xxxx' if n % 2 else 'oooo'}", "ab"[n % 2]) for n in numbers]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def train(grpo, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table("rows.csv", cases(range(300)))

    def run(*flags, steps=2, settings=()):
        small = [f"train.model={model_folder()}", f"train.max_steps={steps}", "train.learning_rate=0.01"]
        return grpo("train", "rows.csv", *flags, settings=[*small, *settings])

    return run


@pytest.fixture
def asked(monkeypatch):
    """The mock judge becomes one that tells the two kinds apart, but likes "a" so much that it always says so."""
    states = []

    async def ask(_, state, questions):
        states.append(state)
        chance = 0.4 if "xxxx" in state else 0.02
        return Verdict({"answer": {"a": 1 - chance, "b": chance}}, "biased")

    monkeypatch.setattr(MockJudge, "ask", ask)
    return states


def test_labels_make_a_student_that_answers_by_plain_greedy_decoding(train):
    status, out, err = train(*ASKING, "--label=team", steps=150)
    result, card = read("runs/rows/eval.json"), read("runs/rows/model/student.json")
    assert status == 0 and "216 to train on, 24 for development, and 60 held out" in err and "warm-up 1" not in err
    assert (result["before"]["malformed_rate"], result["after"]["accuracy"], card["prompt_version"]) == (1, 1, 2)
    assert result["verdict"].startswith("Improved") and not result["warnings"]
    for page in (out, Path("runs/rows/report.html").read_text()):
        assert "TF-IDF with logistic regression" in page and "the commonest training answer" in page
    assert train(*ASKING, "--label=team", steps=150)[:2] == (0, out)


def test_a_service_is_kept_ahead_by_default_which_changes_no_weight(train):
    def weights(out, *settings):
        flags = *ASKING, "--label=team", "--judge=systemone:m", f"--out={out}"
        status, _, err = train(*flags, steps=7, settings=["reward.teacher=judge", f"judge.url={url}", *settings])
        assert status == 0 and ("kept 4 steps ahead" in err) == (not settings)
        return Path(out, "model/model.safetensors").read_bytes()

    with service(systemone) as (url, _):
        assert weights("ahead") == weights("waiting", "train.steps_ahead=0")


@pytest.mark.parametrize(
    ("given", "begun", "ahead"),
    [
        ([], {}, 4),
        (["judge.spec=local:some/model"], {}, 0),
        (["exact.steps_ahead=1"], {}, 1),
        ([], {"train": {"model": "m"}}, 0),
    ],
)
def test_a_first_stage_keeps_only_a_service_ahead(given, begun, ahead, monkeypatch):
    monkeypatch.setattr(RunFolder, "begun_with", begun)
    assert exact_stage(load_settings("mopd", given)).train.steps_ahead == ahead


def test_a_judges_bias_is_taken_out_and_reported(train, asked):
    settings = ["reward.teacher=judge", "reward.correct_bias=true"]
    status, out, _ = train(*ASKING, "--label=team", "--judge=mock", steps=150, settings=settings)
    result = read("runs/rows/eval.json")
    scores = {name: rival["score"] for name, rival in result["yardstick"][""]["rivals"].items()}
    assert status == 0 and "corrected by similar texts, which changed 108 of 216 answers" in out
    assert scores == {"judge": 0.5, "teacher": 1, "commonest": 0.5, "tfidf": 1} and result["after"]["accuracy"] == 1
    assert len(asked) == len(set(asked)) == 300


@pytest.mark.parametrize(
    ("labelled", "settings", "way"),
    [
        (100, [], "labelled rows"),
        (0, ["reward.shares=even"], "stated shares"),
        (0, ["reward.correct_bias=false"], None),
        (0, [], None),
    ],
)
def test_rows_with_and_without_labels_mix(labelled, settings, way, train, asked):
    table("rows.csv", [(text, team * (n < labelled)) for n, (text, team) in enumerate(cases(range(300)))])
    flags = "--label=team", "--judge=mock", "--options", "a", "b"
    assert train(*ASKING, *flags, steps=8, settings=settings)[0] == 0
    assert [report["by"] for report in read("runs/rows/eval.json")["judge"]["corrections"]] == [way] * bool(way)
    targets = {}
    for line in tiny.lines(Path("runs/rows/completions.jsonl")):
        if '"b"' in line["completion"] and "xxxx" in line["prompt"][0]["content"]:
            targets[int(line["prompt"][0]["content"].split()[-2])] = line["advantage"]
    assert {number < labelled for number in targets} == {False, labelled > 0}
    for number, target in targets.items():
        assert target == 1 if number < labelled else 0.5 < target < 1 if way else target == pytest.approx(0.4)


def test_a_judge_that_fails_on_the_rows_that_would_correct_it_is_left_uncorrected(train, asked, monkeypatch):
    async def fail(_, problems, hidden):
        return [None] * len(problems)

    table("rows.csv", [(text, team * (n < 100)) for n, (text, team) in enumerate(cases(range(300)))])
    monkeypatch.setattr("launch.pipeline.resources.probabilities_of_all", fail)
    monkeypatch.setattr("launch.pipeline.heldout.teacher_answers", lambda _, items, *__: ["a"] * len(items))
    assert train(*ASKING, "--label=team", "--judge=mock", "--options", "a", "b")[0] == 0
    assert read("runs/rows/eval.json")["judge"]["corrections"] == []


def test_a_run_from_when_the_default_was_to_guess_keeps_its_teacher(train, asked):
    def ways():
        assert train(*ASKING, "--label=team", "--judge=mock", settings=["reward.teacher=judge"])[0] == 0
        return [report["by"] for report in read("runs/rows/eval.json")["judge"]["corrections"]]

    assert ways() == ways() == []
    config = read("runs/rows/config.json")
    del config["bias_rule"]
    Path("runs/rows/config.json").write_text(json.dumps(config))
    assert ways() == ways() == ["similar texts"]


@pytest.mark.parametrize("given", [{}, {"reward.correct_bias": True}])
def test_a_second_stage_guesses_only_if_the_first_does(given):
    reward = load_settings("mopd", given).sampled_stage().reward
    assert reward.correct_bias is True  # As stored runs have it in their identity
    assert reward.corrects_bias("grpo") == reward.guesses_bias == bool(given)


def test_the_model_is_the_one_that_did_best_on_the_development_rows(train, monkeypatch):
    scores = iter([0.5, 0.9, 0.7])
    monkeypatch.setattr(development, "fmean", lambda _: next(scores))
    for _ in range(2):
        status, out, _ = train(
            *ASKING, "--label=team", steps=4, settings=["train.save_steps=3", "train.save_total_limit=2"]
        )
        assert status == 0 and "The model is that of step 3 of 4" in out
        kept, third = (tiny.flat(tiny.load(f"runs/rows/{name}")) for name in ("model", "checkpoints/step-000003"))
        assert torch.equal(kept, third) and read("runs/rows/model/student.json")["prompt_version"] == 2


def test_a_long_list_of_options_is_left_out_wherever_the_student_is_asked(train, grpo):
    table("rows.csv", [(f"Case {n}", f"team_{n % 255}") for n in range(765)])
    assert train(*ASKING, "--label=team")[0] == 0 and grpo("export", "runs/rows", "--out=export")[0] == 0
    trained = tiny.lines(Path("runs/rows/completions.jsonl"))[0]["prompt"][0]["content"]
    state, prompt_format = trained.splitlines()[-1], Student("export").prompt_format
    assert trained == f'Team?\nReply with JSON only: {{"choice": <option>}}\n\n{state}'
    question = {"type": "choice", "instructions": "Team?", "criteria": {f"team_{n}": None for n in range(255)}}
    assert prompt_format.prompt(Problem(state=state, question=question))[0]["content"] == trained
    another = Problem(state=state, question=question | {"criteria": {"b": None, "a": None}})
    assert prompt_format.prompt(another)[0]["content"] == trained.replace("?\n", "?\nOptions: a, b\n")


@pytest.mark.parametrize("imported", [False, True])
def test_a_few_rows_that_are_held_out_too_are_left_out_of_training(imported, train, grpo):
    table("test.csv", [row for row in cases(range(286, 400)) if row[1] == "a"])
    if imported:
        grpo("problems", "import", "test.csv", *ASKING, "--label=team", "--options=a,b", "--out=test.jsonl")
    status, out, _ = train(*ASKING, "--label=team", f"--eval=test.{'jsonl' if imported else 'csv'}", "--dry-run")
    assert status == 0 and "left 7 of 300 rows out" in out and "264 to train on, 29 for development, and 57 held" in out
    assert (
        "Warning" not in out
        and "a held-out problem has the same" in train(*ASKING, "--label=team", "--eval=rows.csv")[2]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give --state COLUMN and --question TEXT"),
        (ASKING, "nothing to learn from"),
        ([*ASKING, "--judge=mock"], "--options"),
        ([*ASKING, "--label=teem"], "Did you mean 'team'"),
        ([*ASKING, "--label=text"], "would show the student the answer"),
        ([*ASKING, "--label=team", "--options=a,c"], "rows.csv, line 3: the label 'b'"),
        ([*ASKING, "--label=team", "--set=reward.reason=1"], "cannot list every reason"),
        ([*ASKING, "--options=a,b", "--judge=mock", "--set=reward.shares={a=1,c=1}"], "must name each option"),
    ],
)
def test_a_mistake_exits_2(flags, message, train):
    status, out, err = train(*flags)
    assert (status, out) == (2, "") and message in err and not Path("runs").exists()


@pytest.mark.parametrize(
    ("rows", "overrides", "expected"),
    [
        (50, {}, (60, 4)),
        (2000, {}, (180, 8)),
        (2000, {"train.num_train_epochs": 1, "train.prompts_per_step": 10}, (144, 10)),
    ],
)
def test_the_plan_follows_the_data_and_gives_way_to_the_user(rows, overrides, expected, train):
    table("rows.csv", cases(range(rows)))
    settings = load_settings(
        "rows.csv", {"table.state": "text", "table.question": "?", "table.label": "team"} | overrides
    )
    config = planned(settings, load_data(settings).tasks[""], len)[0].train
    assert (config.max_steps, config.prompts_per_step) == expected
    assert config.max_completion_length == len('{"choice": "a"}') + 2


def table_plan(rows, model, **overrides):
    table("rows.csv", cases(range(rows)))
    asking = {"table.state": "text", "table.question": "?", "table.label": "team", "train.model": str(model)}
    return prepare(load_settings("rows.csv", asking | overrides, "run"))[:2]


@pytest.mark.parametrize(("rows", "has_bf16", "bf16"), [(300, True, False), (5000, True, True), (5000, False, False)])
def test_only_a_large_table_trains_in_bf16(rows, has_bf16, bf16, task, model_folder, monkeypatch):
    monkeypatch.setattr("grpo_kernels.linear.HAS_BF16", has_bf16)
    assert table_plan(rows, model_folder())[0].train.cpu_bf16 == bf16


def test_a_run_that_is_still_in_its_first_stage_keeps_its_precision(task, model_folder):
    staged = {"exact.max_steps": 1, "train.objective": "grpo"}
    settings, data = table_plan(40, model_folder(), **staged, **{"train.cpu_bf16": True})
    train_and_examine(settings.exact_stage(), data, RunFolder("run"))
    assert table_plan(40, model_folder(), **staged)[0].train.cpu_bf16


def test_an_exact_stage_goes_before_a_sampled_one_and_each_has_its_gain(task, grpo, model_folder):
    settings = [f"train.model={model_folder()}", "reward.reason=0.5", "exact.num_train_epochs=0.5", "train.max_steps=1"]
    for _ in range(2):
        status, out, _ = grpo("train", "task.toml", settings=settings)
        assert status == 0 and "1, exact" in out and "2, grpo" in out
    assert len(tiny.lines(task / "runs/task/exact/metrics.jsonl")) == 3
    first, last = read("runs/task/exact/eval.json"), read("runs/task/eval.json")
    assert [stage["after"] for stage in last["stages"]] == [first["after"], last["after"]] and last["before"] == first[
        "after"
    ]
    assert all(
        '"reason": "It says: Case' in line["completion"]
        for line in tiny.lines(task / "runs/task/exact/completions.jsonl")
    )
    assert (
        read("runs/task/model/student.json")["prompt_version"] == 2 and not Path("runs/task/exact/judge.jsonl").exists()
    )


def test_a_student_of_version_1_keeps_its_prompt_on_exact_groups(task):
    launch.train("task.toml", {"train.objective": "exact", "train.max_steps": 1})
    assert read("runs/task/model/student.json")["prompt_version"] == 1
    assert tiny.lines(task / "runs/task/completions.jsonl")[0]["prompt"][0]["content"].startswith("Reply with JSON")


def test_only_the_held_out_table_needs_labels_and_it_need_not_have_them_all(train, asked):
    table("test.csv", cases(range(400, 440, 2)))
    assert train(*ASKING, "--label=team", "--rename=b=c", "--eval=test.csv", "--dry-run")[0] == 0
    Path("rows.csv").write_text("text\n" + "".join(f"{text}\n" for text, _ in cases(range(30))))
    assert train(*ASKING, "--label=team", "--options=a,b", "--judge=mock", "--eval=test.csv")[0] == 0
    assert read("runs/rows/eval.json")["after"]["accuracy_n"] == len(tiny.lines(Path("runs/rows/held-out.jsonl"))) == 20


def test_a_handful_of_labels_does_not_decide_the_verdict(train, asked):
    table("rows.csv", [(text, team * (n < 10)) for n, (text, team) in enumerate(cases(range(200)))])
    assert train(*ASKING, "--label=team", "--judge=mock")[0] == 0
    result = read("runs/rows/eval.json")
    assert "agreement with the judge" in result["verdict"] and "Only 2 of the 40" in result["verdict"]
    assert result["yardstick"][""]["student"]["score_n"] == 40


def test_a_settings_file_with_a_table_is_trained_and_scored_alike(train, model_folder):
    tables = '[problems]\ntrain = "rows.csv"\n[table]\nstate = "text"\nquestion = "?"\nlabel = "team"\n'
    Path("own.toml").write_text(f'{tables}[train]\nmodel = "{model_folder()}"\nmax_steps = 2\n')
    assert launch.train("own.toml")["stages"][0]["objective"] == "exact"
    again, after = launch.evaluate("runs/own", "own.toml"), read("runs/own/eval-after.json")
    assert (again["settings"], again["rows"]) == (after["settings"], after["rows"])


def test_a_students_option_is_never_dropped_in_silence(train, grpo):
    table("rows.csv", [(f"Case {n}", "abc"[n % 3]) for n in range(30)])
    assert train(*ASKING, "--label=team", "--out=first", steps=1)[0] == 0
    table("rows.csv", cases(range(30)))
    reworded, parent = ("--state=text", "--question=Which team?", "--label=team"), ["train.model=first"]
    status, _, err = train(*reworded, "--dry-run", settings=parent)
    assert status == 2 and "could answer c to 'Team?'" in err
    assert train(*reworded, "--options=a,b", "--dry-run", settings=parent)[0] == 0
    assert train(*ASKING, "--label=team", "--dry-run", settings=parent)[0] == 0
    grpo("problems", "import", "rows.csv", *ASKING, "--label=team", "--out=rows.jsonl")
    assert "could answer c to 'Team?'" in grpo("train", "rows.jsonl", "--dry-run", settings=parent)[1]
