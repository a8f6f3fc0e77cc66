"""Certificates, the anchor and the report, through the command line."""

import json
from html.parser import HTMLParser

import pytest

from grpo.errors import SetupError
from judge import Choice
from judge.remote.systemone import write_answer
from launch.pipeline.development import Anchor
from launch.settings.load import load_settings
from problems import Problem, write_problems
from tests import tiny
from tests.launch.conftest import QUESTIONS
from tests.services import QUESTIONS as WIRE
from tests.services import service

YES_OR_NO = QUESTIONS[1][0]


def judge_by(rule, version=("v1",)):
    """A service that gives all the probability to the option that `rule(state, options)` picks."""

    async def answer(body, _):
        questions = WIRE.validate_python(body["questions"])
        picked = {name: rule(body["state"], list(question.options())) for name, question in questions.items()}
        shares = {name: {key: float(key == picked[name]) for key in q.options()} for name, q in questions.items()}
        answers = {name: write_answer(question, shares[name]) for name, question in questions.items()}
        return {"model": version[-1], "answers": answers}

    return service(answer)


def by_parity(state, options):
    return sorted(options)[int(state.split()[1]) % 2]


def labelled(path, start, count=120):
    """Problems of all three kinds whose labels are what `by_parity` answers."""
    problems = [Problem(state=f"Case {n}", question=QUESTIONS[n % 3][0]) for n in range(start, start + count)]
    labels = [p.question.value(by_parity(p.state, list(p.question.options()))) for p in problems]
    write_problems(
        path, [p.model_copy(update={"label": label}) for p, label in zip(problems, labels, strict=True)], True
    )


def result_of(run):
    return json.loads((run / "eval.json").read_text())


def test_recorded_verdicts_are_certified_and_then_correct_a_rate(grpo, tmp_path):
    rows = [(True, True)] * 90 + [(True, None)] * 10 + [(False, False)] * 70 + [(False, True)] * 30
    (tmp_path / "v").write_text("".join(json.dumps({"label": a, "verdict": b}) + "\n" for a, b in rows))
    found = json.loads(grpo("judge", "certify", tmp_path / "v", "--json", f"--out={tmp_path}/c")[1])
    assert (found["status"], found["sensitivity"], found["specificity"], found["missing"]) == ("refused", 0.9, 0.7, 10)
    assert "70 of 100" in grpo("judge", "certify", tmp_path / "v")[1]
    out = grpo("judge", "correct", tmp_path / "c", "--passed=600", "--of=1000")[1]
    assert "corrected 50.0% (95% interval 39.4% to 60.3%)" in out
    assert grpo("judge", "correct", tmp_path / "c", "--passed=0", "--of=1000")[0] == 2

    rows = [
        (label, label if n % 5 else None) for label in (True, False) for n in range(100)
    ]  # Never wrong, at times mute
    (tmp_path / "v").write_text("".join(json.dumps({"label": a, "verdict": b}) + "\n" for a, b in rows))
    grpo("judge", "certify", tmp_path / "v", f"--out={tmp_path}/c")
    assert "corrected 20.0%" in grpo("judge", "correct", tmp_path / "c", "--passed=160", "--of=1000")[1]
    (tmp_path / "v").write_text('{"label": "pass", "verdict": "pass"}\n' * 100)
    assert "Insufficient" in grpo("judge", "certify", tmp_path / "v")[1]
    (tmp_path / "v").write_text('{"label": true, "verdict": "yes"}')
    assert "line 1" in grpo("judge", "certify", tmp_path / "v")[2]


def test_a_judge_that_follows_order_or_length_shows_it(task, grpo):
    labelled(task / "labels.jsonl", 100)
    for rule, flips in [
        (lambda _, o: o[0], (1, 0)),
        (lambda s, o: sorted(o)[len(s) > 50], (0, 1)),
        (by_parity, (0, 0)),
    ]:
        with judge_by(rule) as (url, _):
            out = grpo("judge", "certify", "labels.jsonl", "--judge=systemone:m", f"--url={url}", "--json")[1]
        found = json.loads(out)
        assert (found["order_flips"], found["length_flips"]) == flips
        assert found["status"] == ("certified" if rule is by_parity else "refused")


