"""A student at work: labelling tables, the cascade, and OpenAI's client."""

import csv
import datetime
import json
import re
import shutil
import tracemalloc
import urllib.request
from pathlib import Path

import openai
import openpyxl
import pyarrow
import pytest
from aiohttp import web
from pyarrow import parquet

import launch
from launch.deploy import predict as predicting
from launch.student.model import Student
from problems import read_problems
from tests import tiny
from tests.services import grpo_serve, service

RELEASED = Path(__file__).parent.parent / "released/2c14cf8.zip"


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def message(number):
    return f"{number} {'xxxx' if number % 2 else 'oooo'}"


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    """Of a student that answers "a" to oooo and "b" to xxxx."""
    folder = tmp_path_factory.mktemp("sorter")
    write(folder / "rows.csv", [("text", "team"), *((message(n), "ab"[n % 2]) for n in range(400))])
    settings = {"table.state": "text", "table.question": "Team `of` this?", "table.label": "team"}
    settings |= {"train.model": model_folder(), "train.max_steps": 250, "train.learning_rate": 0.003}
    launch.train(folder / "rows.csv", settings, folder / "run")
    return folder / "run"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def computed(monkeypatch):
    states, answers = [], Student.answers
    monkeypatch.setattr(Student, "answers", lambda self, own: states.extend(p.state for p in own) or answers(self, own))
    return states


def test_every_row_comes_out_in_order_as_typed(run, grpo, computed):
    rows = [
        ("007", "1 xxxx", " two\nlines "),
        ("-5", "", "é"),
        ("", "", ""),
        ("1e3", " 1 xxxx ", '"'),
        ("=1+1", "2 oooo", "@x"),
    ]
    write("in.csv", [("id", "Text", "answer"), *rows, ("long", "o" * 600, "")])
    status, out, _ = grpo("predict", run, "in.csv", "--out=out.csv", "--probabilities")
    found = read("out.csv")
    assert status == 0 and "Empty rows: 2" in out and "1 answers are empty" in out and len(computed) == 3
    assert [tuple(row.values())[:3] for row in found[:5]] == [*rows[:4], ("'=1+1", "2 oooo", "'@x")]
    assert [row["answer_2"] for row in found] == ["b", "", "", "b", "a", ""]
    assert found[0]["probability_2"] == found[0]["probability:b_2"] and 0.9 < float(found[0]["probability_2"]) < 1
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_a_blank_line_is_a_row_only_in_a_table_of_one_column(run):
    Path("one.csv").write_text("text\n1 xxxx, too\n\n2 oooo\n\n\n")
    Path("two.csv").write_text("id;text\n\n1;1 xxxx\n\n2\n")
    assert [launch.predict(run, f"{name}.csv", f"{name}.jsonl")["empty"] for name in ("one", "two")] == [1, 1]
    assert [row["text"] for row in tiny.lines(Path("one.jsonl"))] == ["1 xxxx, too", "", "2 oooo"]
    assert [row["answer"] for row in tiny.lines(Path("two.jsonl"))] == ["b", None]


def test_workbooks_and_parquet_keep_their_types(run):
    day = datetime.datetime(2024, 5, 6)
    parquet.write_table(pyarrow.table({"n": [1, None], "day": [day, day], "text": ["1 xxxx", "=2 oooo"]}), "in.parquet")
    launch.predict(run, "in.parquet", "out.parquet")
    found = parquet.read_table("out.parquet").to_pydict()
    assert (found["n"], found["day"], found["answer"]) == ([1, None], [day, day], ["b", "a"])
    launch.predict(run, "in.parquet", "out.xlsx")
    launch.predict(run, "out.xlsx", "again.xlsx")
    last = list(openpyxl.load_workbook("again.xlsx").active)[-1]
    assert [cell.value for cell in last[:4]] == [None, day, "=2 oooo", "a"] and last[2].data_type == "s"


