"""A student at work: labelling tables, the cascade, and OpenAI's client."""

import csv
import datetime
import json
import re
import shutil
import sqlite3
import tracemalloc
import urllib.request
from contextlib import closing
from pathlib import Path

import openai
import openpyxl
import pyarrow
import pytest
from aiohttp import web
from pyarrow import parquet

import launch
from launch.deploy import predict as predicting
from launch.deploy.cascade import calibration_sample
from launch.deploy.output import Output
from launch.student.card import read_card, spec_of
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
    monkeypatch.setattr(Student, "answers", lambda self, ask: states.extend(p.state for p in ask) or answers(self, ask))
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
    status, out, err = grpo("predict", run, "in.csv", "--out=out.csv", "--probabilities")
    found = read("out.csv")
    assert "2 cells get an apostrophe" in err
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
        cells = Output._cells
        patch.setattr(Output, "_cells", lambda self, row: cells(self, row) if row.line < 15 else interrupt())
        launch.predict(run, "in.csv", "out.csv")
    computed.clear()
    assert not Path("out.csv").exists() and launch.predict(run, "in.csv", "out.csv")["distinct"] == 25
    assert len(computed) == 5 and [row["answer"] for row in read("out.csv")] == [
        row["answer"] for row in read("whole.csv")
    ]


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_a_large_table_is_never_held(suffix, run, monkeypatch):
    monkeypatch.setattr("problems.io.text.BUFFER_BYTES", 2**16)  # As small beside this table as beside a large one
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
def test_a_mistake_exits_2_and_writes_nothing(flags, complaint, run, grpo):
    write("in.csv", [("id", "text", "message"), (1, "1 xxxx", "2 oooo")])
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


def test_the_cascade_takes_a_hugging_face_data_set(run, grpo, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "sets")
    Path("set").mkdir()
    write("set/train.csv", [("text",), *((mixed(n),) for n in range(200))])
    status, out, err = grpo("predict", run, f"hf:{tmp_path}/set", "--out=out.csv", "--fallback=mock", "--cache=cache")
    assert status == 0, err
    assert len(read("out.csv")) == 200 and "Escalated to the judge" in out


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


def cascaded(run, grpo, texts, judge):
    """The labelled rows, the summary and the number of requests. `judge` gives None for a row that it fails on."""

    async def reply(body, _):
        if not (choice := judge(body["state"])):
            return web.Response(status=400)
        return {"model": "m", "answers": {"answer": {"type": "choice", "choice": choice}}}

    write("in.csv", [("id", "text"), *enumerate(texts)])
    with service(reply) as (url, bodies):
        flags = "--out=out.csv", "--fallback=systemone:m", f"--url={url}", "--cache=cache"
        status, out, err = grpo("predict", run, "in.csv", *flags)
    assert status == 0, err
    return read("out.csv"), out, len(bodies)


@pytest.mark.parametrize(("rows", "repeats"), [(0, 1), (20, 4), (70, 30), (260, 40)])
def test_the_target_is_met_on_a_small_table_in_which_the_student_is_sure_and_wrong(rows, repeats, run, grpo):
    texts = [*map(message, range(400, 400 + rows)), *["7 xxxx"] * repeats, ""]
    found, out, _ = cascaded(run, grpo, texts, lambda state: "a" if state == "7 xxxx" else judges(state))
    assert [row["answer"] for row in found[rows:]] == ["a"] * repeats + [""] and "of the answers given" in out


def test_a_small_table_on_which_the_student_is_right_still_spares_the_judge(run, grpo):
    found, _, requests = cascaded(run, grpo, map(message, range(400, 700)), judges)
    assert all(row["answer"] == judges(row["text"]) for row in found) and 75 <= requests < 150


def test_a_table_of_empty_rows_needs_no_judge(run, grpo):
    found, _, requests = cascaded(run, grpo, ["", " "], judges)
    assert [row["answer"] for row in found] == ["", ""] and requests == 0