def test_training_admits_a_judge_by_its_certificate(task, grpo):
    def train(*settings):
        return grpo("train", "task.toml", f"--out=runs/{len(settings)}", settings=["train.max_steps=1", *settings])

    labelled(task / "labels.jsonl", 100)
    grpo("judge", "certify", "labels.jsonl", "--judge=mock", "--out=mock.json")
    assert "has no certificate" in train()[2] and "has no certificate" in result_of(task / "runs/0")["verdict"]
    assert train("judge.require_certificate=true")[0] == 2
    assert "was refused" in train("judge.certificate=mock.json")[2] and not (task / "runs/1/config.json").exists()
    assert train("judge.certificate=mock.json", "judge.override_certificate=true")[0] == 0
    assert result_of(task / "runs/2")["judge"]["certificate"]["overridden"]

    with judge_by(by_parity, versions := ["v1"]) as (url, _):
        grpo("judge", "certify", "labels.jsonl", "--judge=systemone:m", f"--url={url}", "--out=good.json")
        good = ["judge.spec=systemone:m", f"judge.url={url}", "judge.certificate=good.json"]
        assert train(*good)[0] == 0 and "certified at a bar of 80%" in result_of(task / "runs/3")["verdict"]
        assert "it is for systemone:m" in train(*good, "judge.spec=systemone:other")[2]
        question = Choice(instructions="Team?", criteria={"x": None, "y": None})
        write_problems("new.jsonl", [Problem(state=f"New {n}", question=question) for n in range(9)])
        assert "not measured on" in train(*good, "problems.train=new.jsonl")[2]
        versions.append("v2")
        assert "v2 answers now" in train(*good, "train.seed=1")[2]
        labelled(task / "labels.jsonl", 101)
        assert "has changed since" in train(*good)[2]


@pytest.fixture
def says_yes(task, grpo):
    """Settings that go on from a student which answers yes, as every label does."""
    for name, start, count in (("train", 0, 12), ("test", 20, 8), ("dev", 30, 40)):
        rows = [Problem(state=f"Case {n}", question=YES_OR_NO, label=True) for n in range(start, start + count)]
        write_problems(f"{name}.jsonl", rows, overwrite=True)
    warm_up = ["problems.answers=train.jsonl", "train.sft_steps=3", "train.sft_learning_rate=1e-3", "train.max_steps=1"]
    grpo("train", "task.toml", "--out=start", settings=warm_up)
    assert result_of(task / "start")["after"]["accuracy"] == 1
    steps = ["train.max_steps=20", "train.learning_rate=1e-3", "train.num_generations=16", "train.scale_rewards=none"]
    return ["train.model=start/model", "anchor.problems=dev.jsonl", "anchor.every=2", "judge.spec=systemone:m", *steps]


def test_the_anchor_holds_a_run_whose_judge_is_wrong_and_keeps_the_best_model(says_yes, task, grpo):
    run = task / "runs/task"
    with judge_by(lambda *_: "false") as (url, _):
        status, out, _ = grpo("train", "task.toml", settings=[*says_yes, f"judge.url={url}"])
        metrics, looks = tiny.lines(run / "metrics.jsonl"), json.loads((run / "anchor.json").read_text())["looks"]
        assert status == 0 and "Held by the anchor" in out and "The best model is that of step 0" in out
        assert len(metrics) < 20 and metrics[-1]["anchor/state"] == "hold"
        assert looks[-1]["reward"] > looks[0]["reward"] and looks[-1]["anchor"] < looks[0]["anchor"]
        assert result_of(run)["after"]["accuracy"] == 1
        assert tiny.flat(tiny.load(run / "model")).equal(tiny.flat(tiny.load("start/model")))
        assert grpo("train", "task.toml", settings=[*says_yes, f"judge.url={url}"])[1] == out
    assert tiny.lines(run / "metrics.jsonl") == metrics and "anchor (labels)" in (run / "report.html").read_text()