def test_it_resumes_where_it_was_stopped(run, computed, monkeypatch):
    write("in.csv", [("text",), *((message(n % 25),) for n in range(40))])
    launch.predict(run, "in.csv", "whole.csv")
    monkeypatch.setattr(predicting, "CHUNK", 10)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        cells = predicting.own_cells
        patch.setattr(predicting, "own_cells", lambda row, header: cells(row, header) if row.line < 15 else interrupt())
        launch.predict(run, "in.csv", "out.csv")
    computed.clear()
    assert not Path("out.csv").exists() and launch.predict(run, "in.csv", "out.csv")["distinct"] == 25
    assert len(computed) == 5 and [row["answer"] for row in read("out.csv")] == [
        row["answer"] for row in read("whole.csv")
    ]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_large_table_is_never_held(suffix, run):
    rows = [{"text": message(n % 7), "notes": "é" + "n" * 2000} for n in range(10_000)]
    if suffix == ".csv":
        write("in.csv", [rows[0], *(row.values() for row in rows)])
    else:
        Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Student(str(run))  # So that imports are not counted
    tracemalloc.start()
    try:
        assert launch.predict(run, f"in{suffix}", "out.csv")["rows"] == 10_000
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
        (["odd.csv", "--out=out.csv"], "no column 'text'"),
        (["in.csv", "--out=out.csv", "--agreement=0.9"], "go with --fallback"),
        (["in.csv", "--out=out.csv", "--fallback=mock", "--agreement=95"], "such as 0.95"),
        (["in.csv", "--out=out.csv", "--fallback=mock", "--agreement=0.99"], "at least 299"),
        (["in.csv", "--out=out.csv", "--question=Which?"], "together with --options"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(flags, complaint, run, grpo):
    write("in.csv", [("id", "text"), (1, "1 xxxx")])
    Path("bad.csv").write_text("id,text\n1,a\n2,b,c\n")
    Path("odd.csv").write_text("channel,message\nmail,a\ntext,b\nmail,c\n")
    status, _, err = grpo("predict", run, *flags)
    assert status == 2 and complaint in err and len(list(Path().iterdir())) == 3


def test_a_released_student_works_when_it_is_given_its_question(grpo):
    shutil.unpack_archive(RELEASED)
    problem = read_problems("problems.jsonl")[0]
    write("in.csv", [("text",), (problem.state,)])
    assert "Give the --question" in grpo("predict", "export", "in.csv", "--out=out.csv")[2]
    launch.predict("export", "in.csv", "out.csv", question=problem.question)
    expected = json.loads(Path("finished.json").read_text())["rows"][0]["probabilities"]
    assert float(read("out.csv")[0]["probability"]) == pytest.approx(max(expected.values()), abs=1e-4)


def test_the_temperature_comes_from_the_development_rows_and_is_used(run):
    card, found = (json.loads((run / name).read_text()) for name in ("model/student.json", "eval.json"))
    assert (found["probabilities"]["fitted_on"], found["probabilities"]["n"]) == (32, 80)
    assert card["temperature"] == found["probabilities"]["temperature"] != 1
    write("in.csv", [("text",), ("1 xxxx",)])
    launch.predict(run, "in.csv", "out.csv")
    assert float(read("out.csv")[0]["probability"]) == pytest.approx(33 / 34, abs=0.02)


def test_the_model_cards_example_runs_on_transformers_alone(run, grpo, monkeypatch, capsys):
    assert grpo("export", run, "--out=export")[0] == 0
    monkeypatch.chdir("export")
    (script,), names = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.S), {}
    exec(script, names)
    assert re.findall(r"^(?:from|import) (\w+)", script, re.M) == ["transformers"]
    assert [json.loads(names["ask"](message(n))) for n in (1, 2)] == [{"choice": "b"}, {"choice": "a"}]


def test_a_student_is_a_judge_but_not_by_letters(run, grpo):
    held_out = run / "held-out.jsonl"
    status, out, _ = grpo("judge", "ask", held_out, f"--judge=student:{run}")
    assert status == 0 and [json.loads(line)["answer"] for line in out.splitlines()] == [
        p.label for p in read_problems(held_out)
    ]
    for folder in (run, run / "model"):
        status, _, err = grpo("judge", "ask", held_out, f"--judge=local:{folder}")
        assert status == 2 and f"student:{folder}" in err


