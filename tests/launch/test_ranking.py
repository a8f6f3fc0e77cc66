"""`grpo compare` on runs whose settings differ."""

import json
from dataclasses import asdict
from itertools import combinations
from pathlib import Path

import pytest

from evaluation.baselines import beside, cheap_answers
from evaluation.compare import change
from evaluation.outcomes import FORMAT_ONLY, Generated, outcome_of
from evaluation.render.verdict import verdict
from evaluation.result import stored
from grpo import Config
from grpo.run.folder import RunFolder
from problems import Problem
from problems.prompt import reply_text

QUESTION = {"type": "decision", "instructions": "Late?"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, right, rows=range(100), marking=(), training_rows="same", **train):
        """It is right on the rows below `right`."""
        problems = [Problem(state=f"Row {row}", question=QUESTION, label=row % 2 == 0) for row in rows]
        replies = [json.dumps({"decision": (row % 2 == 0) == (row < right)}) for row in rows]
        outcomes = [outcome_of(p, Generated(text, False), None, ()) for p, text in zip(problems, replies, strict=True)]
        (folder := RunFolder(name)).path.mkdir()
        folder.write("eval-after", stored(name, problems, outcomes, dict(marking)))
        config = asdict(Config(model="m", output_dir=name, **train))
        judge = {"spec": "mock", "cache": f"{name}/c"}
        folder.write("config", {"train": config, "identity": {}, "judge": judge, "training_rows": training_rows})
        folder.metrics.touch()
        return name

    return write


def test_runs_are_grouped_by_their_settings_and_ranked_on_the_rows_that_they_share(run, grpo):
    names = [run("slow", 50), run("fast", 90, learning_rate=0.1), run("fast2", 86, learning_rate=0.1, seed=2)]
    names.append(run("long", 85, range(20, 140), learning_rate=0.1, max_steps=9))
    found = json.loads(grpo("compare", *names, "--json")[1])
    assert found["n"] == 80 and found["differing"] == ["train.learning_rate", "train.max_steps"]
    assert [(group["runs"], group["score"], group["verdict"]) for group in found["groups"]] == [
        (["fast", "fast2"], pytest.approx(68 / 80), "first"),
        (["long"], 65 / 80, "within noise"),
        (["slow"], 30 / 80, "behind"),
    ]
    printed = grpo("compare", *names)[1]
    assert "87.5%, 82.5%" in printed and "train.max_steps" in printed and "train.seed" not in printed


def test_seeds_of_one_training_are_still_held_against_the_baseline(run, grpo):
    names = run("old", 50), run("a", 90, learning_rate=0.1), run("b", 88, learning_rate=0.1, seed=2, save_steps=7)
    assert json.loads(grpo("compare", *names, "--json")[1])["verdict"] == "improved"


def test_a_student_that_only_prefers_common_options_gets_the_verdict_that_its_run_gave(run, grpo):
    """Each row offers two of ten teams, and the earlier one is right. No single answer is right on most rows."""
    offers = list(combinations("abcdefghij", 2)) * 2
    questions = [{"type": "choice", "instructions": "Team?", "criteria": dict.fromkeys(offer)} for offer in offers]
    problems = [Problem(state=f"Hi {n}", question=question, label=offers[n][0]) for n, question in enumerate(questions)]
    before = [outcome_of(problem, Generated("Hm", False), None, ()) for problem in problems]
    after = [outcome_of(p, Generated(reply_text(p.question, p.label), False), None, ()) for p in problems]
    rivals = cheap_answers([(p, p.label) for p in problems], {problem.id: problem for problem in problems})
    folder, standing = RunFolder(run("priors", 0)), beside(after, rivals)
    folder.write("eval-before", stored("old", problems, before, {}))
    folder.write("eval-after", stored("new", problems, after, {}))
    folder.write("eval", change(before, after) | {"standing": standing, "judge": {}})

    assert verdict(change(before, after), standing).lower().startswith(FORMAT_ONLY)
    assert json.loads(grpo("compare", "priors/eval-before.json", "priors", "--json")[1])["verdict"] == FORMAT_ONLY
    folder.metrics.unlink()
    assert json.loads(grpo("compare", "priors/eval-before.json", "priors", "--json")[1])["verdict"] == FORMAT_ONLY
    Path("priors/eval.json").unlink()
    assert json.loads(grpo("compare", "priors/eval-before.json", "priors", "--json")[1])["verdict"] == FORMAT_ONLY


def test_an_eval_json_outside_a_run_is_not_taken_for_a_runs_result(run, grpo):
    for name, right in (("eval-before", 50), ("eval-after", 90), ("eval", 70)):
        Path(run(name, right), "eval-after.json").rename(f"{name}.json")
    found = json.loads(grpo("compare", "eval-before.json", "eval-after.json", "--json")[1])
    assert found["difference"] == pytest.approx(0.4)


def test_runs_on_a_file_that_was_edited_between_them_are_not_seeds(run, grpo):
    names = run("old", 50, learning_rate=0.1), run("a", 60), run("b", 90, training_rows="mended", seed=2)
    found = json.loads(grpo("compare", *names, "--json")[1])
    assert [group["runs"] for group in found["groups"]] == [["b"], ["a"], ["old"]]
    assert "training_rows" in found["differing"]
    unrecorded = run("c", 88, training_rows=None, seed=3)
    assert json.loads(grpo("compare", "old", "a", unrecorded, "--json")[1])["runs"] == [0.1, 0.38]
    assert len(json.loads(grpo("compare", *names, unrecorded, "--json")[1])["groups"]) == 4


def test_seeds_may_give_the_same_replies_but_a_copy_of_a_run_is_no_replication(run, grpo):
    names = run("old", 50), run("a", 90), run("b", 90, seed=2)
    assert json.loads(grpo("compare", *names, "--json")[1])["runs"] == [0.4, 0.4]
    assert "given twice" in grpo("compare", "old", "a", run("copy", 90))[2]


def test_runs_that_different_verifiers_marked_are_not_ranked(run, grpo):
    strict = run("strict", 60, marking={"accuracy": ["exact"]}, learning_rate=0.1)
    lenient = [run(name, 90, marking={"accuracy": ["maths"]}, max_steps=len(name)) for name in ("a", "bb")]
    status, _, err = grpo("compare", strict, *lenient)
    assert status == 2 and "different verifiers, ['exact'] and ['maths']" in err


def test_runs_that_share_no_rows_are_refused(run, grpo):
    status, _, err = grpo("compare", run("a", 50), run("b", 50, range(100, 200), learning_rate=0.1))
    assert status == 2 and "share no held-out problems" in err


def test_a_model_that_is_no_run_can_be_the_baseline(run, grpo, model_folder):
    evaluation = json.loads(Path(run("old", 50), "eval-after.json").read_text()) | {"model": str(model_folder())}
    Path("base.json").write_text(json.dumps(evaluation))
    status, out, _ = grpo("compare", "base.json", run("new", 90))
    assert status == 0 and "Improved but not replicated" in out