def test_a_sound_judge_is_not_held_and_a_plateau_ends_the_run(says_yes, task, grpo):
    with judge_by(lambda *_: "true") as (url, _):
        out = grpo("train", "task.toml", settings=[*says_yes, f"judge.url={url}", "anchor.patience=3"])[1]
    assert "Stopped at step 6, as the development set shows no new best" in out and "Held" not in out


def test_a_certified_judge_can_be_the_anchor(task, grpo):
    labelled(task / "labels.jsonl", 100)
    labelled(task / "dev.jsonl", 300, 12)
    with judge_by(by_parity) as (url, _):
        for spec, more in (("systemone:m", [f"--url={url}"]), ("mock", [])):
            grpo("judge", "certify", "labels.jsonl", f"--judge={spec}", *more, f"--out={spec[:4]}.json")
        anchor = ["anchor.problems=dev.jsonl", "anchor.judge=systemone:m", f"anchor.url={url}"]
        assert "does not apply" in grpo("train", "task.toml", settings=[*anchor, "anchor.certificate=mock.json"])[2]
        assert grpo("train", "task.toml", settings=[*anchor, "anchor.certificate=syst.json"])[0] == 0
    record = json.loads((task / "runs/task/anchor.json").read_text())
    assert record["instrument"] == "a certified judge" and [look["step"] for look in record["looks"]] == [0, 4]


@pytest.mark.parametrize("name", ["train.jsonl", "test.jsonl"])
def test_the_development_set_is_neither_trained_nor_tested_on(name, task, grpo, model_folder):
    status, _, err = grpo("train", "task.toml", settings=[f"anchor.problems={name}", f"train.model={model_folder()}"])
    assert status == 2 and "a development problem has the same" in err


def test_the_report_is_offline_and_keeps_text_as_text(task, grpo):
    sly = Problem(state="<script>alert(1)</script><img src=x>", question=YES_OR_NO, label=True)
    write_problems("test.jsonl", [sly], overwrite=True)
    grpo("train", "task.toml", settings=["train.beta=0.1"])
    written, tags, texts = (task / "runs/task/report.html").read_text(), set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), lambda text: texts.append(text.strip())
    parser.feed(written)
    assert "svg" in tags and not tags & {"script", "img", "link", "image", "iframe"} and sly.state in texts
    lines = result_of(task / "runs/task")["verdict"].splitlines()
    headings = [*lines, "KL from the reference", "Before and after", "Peak memory"]
    assert [text for text in texts if text in headings] == headings
    for name in ("report.html", "eval.json"):
        (task / "runs/task" / name).unlink()
    assert grpo("report", "runs/task")[0] == 0 and "no final evaluation" in (task / "runs/task/report.html").read_text()


def test_the_anchors_judge_is_billed_at_its_own_prices_under_the_runs_cap(task):
    anchor = ["anchor.problems=test.jsonl", "anchor.judge=systemone:m", "anchor.certificate=c.json"]
    prices = ["judge.input_price=1", "judge.max_cost=5", "anchor.input_price=30", "anchor.output_price=60"]
    judge = load_settings("task.toml", anchor + prices).second_judge(None)
    assert (judge.input_price, judge.output_price, judge.max_cost) == (30, 60, 5)
    assert load_settings("task.toml", anchor + prices[:2]).second_judge(None).input_price is None


def test_a_look_that_fails_costs_no_step_and_is_made_on_resuming(task, grpo, monkeypatch):
    def fail_at_step_2(self, trainer):
        if trainer.state.global_step == 2:
            raise SetupError("the verifier is down")
        return measure(self, trainer)

    labelled(task / "dev.jsonl", 300, 12)
    measure, settings = Anchor._measure, ["anchor.problems=dev.jsonl", "anchor.every=2"]
    with monkeypatch.context() as patch:
        patch.setattr(Anchor, "_measure", fail_at_step_2)
        status, _, err = grpo("train", "task.toml", settings=settings)
    assert status == 2 and "saved at step 2" in err and not (task / "runs/task/model").exists()
    assert grpo("train", "task.toml", settings=settings)[0] == 0
    assert [look["step"] for look in json.loads((task / "runs/task/anchor.json").read_text())["looks"]] == [0, 2, 4]
