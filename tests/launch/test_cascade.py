"""A student that hands the rows it is unsure of to a judge, under `grpo predict` and `grpo serve`."""

import json
import re
from pathlib import Path

import openai
import pytest
from aiohttp import web

from launch.deploy.cascade import calibration_sample
from launch.student.card import read_card, spec_of
from problems import read_problems
from tests.launch.tables import message, mixed, read, write
from tests.services import grpo_serve, service

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def judges(state):
    return "b" if "xxxx" in state or ("oooo" not in state and int(state.split()[0]) % 4) else "a"


async def paid_judge(body, _):
    answer = {"type": "choice", "choice": judges(body["state"])}
    return {"model": "m", "answers": {"answer": answer}, "usage": {"input_tokens": 1, "cost": 0.01}}


def test_the_cascade_takes_a_hugging_face_data_set(sorter, grpo, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "sets")
    Path("set").mkdir()
    write("set/train.csv", [("text",), *((mixed(n),) for n in range(200))])
    status, out, err = grpo(
        "predict", sorter, f"hf:{tmp_path}/set", "--out=out.csv", "--fallback=mock", "--cache=cache"
    )
    assert status == 0, err
    assert len(read("out.csv")) == 200 and "Escalated to the judge" in out


def test_the_cascade_meets_its_target_and_its_answers_train_the_next_student(sorter, grpo):
    write("in.csv", [("text",), *((mixed(n),) for n in range(2000))])
    with service(paid_judge) as (url, bodies):
        flags = "predict", sorter, "in.csv", "--out=out.csv", "--fallback=systemone:m", f"--url={url}", "--cache=cache"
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
        grpo("train", "out.escalated.jsonl", "--out=next", settings=[f"train.model={sorter}", "train.max_steps=2"])[0]
        == 0
    )
    assert json.loads(Path("next/model/student.json").read_text())["state"] == ["text"]


def cascaded(sorter, grpo, texts, judge):
    """The labelled rows, the summary and the number of requests. `judge` gives None for a row that it fails on."""

    async def reply(body, _):
        if not (choice := judge(body["state"])):
            return web.Response(status=400)
        return {"model": "m", "answers": {"answer": {"type": "choice", "choice": choice}}}

    write("in.csv", [("id", "text"), *enumerate(texts)])
    with service(reply) as (url, bodies):
        flags = "--out=out.csv", "--fallback=systemone:m", f"--url={url}", "--cache=cache"
        status, out, err = grpo("predict", sorter, "in.csv", *flags)
    assert status == 0, err
    return read("out.csv"), out, len(bodies)


@pytest.mark.parametrize(("rows", "repeats"), [(0, 1), (20, 4), (70, 30), (260, 40)])
def test_the_target_is_met_on_a_small_table_in_which_the_student_is_sure_and_wrong(rows, repeats, sorter, grpo):
    texts = [*map(message, range(400, 400 + rows)), *["7 xxxx"] * repeats, ""]
    found, out, _ = cascaded(sorter, grpo, texts, lambda state: "a" if state == "7 xxxx" else judges(state))
    assert [row["answer"] for row in found[rows:]] == ["a"] * repeats + [""] and "of the answers given" in out


def test_a_small_table_on_which_the_student_is_right_still_spares_the_judge(sorter, grpo):
    found, _, requests = cascaded(sorter, grpo, map(message, range(400, 700)), judges)
    assert all(row["answer"] == judges(row["text"]) for row in found) and 75 <= requests < 150


def test_a_table_of_empty_rows_needs_no_judge(sorter, grpo):
    found, _, requests = cascaded(sorter, grpo, ["", " "], judges)
    assert [row["answer"] for row in found] == ["", ""] and requests == 0


def test_rows_that_the_judge_fails_on_are_shown_and_never_count_as_agreeing(sorter, grpo):
    texts = [message(n) for n in range(50)]
    found, out, _ = cascaded(sorter, grpo, texts, lambda state: None if state in texts[::5] else judges(state))
    assert [row["answer"] for row in found] == [judges(text) if n % 5 else "" for n, text in enumerate(texts)]
    assert "80.0% agreed. The judge failed on 10" in out and "10 answers are empty" in out and "too long" not in out


def test_a_state_that_repeats_keeps_its_weight_in_a_calibration_file(sorter):
    spec, held_out = spec_of(read_card(str(sorter))), read_problems(sorter / "held-out.jsonl")
    trained = [message(n) for n in range(400) if message(n) not in {problem.state for problem in held_out}]
    records = [{"state": state, "question": spec.questions["answer"].model_dump()} for state in trained[:40]]
    Path("like.jsonl").write_text("".join(json.dumps(record) + "\n" for record in [*records, *records[:1] * 4]))
    kept = calibration_sample(Path("like.jsonl"), str(sorter), spec, 0.5, None)
    assert kept.count(trained[0]) == 5 and len(kept) < 20


def test_a_served_cascade_says_who_answered_and_outlives_an_outage(sorter):
    write("like.csv", [("text",), *((mixed(n),) for n in range(300))])
    down = []

    async def flaky(body, request):
        return web.Response(status=500) if down else await paid_judge(body, request)

    with service(flaky) as (judge_url, _):
        flags = "--fallback=systemone:m", f"--url={judge_url}", "--cache=cache", "--calibration=like.csv"
        with grpo_serve(sorter, *flags, "--set=retries=0", "--escalated=kept.jsonl") as url:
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
