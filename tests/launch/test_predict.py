"""`grpo predict`: a student labels a table."""

import datetime
import json
import re
import shutil
import sqlite3
import tracemalloc
from contextlib import closing
from pathlib import Path

import openai
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

import launch
from launch.deploy.output import Output
from launch.student.model import Student
from problems import read_problems
from tests import tiny
from tests.launch.tables import message, read, write
from tests.services import grpo_serve

pytestmark = pytest.mark.usefixtures("in_empty_folder")

RELEASED = Path(__file__).parent.parent / "released/2c14cf8.zip"


@pytest.fixture
def computed(monkeypatch):
    states, answers = [], Student.answers
    monkeypatch.setattr(Student, "answers", lambda self, ask: states.extend(p.state for p in ask) or answers(self, ask))
    return states


def test_every_row_comes_out_in_order_as_typed(sorter, grpo, computed):
    rows = [
        ("007", "1 xxxx", " two\nlines "),
        ("-5", "", "é"),
        ("", "", ""),
        ("1e3", " 1 xxxx ", '"'),
        ("=1+1", "2 oooo", "@x"),
    ]
    write("in.csv", [("id", "Text", "answer"), *rows, ("long", "o" * 600, "")])
    status, out, err = grpo("predict", sorter, "in.csv", "--out=out.csv", "--probabilities")
    found = read("out.csv")
    assert "2 cells get an apostrophe" in err
    assert status == 0 and "Empty rows: 2" in out and "1 answers are empty" in out and len(computed) == 3
    assert [tuple(row.values())[:3] for row in found[:5]] == [*rows[:4], ("'=1+1", "2 oooo", "'@x")]
    assert [row["answer_2"] for row in found] == ["b", "", "", "b", "a", ""]
    assert found[0]["probability_2"] == found[0]["probability:b_2"] and 0.9 < float(found[0]["probability_2"]) < 1
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_a_blank_line_is_a_row_only_in_a_table_of_one_column(sorter):
    Path("one.csv").write_text("text\n1 xxxx, too\n\n2 oooo\n\n\n")
    Path("two.csv").write_text("id;text\n\n1;1 xxxx\n\n2\n")
    assert [launch.predict(sorter, f"{name}.csv", f"{name}.jsonl")["empty"] for name in ("one", "two")] == [1, 1]
    assert [row["text"] for row in tiny.lines(Path("one.jsonl"))] == ["1 xxxx, too", "", "2 oooo"]
    assert [row["answer"] for row in tiny.lines(Path("two.jsonl"))] == ["b", None]


def test_workbooks_and_parquet_keep_their_types(sorter):
    day = datetime.datetime(2024, 5, 6)
    parquet.write_table(pyarrow.table({"n": [1, None], "day": [day, day], "text": ["1 xxxx", "=2 oooo"]}), "in.parquet")
    launch.predict(sorter, "in.parquet", "out.parquet")
    found = parquet.read_table("out.parquet").to_pydict()
    assert (found["n"], found["day"], found["answer"]) == ([1, None], [day, day], ["b", "a"])
    launch.predict(sorter, "in.parquet", "out.xlsx")
    launch.predict(sorter, "out.xlsx", "again.xlsx")
    last = list(openpyxl.load_workbook("again.xlsx").active)[-1]
    assert [cell.value for cell in last[:4]] == [None, day, "=2 oooo", "a"] and last[2].data_type == "s"