def test_eval_and_the_report_show_what_is_wrong(run, grpo):
    problems = [problem.record() | {"label": "a"} for problem in read_problems(run / "held-out.jsonl")]
    problems[0] |= {"state": "=" + "1" * 310 + " xxxx", "label": "b"}
    problems.append(problems[0] | {"label": "a", "state": problems[0]["state"] + "x"})
    Path("own.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))
    status, out, _ = grpo("eval", run, "own.jsonl", "--wrong=wrong.csv", "--max-tokens=20")
    wrong = read("wrong.csv")
    assert status == 0 and all(title in out for title in ("precision", "answer given", "surest errors", "surest rows"))
    assert len(wrong) >= 39 and all(row["truth"] != row["answer"] for row in wrong)
    assert any(row["state"].startswith("'=") and len(row["state"]) > 310 for row in wrong)
    page = (run / "report.html").read_text()
    assert "Accuracy against coverage" in page and "precision" in page and read(run / "wrong.csv") == []


def mixed(number):
    """Every other one is like nothing that the student has seen."""
    return message(number // 2) if number % 2 else f"{number} {'oxox qz'[number % 7 :]}"


def judges(state):
    return "b" if "xxxx" in state or ("oooo" not in state and int(state.split()[0]) % 4) else "a"


async def paid_judge(body, _):
    answer = {"type": "choice", "choice": judges(body["state"])}
    return {"model": "m", "answers": {"answer": answer}, "usage": {"input_tokens": 1, "cost": 0.01}}


def test_the_cascade_meets_its_target_and_its_answers_train_the_next_student(run, grpo):
    write("in.csv", [("text",), *((mixed(n),) for n in range(2000))])
    with service(paid_judge) as (url, bodies):
        flags = "predict", run, "in.csv", "--out=out.csv", "--fallback=systemone:m", f"--url={url}", "--cache=cache"
        assert grpo(*flags, "--set=max_cost=6")[0] == 2 and not Path("out.csv").exists()
        status, out, _ = grpo(*flags)
    rows = read("out.csv")
    escalated = [row for row in rows if row["answered_by"] == "judge"]
    assert status == 0 and 0.95 <= sum(row["answer"] == judges(row["text"]) for row in rows) / 2000 < 1
    assert 100 < len(escalated) < 1900 and f"Escalated to the judge: {len(escalated) / 2000:.1%}" in out
    assert len(bodies) == len({body["state"] for body in bodies}) and "not truth" in out
    assert float(re.search(r"about \$(-?[\d.]+\d)", out)[1]) == pytest.approx(0.01 * (2000 - len(bodies)))

    taught = {problem.state: problem.label for problem in read_problems("out.escalated.jsonl")}
    assert taught == {row["text"]: row["answer"] for row in escalated}
    assert (
        grpo("train", "out.escalated.jsonl", "--out=next", settings=[f"train.model={run}", "train.max_steps=2"])[0] == 0
    )
    assert json.loads(Path("next/model/student.json").read_text())["state"] == ["text"]


def test_a_small_table_is_calibrated_on_the_runs_held_out_rows(run):
    write("in.csv", [("text",), (read_problems(run / "held-out.jsonl")[0].state,)])
    with service(paid_judge) as (url, _):
        found = launch.predict(run, "in.csv", "out.csv", fallback="systemone:m", url=url, cache="cache")["cascade"]
    assert found["calibrated_on"].endswith("held-out.jsonl") and read("out.csv")[0]["answered_by"] == "student"


def test_openais_client_gets_the_answers_of_predict(run):
    texts = [mixed(n) for n in range(12)]
    write("in.csv", [("text",), *((text,) for text in texts)])
    launch.predict(run, "in.csv", "out.csv")
    with grpo_serve(run) as url:
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

        def ask(content, **options):
            earlier = [{"role": "user", "content": "2 oooo"}, {"role": "assistant", "content": "a"}]
            messages = [{"role": "system", "content": "Sort."}, *earlier, {"role": "user", "content": content}]
            return client.chat.completions.create(model="any", messages=messages, temperature=0, **options)

        for text, row in zip(texts, read("out.csv"), strict=True):
            reply = ask(f" {text}\n")
            assert json.loads(reply.choices[0].message.content) == {"choice": row["answer"]}
            assert reply.probabilities["answer"][row["answer"]] == pytest.approx(float(row["probability"]), abs=1e-4)
        chunks = list(ask([{"type": "text", "text": "1 xxxx"}], stream=True, stream_options={"include_usage": True}))
        assert chunks[0].choices[0].delta.content == '{"choice": "b"}' and chunks[-1].usage.prompt_tokens > 0
        assert [model.id for model in client.models.list()] == ["run"]
        assert json.load(urllib.request.urlopen(url.replace("/v1", "/health"))) == {"status": "ok"}
        for content, complaint in ((" ", "empty"), ([{"type": "image_url"}], "Only text"), ("o" * 600, "at most 512")):
            with pytest.raises(openai.BadRequestError, match=complaint):
                ask(content)
        request = urllib.request.Request(
            f"{url}/systemone", b'{"state": "1 xxxx"}', {"Content-Type": "application/json"}
        )
        assert json.load(urllib.request.urlopen(request))["answers"]["answer"]["choice"] == "b"


def test_a_served_cascade_says_who_answered_and_outlives_an_outage(run):
    write("like.csv", [("text",), *((mixed(n),) for n in range(300))])
    down = []

    async def flaky(body, request):
        return web.Response(status=500) if down else await paid_judge(body, request)

    with service(flaky) as (judge_url, _):
        flags = "--fallback=systemone:m", f"--url={judge_url}", "--cache=cache", "--calibration=like.csv"
        with grpo_serve(run, *flags, "--set=retries=0", "--escalated=kept.jsonl") as url:
            client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

            def ask(text):
                return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}])

            who = [ask(mixed(n)).answered_by["answer"] for n in range(300, 340)]
            down.append(True)
            with pytest.raises(openai.InternalServerError, match="the judge failed"):
                ask("1 " + "o" * 600)
            down.clear()
            assert ask("1 " + "o" * 600).answered_by == {"answer": "judge"}
    assert set(who) == {"student", "judge"} and len(read_problems("kept.jsonl")) == who.count("judge") + 1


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