def test_rows_that_the_judge_fails_on_are_shown_and_never_count_as_agreeing(run, grpo):
    texts = [message(n) for n in range(50)]
    found, out, _ = cascaded(run, grpo, texts, lambda state: None if state in texts[::5] else judges(state))
    assert [row["answer"] for row in found] == [judges(text) if n % 5 else "" for n, text in enumerate(texts)]
    assert "80.0% agreed. The judge failed on 10" in out and "10 answers are empty" in out and "too long" not in out


def test_a_state_that_repeats_keeps_its_weight_in_a_calibration_file(run):
    spec, held_out = spec_of(read_card(str(run))), read_problems(run / "held-out.jsonl")
    trained = [message(n) for n in range(400) if message(n) not in {problem.state for problem in held_out}]
    records = [{"state": state, "question": spec.questions["answer"].model_dump()} for state in trained[:40]]
    Path("like.jsonl").write_text("".join(json.dumps(record) + "\n" for record in [*records, *records[:1] * 4]))
    kept = calibration_sample(Path("like.jsonl"), str(run), spec, 0.5, None)
    assert kept.count(trained[0]) == 5 and len(kept) < 20


@pytest.mark.parametrize(("force", "before"), [(False, None), (True, None), (True, "older")])
def test_what_is_written_at_out_meanwhile_is_kept_and_so_are_the_answers(force, before, run, computed, monkeypatch):
    write("in.csv", [("text",), ("1 xxxx",)])
    if before:
        Path("out.tsv").write_text(before)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="something else wrote"):
        patch.setattr(Output, "_cells", lambda *_: [Path("out.tsv").write_text("a day's work")])
        launch.predict(run, "in.csv", "out.tsv", force=force)
    assert Path("out.tsv").rename("mine").read_text() == "a day's work"
    launch.predict(run, "in.csv", "out.tsv")
    assert len(computed) == 1 and sorted(path.name for path in Path().iterdir()) == ["in.csv", "mine", "out.tsv"]


def test_files_with_the_names_of_scratch_files_are_untouched(run):
    write("out.csv.partial", [("text",), ("1 xxxx",)])
    with closing(sqlite3.connect("out.csv.progress")) as database:
        database.execute("CREATE TABLE answers (mine TEXT)")
    Path("out.csv.2.spend").write_text("rent,900\n")
    Path("out.csv.3.progress-journal").write_text("Dear diary")
    Path("out.csv.4.progress").touch()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    launch.predict(run, "out.csv.partial", "out.csv")
    assert read("out.csv")[0]["answer"] == "b"
    assert {path: path.read_bytes() for path in Path().iterdir() if path.name != "out.csv"} == before


def test_a_resumed_job_clears_away_the_half_table_that_a_kill_left(run, monkeypatch):
    write("in.csv", [("text",), ("1 xxxx",)])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        patch.setattr(Output, "_cells", lambda *_: interrupt())
        launch.predict(run, "in.csv", "out.csv")
    assert [folder.stat().st_mode & 0o777 for folder in Path().glob("*.partial")] == [0o700]
    launch.predict(run, "in.csv", "out.csv")
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_force_keeps_a_private_file_private_and_a_link_a_link(run):
    write("in.csv", [("text",), ("1 xxxx",)])
    Path("private.csv").touch(0o600)
    Path("out.csv").symlink_to("private.csv")
    launch.predict(run, "in.csv", "out.csv", force=True)
    assert read("private.csv")[0]["answer"] == "b" and Path("out.csv").stat().st_mode & 0o777 == 0o600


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


def test_a_score_comes_with_word_of_how_its_levels_are_counted(run, grpo):
    write("in.csv", [("text",), ("1 xxxx",)])
    _, out, _ = grpo("predict", run, "in.csv", "--out=out.csv", "--question=Stars?", "--type=score", "--options", 1, 2)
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