def test_it_resumes_where_it_was_stopped(sorter, computed, monkeypatch):
    write("in.csv", [("text",), *((message(n % 25),) for n in range(40))])
    launch.predict(sorter, "in.csv", "whole.csv")
    monkeypatch.setattr("launch.deploy.output.CHUNK", 10)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        cells = Output._cells
        patch.setattr(Output, "_cells", lambda self, row: cells(self, row) if row.line < 15 else interrupt())
        launch.predict(sorter, "in.csv", "out.csv")
    computed.clear()
    assert not Path("out.csv").exists() and launch.predict(sorter, "in.csv", "out.csv")["distinct"] == 25
    assert len(computed) == 5 and [row["answer"] for row in read("out.csv")] == [
        row["answer"] for row in read("whole.csv")
    ]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_large_table_is_never_held(suffix, sorter, monkeypatch):
    monkeypatch.setattr("problems.io.text.BUFFER_BYTES", 2**16)  # As small beside this table as beside a large one
    rows = [{"text": message(n % 7), "notes": "é" + "n" * 2000} for n in range(10_000)]
    if suffix == ".csv":
        write("in.csv", [rows[0], *(row.values() for row in rows)])
    else:
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Student(str(sorter))  # So that imports are not counted
    tracemalloc.start()
    try:
        assert launch.predict(sorter, f"in{suffix}", "out.csv")["rows"] == 10_000
        assert tracemalloc.get_traced_memory()[1] < Path(f"in{suffix}").stat().st_size / 2
    finally:
        tracemalloc.stop()
    assert read("out.csv")[-1]["notes"] == rows[-1]["notes"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["in.csv", "--out=in.csv", "--force"], "one of the files that this command reads"),
        (["in.csv", "--out=bad.csv"], "pass --force"),
        (["in.csv", "--out=out.txt"], "must end in"),
        (["in.csv", "--out=out.csv", "--state=txet"], "Did you mean 'text'"),
        (["bad.csv", "--out=out.csv"], "bad.csv, line 3"),
        (["odd.csv", "--out=out.csv"], "line 3 may be the header"),
        (["in.csv", "--out=out.csv", "--agreement=0.9"], "go with --fallback"),
        (["in.csv", "--out=out.csv", "--fallback=mock", "--agreement=95"], "such as 0.95"),
        (
            [
                "in.csv",
                "--out=out.csv",
                "--fallback=mock",
                "--agreement=0.99",
                "--calibration=odd.csv",
                "--state=message",
            ],
            "at least 299",
        ),
        (["in.csv", "--out=out.csv", "--question=Which?"], "together with --options"),
        (["in.csv", "--out=out.csv", "--question=A?", "--question=B?", "--type=decision"], "--question once"),
        (["in.csv", "--out=out.csv", "--type=tags"], "invalid choice"),
        (["in.csv"], "required: --out. See `grpo predict --help`"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(flags, complaint, sorter, grpo):
    write("in.csv", [("id", "text", "message"), (1, "1 xxxx", "2 oooo")])
    Path("bad.csv").write_text("id,text\n1,a\n2,b,c\n")
    Path("odd.csv").write_text("channel,message\nmail,a\ntext,b\nmail,c\n")
    status, _, err = grpo("predict", sorter, *flags)
    assert status == 2 and complaint in err and len(list(Path().iterdir())) == 3


def test_a_released_student_works_when_it_is_given_its_question(grpo):
    shutil.unpack_archive(RELEASED)
    problem = read_problems("problems.jsonl")[0]
    write("in.csv", [("text",), (problem.state,)])
    assert "Give the --question" in grpo("predict", "export", "in.csv", "--out=out.csv")[2]
    launch.predict("export", "in.csv", "out.csv", question=problem.question)
    expected = json.loads(Path("finished.json").read_text())["rows"][0]["probabilities"]
    assert float(read("out.csv")[0]["probability"]) == pytest.approx(max(expected.values()), abs=1e-4)


def test_the_temperature_comes_from_the_development_rows_and_is_used(sorter):
    card, found = (json.loads((sorter / name).read_text()) for name in ("model/student.json", "eval.json"))
    assert (found["probabilities"]["fitted_on"], found["probabilities"]["n"]) == (32, 80)
    assert card["temperature"] == found["probabilities"]["temperature"] != 1
    write("in.csv", [("text",), ("1 xxxx",)])
    launch.predict(sorter, "in.csv", "out.csv")
    assert float(read("out.csv")[0]["probability"]) == pytest.approx(33 / 34, abs=0.02)


def test_the_model_cards_example_runs_on_transformers_alone(sorter, grpo, monkeypatch, capsys):
    assert grpo("export", sorter, "--out=export")[0] == 0
    monkeypatch.chdir("export")
    (script,), names = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.S), {}
    exec(script, names)
    assert re.findall(r"^(?:from|import) (\w+)", script, re.M) == ["transformers"]
    assert [json.loads(names["ask"](message(n))) for n in (1, 2)] == [{"choice": "b"}, {"choice": "a"}]


def test_a_student_is_a_judge_but_not_by_letters(sorter, grpo):
    held_out = sorter / "held-out.jsonl"
    status, out, _ = grpo("judge", "ask", held_out, f"--judge=student:{sorter}")
    assert status == 0 and [json.loads(line)["answer"] for line in out.splitlines()] == [
        p.label for p in read_problems(held_out)
    ]
    for folder in (sorter, sorter / "model"):
        status, _, err = grpo("judge", "ask", held_out, f"--judge=local:{folder}")
        assert status == 2 and f"student:{folder}" in err


