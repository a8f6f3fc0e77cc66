"""Runs on a table of prompts, with a model whose whole reply is one token, and judges that are functions."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from aiohttp import web

import launch
from grpo.errors import SetupError
from launch.prepare.data import read_data
from launch.settings.load import load_settings
from tests import tiny
from tests.scripted import script
from tests.services import completion, grpo_serve, service, systemone

REPLIES = ["Rome", "Paris", "banana", "It may well be Paris, I think", "Oslo", "Bern"]  # The first is the greedy one.
JUDGES = """
import json, random

def _by(merit, state, question):
    with open("asked.jsonl", "a") as log:
        print(json.dumps([state, question.model_dump()]), file=log)
    if question.type == "decision":
        return {"true": merit(state["reply"]), "false": 1 - merit(state["reply"])}
    weights = {name: merit(reply) for name, reply in question.criteria.items()}
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}

def right(state, question):
    return _by(lambda reply: 0.9 if "Paris" in reply else 0.1, state, question)

def useless(state, question):
    return _by(lambda reply: 0.9 if "banana" in reply else 0.1, state, question)

def coin(state, question):
    return _by(lambda reply: random.Random(repr((state, question, reply))).random(), state, question)

def first(state, question):
    return next(iter(question.options()))
"""
COMPARE, CHECK = ["--compare", "Which is best?"], ["--check", "Is it right?"]


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    return tiny.save_speaker(tmp_path_factory.mktemp("speaker"), REPLIES)


def write_table(name, rows):
    with open(name, "w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


@pytest.fixture
def train(speaker, grpo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("judges.py").write_text(JUDGES)
    columns = {"answer": "paris!", "good": "Paris", "rules": "Names the capital\n[-2] Names a fruit"}
    write_table("rows.csv", [{"question": f"Capital {n}?", **columns} for n in range(100)])

    def run(judge, *flags, settings=()):
        spec = judge if ":" in judge else f"judges.py:{judge}"
        quick = [f"train.model={speaker}", "train.max_steps=12", "train.learning_rate=0.03", *settings]
        return grpo(
            "train", "rows.csv", "--prompt=Q: {question}", f"--judge={spec}", "--out=run", *flags, settings=quick
        )

    return run


def result(folder="run"):
    return json.loads(Path(folder, "eval.json").read_text())


def test_with_labels_the_verdict_goes_by_the_truth_which_the_judge_never_sees(train):
    status, out, _ = train("right", *COMPARE, "--label=answer", "--max-words=3")
    found = result()
    assert status == 0 and found["verdict"].startswith("Improved: the student ends at 100.0% held-out token F1")
    assert (found["before"]["f1"], found["after"]["accuracy"], found["after"]["n"]) == (0, 1, 20)
    assert "Paris  [F1 1.00, preferred to before]" in out and "F1 1.00" in Path("run/report.html").read_text()
    assert [look["anchor"] for look in json.loads(Path("run/anchor.json").read_text())["looks"]][::4] == [0, 1]
    assert "paris!" not in Path("asked.jsonl").read_text()

    # A reply that is too long is not compared, and ranks below all that keep the limit, right though it is.
    first_step = [row for row in tiny.lines(Path("run/completions.jsonl")) if row["step"] == 1]
    long = [row for row in first_step if "I think" in row["completion"]]
    assert long and all(row["rewards"]["comparison"] == 0 and row["advantage"] < -0.5 for row in long)

    asked = Path("asked.jsonl").read_text()
    assert train("right", *COMPARE, "--label=answer", "--max-words=3")[1] == out
    assert Path("asked.jsonl").read_text() == asked
    assert "max_words changed" in train("right", *COMPARE, "--label=answer", "--max-words=2")[2]


@pytest.mark.parametrize("flags", [COMPARE, CHECK])
def test_a_judge_that_pays_for_something_useless_earns_no_improvement(flags, train):
    status, _, err = train("useless", *flags, "--label=answer")
    assert status == 2 and "no better than chance" in err and not Path("run/metrics.jsonl").exists()

    assert train("useless", *flags, "--label=answer", settings=["free_text.trial=false"])[0] == 0
    rewards = [step["reward"] for step in tiny.lines(Path("run/metrics.jsonl"))]
    assert rewards[-1] > rewards[0] + 0.3 and result()["verdict"].startswith("Within noise")

    shutil.rmtree("run")
    assert train("useless", *flags, "--second-judge=judges.py:right")[0] == 0
    verdict = result()["verdict"]
    assert verdict.startswith("Preferred by the judge, but not by the second judge") and "mproved" not in verdict
    assert "paris!" not in Path("asked.jsonl").read_text()  # A column called answer is no reference unless it is named.


@pytest.mark.parametrize("flags", [COMPARE, CHECK])
@pytest.mark.parametrize("judge", ["coin", "first"])
def test_a_judge_at_chance_is_caught_before_step_1(judge, flags, train):
    status, out, err = train(judge, *flags)
    assert (status, out) == (2, "") and "no better than chance" in err and "Try a" in err
    assert not Path("run/metrics.jsonl").exists()


def test_a_reference_or_a_label_that_is_a_chat_stands_for_its_last_message(tmp_path):
    chat = [{"role": "user", "content": "Capital?"}, {"role": "assistant", "content": "Paris"}]
    rows = [{"prompt": f"Capital {n}?", "good": chat, "truth": chat[1:]} for n in range(20)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "run.toml").write_text(
        '[problems]\ntrain = "rows.jsonl"\n[free_text]\nreference = "good"\nlabel = "truth"\n'
        '[judge]\nspec = "mock"\n[reward]\ncompare = "Best?"\n[train]\nmodel = "unused"'
    )
    row = read_data(load_settings(str(tmp_path / "run.toml"))).tasks[""].train[0]
    assert (row.columns["good"], row.truth) == ("Paris", "Paris")


def test_the_anchor_keeps_the_warm_up_that_grpo_would_spoil(train):
    flags = *CHECK, "--reference=good", "--label=answer"  # A comparison would pay the reference in full.
    settings = ["free_text.trial=false", "train.sft_steps=3", "train.sft_learning_rate=0.02", "train.max_steps=24"]
    status, out, _ = train("useless", *flags, settings=settings)
    headline, second, *rest = result()["verdict"].splitlines()
    assert status == 0 and headline.startswith("Improved, by the warm-up")
    assert "0.0% untrained, 100.0% after the warm-up" in headline and "untrained Rome" in out
    assert second.startswith("GRPO added nothing clear to the warm-up on the references")
    assert "Held by the anchor" in rest[0] and "step 0 of" in rest[0]
    verdict = result()["verdict"]
    shutil.move("run", "moved")
    assert train("useless", *flags, "--out=moved", settings=settings)[0] == 0 and result("moved")["verdict"] == verdict
    assert all(state["reference"] == "Paris" for state, _ in tiny.lines(Path("asked.jsonl")))


def test_a_chat_judge_writes_the_warm_ups_replies_once(train):
    failing = {"Q: Capital 1?", "Q: Capital 2?", "Q: Capital 3?"}

    async def answer(body, _):
        prompt = body["messages"][0]["content"]
        if "response_format" in body:
            return completion({"q1": "true" if "Reply: Paris" in prompt else "false"})
        if prompt in failing:
            return web.Response(status=400)
        return (
            completion("Bern", finish_reason="length")
            if prompt.endswith("7?")
            else completion("<think>Hm.</think>Paris")
        )

    settings = ["judge.mode=schema", "train.sft_learning_rate=0.02", "train.max_steps=2"]
    with service(answer) as (url, bodies):
        status, out, err = train("chat:m", *CHECK, f"--url={url}", settings=settings)
        assert status == 0 and sum("response_format" not in body for body in bodies) == 80
        failing.clear()
        bodies.clear()
        assert train("chat:m", *CHECK, f"--url={url}", settings=settings)[0] == 0 and not bodies
    assert "of the judge's own replies are missing, are too long or break a rule" in err
    assert result()["before"]["checks/check_1"] == 1 and result()["free_text"]["untrained"]["checks/check_1"] == 0
    assert "GRPO added nothing clear to the warm-up on the judge's own replies" in out


def test_eval_asks_the_checks_that_the_student_was_trained_on(train, grpo):
    train(
        "right", "--check=safety", "--check=[-1] Is it right?", settings=["train.max_steps=1", "free_text.trial=false"]
    )
    found = launch.evaluate("run", "rows.csv", judge="judges.py:right")["overall"]
    assert (found["checks/safety"], found["checks/check_2"]) == tuple(
        map(result()["after"].get, ("checks/safety", "checks/check_2"))
    )
    assert (
        found["checks/safety"] + found["checks/check_2"] == 1
        and "checks" not in launch.evaluate("run", "rows.csv")["overall"]
    )


def test_an_episode_is_judged_whole(train, model_folder, monkeypatch):
    def turn(context, noise):
        if "It is Paris" in context:
            return "Found it."
        return '{"tool": "atlas", "arguments": {}}' if noise < 0.5 else "Rome."

    Path("tools.py").write_text('def atlas() -> str:\n    """Looks it up."""\n    return "It is Paris"\n')
    script(monkeypatch, turn)
    settings = [f"train.model={model_folder()}", "problems.tools=['tools.py:atlas']", "train.max_steps=1"]
    assert train("right", *COMPARE, "--reference=good", settings=[*settings, "train.max_completion_length=100"])[0] == 0
    shown = {reply for _, question in tiny.lines(Path("asked.jsonl")) for reply in question["criteria"].values()}
    assert shown == {"Assistant: Rome.", "Tool call: atlas({})\nTool result: It is Paris\nAssistant: Found it."}
    ranks = {
        row["advantage"] > 0 for row in tiny.lines(Path("run/completions.jsonl")) if "atlas" in str(row["completion"])
    }
    assert ranks == {True} and not Path("run/warm-up").exists()


def test_a_rubric_is_checked_before_anything_is_asked_and_then_pays(train):
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines(keepends=True)))
    write_table("rows.csv", [*rows[:50], rows[50] | {"rules": '[{"criterion": "Short", "weight": "high"}]'}])
    status, _, err = train("right", "--rubric=rules")
    assert status == 2 and "line 102" in err and "'high' is not a number" in err and not Path("asked.jsonl").exists()

    write_table("rows.csv", rows)
    assert train("right", "--rubric=rules", settings=["train.max_steps=1"])[0] == 0
    paid = {row["completion"]: row["reward"] for row in tiny.lines(Path("run/completions.jsonl"))}
    assert (paid["Paris"], paid["Rome"]) == pytest.approx(((0.9 + 2 * 0.1) / 3, (0.1 + 2 * 0.9) / 3))


def test_a_row_with_a_bad_rubric_can_be_skipped(train):
    rows = list(csv.DictReader(Path("rows.csv").read_text().splitlines(keepends=True)))
    write_table("rows.csv", [*rows[:50], rows[50] | {"rules": "[2]"}])
    status, out, _ = train("right", "--rubric=rules", "--skip-bad", "--dry-run")
    assert status == 0 and "line 102: the rubric cannot be read" in out and "40 to train on, and 10 held out" in out


def test_rows_as_people_save_them_give_the_prompts_of_clean_ones(train):
    def prompts(source, *settings):
        given = ["judge.spec=judges.py:right", "reward.compare=Best?", *settings]
        return [row.prompt for row in read_data(load_settings(source, given)).pooled("train")]

    clean = prompts("rows.csv", "problems.prompt={question}")
    write_table("rows.csv", [{"question": f" Capital {n}?\u00a0 "} for n in range(100)])
    chats = [[{"role": "user", "content": f"Capital {n}?"}, {"role": "assistant", "content": "x"}] for n in range(100)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in chats))
    assert prompts("rows.csv", "problems.prompt={question}") == prompts("chats.jsonl") == clean


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "say what the judge should pay for"),
        ([*CHECK, "--label=truth"], "--label: no row of rows.csv has a value in 'truth'. The columns: "),
        ([*CHECK, "--label=question"], "the prompt shows {question}, which is the label"),
        ([*CHECK, "--state=question"], "and not both"),
        ([*CHECK, "--options", "a", "b"], "--options is for typed questions"),
        ([*CHECK, "--second-judge=judges.py:right"], "would not be independent"),
        ([*CHECK, "--second-judge=judges.py:wrong"], "has no function called wrong"),
        (["--rubric=answer", "--label=answer"], "the rubric reads the label"),
        ([*CHECK, "--label=answer", "--set=reward.verifiers=['exact']"], "the verifier exact reads the label"),
        (["--check=[2]"], "is empty"),
        (["--check=How clear? [dim, fair, clear]"], "between bars, as in [dim | fair | clear]"),
    ],
)
def test_a_mistake_is_named_before_the_judge_is_asked(flags, message, train):
    status, _, err = train("right", *flags)
    assert status == 2 and message in err and not Path("asked.jsonl").exists()


def test_a_settings_file_and_python_give_the_commands_run(train, speaker):
    train("right", *COMPARE, "--max-words=3", settings=["train.max_steps=2"])
    tables = {"problems": {"train": "rows.csv", "prompt": "Q: {question}"}, "free_text": {"max_words": 3}}
    tables |= {"judge": {"spec": "judges.py:right"}, "reward": {"compare": COMPARE[1]}}
    tables["train"] = {"model": speaker, "max_steps": 2, "learning_rate": 0.03}
    flat = {f"{table}.{key}": value for table, values in tables.items() for key, value in values.items()}
    Path("task.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in flat.items()))
    launch.train("task.toml", out="file")
    launch.train(flat.pop("problems.train"), flat, out="python")
    command, *others = (tiny.flat(tiny.load(f"{run}/model")) for run in ("run", "file", "python"))
    assert all(command.equal(other) for other in others) and not command.equal(tiny.flat(tiny.load(speaker)))


def test_a_judge_is_credited_only_with_the_pairs_that_it_read(train, tmp_path):
    wordy = tiny.save_speaker(tmp_path / "wordy", [REPLIES[3], *REPLIES[:3]])
    flags = *COMPARE, "--max-words=3", "--second-judge=judges.py:right"
    assert train("useless", *flags, settings=[f"train.model={wordy}"])[0] == 0
    headline, pairs, second, _ = result()["verdict"].splitlines()
    assert headline.startswith("Preferred by the judge, but not by the second judge") and "20 went by a rule" in pairs
    assert "prefers the newer reply in 0.0%" in second


def test_a_prompt_that_is_text_is_the_users_message(train, grpo, speaker):
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": f"Where {n}?"}) + "\n" for n in range(10)))
    settings = [f"train.model={speaker}", "train.max_steps=1"]
    assert grpo("train", "rows.jsonl", "--judge=judges.py:right", *CHECK, "--out=run", settings=settings)[0] == 0
    assert tiny.lines(Path("run/completions.jsonl"))[0]["prompt"][0]["role"] == "user"
    Path("chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Where?"}]}) + "\n")
    assert launch.predict("run", "chat.jsonl", "out.jsonl")["empty"] == 0


def test_runs_that_are_marked_by_different_checks_are_not_compared(train, grpo):
    for name in ("easy", "hard"):
        assert train("right", f"--check=Is it {name}?", f"--out={name}", settings=["train.max_steps=1"])[0] == 0
    status, _, err = grpo("compare", "easy", "hard")
    assert status == 2 and "marked by different checks" in err


def test_a_short_reply_in_marks_earns_less_than_the_bare_one_that_a_judge_likes_as_much(train, tmp_path):
    marked = tiny.save_speaker(tmp_path / "marked", ["Paris", "**Paris", '"Paris"', "$5 in Paris"])
    settings = [f"train.model={marked}", "train.max_steps=1", "free_text.trial=false"]
    assert train("right", *COMPARE, settings=settings)[0] == 0
    paid = {row["completion"]: row["reward"] for row in tiny.lines(Path("run/completions.jsonl"))}
    assert [paid[reply] for reply in ("Paris", "**Paris", '"Paris"', "$5 in Paris")] == pytest.approx(
        [1, 0.25, 0.25, 1]
    )


def test_a_systemone_judge_gets_the_reply_in_the_state_and_writes_no_warm_up(train):
    with service(systemone) as (url, bodies):
        settings = ["train.max_steps=1", "free_text.trial=false"]
        status, _, err = train("systemone:m", *CHECK, *COMPARE, f"--url={url}", settings=settings)
    assert status == 0 and "The plan: no warm-up" in err
    assert {body["state"].get("reply") for body in bodies[1:]} == {*REPLIES, None}  # None is a comparison.


@pytest.mark.slow
def test_two_processes_give_the_run_of_one(train, speaker):
    flags = [*COMPARE, "--reference=good", "--label=answer"]
    settings = [f"train.model={speaker}", "train.max_steps=2", "train.learning_rate=0.03", "train.sft_steps=2"]
    train("right", *flags, settings=settings)
    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    command = ["train", "rows.csv", "--prompt=Q: {question}", "--judge=judges.py:right", "--out=two", *flags]
    command += [f"--set={setting}" for setting in settings]
    subprocess.run([*launcher, "--main_process_port=0", "-m", "grpo", *command], check=True)
    assert result("two")["verdict"] == result()["verdict"]
    assert tiny.relative_error(*(tiny.flat(tiny.load(f"{run}/model")) for run in ("two", "run"))) < 1e-5


def test_most_replies_cut_off_is_warned_of(train):
    train("right", *CHECK, settings=["train.max_steps=1", "train.max_completion_length=1"])
    assert any("20 of the 20 held-out replies were cut off" in warning for warning in result()["warnings"])


def test_every_command_takes_the_student(train, grpo, speaker):
    train("right", *COMPARE, "--max-words=3")
    write_table("new.csv", [{"reply": "mine", "question": text, "truth": "Paris"} for text in ("Where?", "", "Where?")])
    assert grpo("predict", "run", "new.csv", "--out=out.csv")[0] == 0
    assert [
        (row["reply"], row["reply_2"]) for row in csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    ] == [("mine", reply) for reply in ("Paris", "", "Paris")]
    with pytest.raises(SetupError, match="do not apply"):
        launch.predict("run", "new.csv", "other.csv", fallback="mock")

    assert grpo("export", "run", "--out=export")[0] == 0
    usage = Path("export/README.md").read_text().split("```python\n")[1].partition("```")[0]
    exec(usage.replace('"."', '"export"').replace("print(", "reply = ("), names := {})
    assert names["reply"] == "Paris" and names["messages"] == [{"role": "user", "content": "Q: QUESTION"}]

    status, out, err = grpo("eval", "export", "rows.csv", "--label=answer", "--out=new.json")
    assert status == 0 and "token F1" in out and "Left out 80 of the 100" in err
    write_table("test.csv", [{"question": f"New {n}?", "truth": "Paris"} for n in range(12)])
    assert grpo("eval", "run", "test.csv", "--label=truth", "--out=new.json")[0] == 0
    like = "--prompt=Q: {question}", "--max-words=3", "--label=truth"
    assert grpo("eval", speaker, "test.csv", *like, "--out=old.json")[0] == 0
    assert "Improved but not replicated" in grpo("compare", "old.json", "new.json")[1]
    assert "Give a --judge" in grpo("compare", "run/eval-before.json", "run")[1]
    assert "give --judge as well" in grpo("compare", "old.json", "new.json", *COMPARE)[2]
    out = grpo("compare", "run/eval-before.json", "run", "--judge=judges.py:right")[1]
    assert "Preferred by the judge: the new reply beats the old in 100.0%" in out

    def chat(url, **fields):
        body = json.dumps({"messages": [{"role": "user", "content": '{"question": "Where?"}'}], **fields}).encode()
        with urlopen(Request(f"{url}/chat/completions", body, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)["choices"][0]

    with grpo_serve("run") as url:
        assert (chat(url)["message"]["content"], chat(url)["finish_reason"]) == ("Paris", "stop")
        assert (
            chat(url, stop="ris")["message"]["content"] == "Pa" and chat(url, max_tokens=1)["finish_reason"] == "length"
        )
        assert len({chat(url, temperature=2, seed=seed)["message"]["content"] for seed in range(40)}) > 1
        with pytest.raises(HTTPError, match="400"):
            chat(url, logprobs=True)


def test_a_service_is_kept_ahead_and_its_replay_goes_the_same_way(train):
    async def answer(body, _):
        return await systemone(body)

    def weights(judge):
        shutil.rmtree("run", ignore_errors=True)
        settings = [f"judge.url={url}", "judge.cache=cache.jsonl", "free_text.trial=false", "train.max_steps=7"]
        status, _, err = train(judge, *COMPARE, settings=[*settings, "train.steps_ahead=4"])
        assert status == 0 and "kept 4 steps ahead" in err
        assert [step["staleness"] for step in tiny.lines(Path("run/metrics.jsonl"))] == [0, 1, 2, 3, 4, 4, 4]
        return Path("run/model/model.safetensors").read_bytes()

    with service(answer) as (url, bodies):
        live = weights("systemone:m")
        bodies.clear()
        assert weights("replay:") == live and not bodies