def test_eval_and_the_report_show_what_is_wrong(sorter, grpo):
    problems = [problem.record() | {"label": "a"} for problem in read_problems(sorter / "held-out.jsonl")]
    problems[0] |= {"state": "=" + "1" * 310 + " xxxx", "label": "b"}
    problems.append(problems[0] | {"label": "a", "state": problems[0]["state"] + "x"})
    Path("own.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    status, out, _ = grpo("eval", sorter, "own.jsonl", "--wrong=wrong.csv", "--max-tokens=20")
    wrong = read("wrong.csv")
    assert status == 0 and all(title in out for title in ("precision", "answer given", "surest errors", "surest rows"))
    assert len(wrong) >= 39 and all(row["truth"] != row["answer"] for row in wrong)
    assert any(row["state"].startswith("'=") and len(row["state"]) > 310 for row in wrong)
    page = (sorter / "report.html").read_text()
    assert "Accuracy against coverage" in page and "precision" in page and read(sorter / "wrong.csv") == []


@pytest.mark.parametrize(("force", "before"), [(False, None), (True, None), (True, "older")])
def test_what_is_written_at_out_meanwhile_is_kept_and_so_are_the_answers(force, before, sorter, computed, monkeypatch):
    write("in.csv", [("text",), ("1 xxxx",)])
    if before:
        Path("out.tsv").write_text(before)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="something else wrote"):
        patch.setattr(Output, "_cells", lambda *_: [Path("out.tsv").write_text("a day's work")])
        launch.predict(sorter, "in.csv", "out.tsv", force=force)
    assert Path("out.tsv").rename("mine").read_text() == "a day's work"
    launch.predict(sorter, "in.csv", "out.tsv")
    assert len(computed) == 1 and sorted(path.name for path in Path().iterdir()) == ["in.csv", "mine", "out.tsv"]


def test_files_with_the_names_of_scratch_files_are_untouched(sorter):
    write("out.csv.partial", [("text",), ("1 xxxx",)])
    with closing(sqlite3.connect("out.csv.progress")) as database:
        database.execute("CREATE TABLE answers (mine TEXT)")
    Path("out.csv.2.spend").write_text("rent,900\n")
    Path("out.csv.3.progress-journal").write_text("Dear diary")
    Path("out.csv.4.progress").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    launch.predict(sorter, "out.csv.partial", "out.csv")
    assert read("out.csv")[0]["answer"] == "b"
    assert {path: path.read_bytes() for path in Path().iterdir() if path.name != "out.csv"} == before


def test_a_resumed_job_clears_away_the_half_table_that_a_kill_left(sorter, monkeypatch):
    write("in.csv", [("text",), ("1 xxxx",)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        patch.setattr(Output, "_cells", lambda *_: interrupt())
        launch.predict(sorter, "in.csv", "out.csv")
    assert [folder.stat().st_mode & 0o777 for folder in Path().glob("*.partial")] == [0o700]
    launch.predict(sorter, "in.csv", "out.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_force_keeps_a_private_file_private_and_a_link_a_link(sorter):
    write("in.csv", [("text",), ("1 xxxx",)])
    Path("private.csv").touch(0o600)
    Path("out.csv").symlink_to("private.csv")
    launch.predict(sorter, "in.csv", "out.csv", force=True)
    assert read("private.csv")[0]["answer"] == "b" and Path("out.csv").stat().st_mode & 0o777 == 0o600


def test_a_score_comes_with_word_of_how_its_levels_are_counted(sorter, grpo):
    write("in.csv", [("text",), ("1 xxxx",)])
    _, out, _ = grpo(
        "predict", sorter, "in.csv", "--out=out.csv", "--question=Stars?", "--type=score", "--options", 1, 2
    )
    (row,) = read("out.csv")
    assert int(row["answer_level"]) == int(row["answer"]) + 1 and "count the levels from 0" in out


def test_several_questions_about_several_columns(grpo, model_folder):
    rows = [(f"s{n}", message(n), "ab"[n % 2], '["app", "card"]' if n % 3 else "[]") for n in range(40)]
    write("in.csv", [("subject", "body", "team", "tags"), *rows])
    asking = "--state=subject", "--state=body", "--label=team", "--question=Team?", "--label=tags", "--question=Tags?"
    assert grpo("train", "in.csv", *asking, settings=[f"train.model={model_folder()}", "train.max_steps=2"])[0] == 0
    launch.predict("runs/in", "in.csv", "out.jsonl")
    first = tiny.lines(Path("out.jsonl"))[0]
    with grpo_serve("runs/in") as url:
        message_ = {"role": "user", "content": json.dumps({"body": rows[0][1], "subject": rows[0][0]})}
        reply = openai.OpenAI(base_url=url, api_key="unused").chat.completions.create(model="any", messages=[message_])
    expected = {"team": {"choice": first["answer_team"]}}
    expected |= {name: {"decision": first[f"answer_{name}"]} for name in ("tags_app", "tags_card")}
    assert json.loads(reply.choices[0].message.content) == expected
