"""Never a false gain, never lost work, and a dry run that can be believed."""

import csv
import json
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
from aiohttp import web

import launch
from evaluation.result import outcomes_of
from evaluation.trust.certificate import Mark, certify
from grpo import tasks
from grpo.run.folder import RunFolder
from judge.cache import CachedJudge
from judge.remote import transport
from launch.prepare.checks import load_data
from launch.prepare.stored import read_stored
from launch.settings import recipe_names
from launch.settings.load import load_settings
from launch.student.lineage import Lineage
from problems import Problem, read_problems, write_problems
from tests import tiny
from tests.services import completion, service, systemone

RELEASED = Path(__file__).parent.parent / "released/2c14cf8.zip"
PLAIN = """
[problems]
train = "rows.jsonl"
[reward]
verifiers = ["mine.py:passes"]
[train]
model = "{model}"
max_steps = 1
num_generations = 2
max_completion_length = 4
"""


def read(path):
    return json.loads(Path(path).read_text())


def weights(run):
    return tiny.flat(tiny.load(Path(run, "model")))


def table(name, count, teams="ab"):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows([("text", "team"), *((f"Row {n}", teams[n % len(teams)]) for n in range(count))])


@pytest.fixture
def plain(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("".join(json.dumps({"prompt": f"Row {n}"}) + "\n" for n in range(100)))
    Path("plain.toml").write_text(PLAIN.format(model=model_folder()))


def test_a_verifier_that_reads_something_else_by_now_makes_no_gain(plain):
    Path("mine.py").write_text("def passes(*_):\n    return open('verdict').read() == 'yes'")
    for verdict, accuracy in (("no", 0), ("yes", 1)):
        Path("verdict").write_text(verdict)
        result = launch.train("plain.toml")
        assert result["before"]["accuracy"] == result["after"]["accuracy"] == accuracy
        assert (
            result["verdict"].startswith("Within noise")
            and read("runs/plain/eval-before.json")["rows"][0]["right"] == accuracy
        )


def test_replies_that_break_the_verifier_stay_in_the_count(plain):
    Path("mine.py").write_text("def passes(_, __, turns):\n    return 1 / (int(turns[0]['content'][-1]) % 2)")
    after = (result := launch.train("plain.toml"))["after"]
    failures = after["unscored"]["accuracy"]
    assert 0 < failures < 20 and (after["accuracy_n"], after["accuracy"]) == (20, (20 - failures) / 20)
    assert f"{failures} after could not be scored" in result["verdict"]


def test_an_edit_to_what_a_verifier_imports_is_refused_and_then_told(plain, grpo):
    Path("mine.py").write_text("import verdict_harness\ndef passes(*_):\n    return verdict_harness.check()")
    Path("verdict_harness.py").write_text("def check():\n    return False")
    assert grpo("train", "plain.toml")[0] == 0
    Path("verdict_harness.py").write_text("def check():\n    return True")
    assert "other code for passes" in grpo("train", "plain.toml")[2]
    out = grpo("train", "plain.toml", settings=["train.allow_code_change=true"])[1]
    assert "Within noise" in out and "the code of passes was edited during the run" in out
    assert grpo("problems", "export", "plain.toml", "--out=env")[0] == 0 and list(
        Path("env").rglob("verdict_harness.py")
    )
    assert "verdict_harness.py at /inputs" in grpo("modal", "plain.toml", "--dry-run")[1]


def test_evaluations_by_different_code_are_not_compared(plain, grpo, model_folder):
    for passes in (False, True):
        Path("mine.py").write_text(f"def passes(*_):\n    return {passes}")
        assert grpo("eval", model_folder(), "plain.toml", f"--out={passes}.json")[0] == 0
    assert "was edited between" in grpo("compare", "False.json", "True.json")[2]


def test_a_verifier_whose_data_changes_misleads_neither_compare_nor_the_anchor(plain, grpo, model_folder):
    Path("mine.py").write_text("import os\ndef passes(*_):\n    return os.path.exists('runs/plain/metrics.jsonl')")
    Path("dev.jsonl").write_text("".join(json.dumps({"prompt": f"Other {n}"}) + "\n" for n in range(9)))
    assert grpo("eval", model_folder(), "plain.toml", "--out=first.json")[0] == 0
    launch.train("plain.toml", {"anchor.problems": "dev.jsonl", "train.max_steps": 2})
    assert [(look["anchor"], look["gain"]) for look in read("runs/plain/anchor.json")["looks"]] == [(0, 0), (1, 0)]
    assert grpo("eval", model_folder(), "plain.toml", "--out=second.json")[0] == 0
    assert "marked both right and wrong" in grpo("compare", "first.json", "second.json")[2]


def test_a_row_is_known_again_when_a_column_is_added_or_dropped():
    def rows(state, numbers):
        return [Problem(state=state(n), question={"type": "decision", "instructions": "So?"}) for n in numbers]

    states = ["Row {}".format, lambda n: {"text": f"Row {n}", "subject": "A common one", "id": str(n % 20)}]
    for trained, asked in (states, states[::-1], states[1:] * 2):
        assert list(map(Lineage().after(rows(trained, range(20))).has, rows(asked, (3, 23)))) == [True, False]


def test_a_reworded_template_keeps_the_split_and_the_hashes(plain):
    Path("mine.py").write_text("def passes(*_):\n    return True")
    first, second = (
        load_data(load_settings("plain.toml", {"problems.prompt": template}))
        for template in ("A {prompt}", "{prompt}?")
    )
    assert first.lineage == second.lineage and not any(map(first.lineage.has, second.pooled("held_out")))


def test_the_split_follows_the_states_and_not_the_question(tmp_path, monkeypatch):
    def held_out(**more):
        asking = {"table.state": "text", "table.question": "Team?", "table.label": "team"} | more
        return {problem.state for problem in load_data(load_settings("rows.csv", asking)).pooled("held_out")}

    monkeypatch.chdir(tmp_path)
    table("rows.csv", 120)
    first = held_out()
    assert len(first) == 24 and first == held_out(**{"table.options": ["a", "b", "c"], "table.question": "Who?"})
    table("rows.csv", 130)
    assert len(first - held_out()) <= 3


def test_what_a_model_or_its_parents_were_trained_on_is_left_out(task, grpo):
    old, question = read_problems("train.jsonl"), read_problems("train.jsonl")[0].question
    write_problems("new.jsonl", [Problem(state=f"New {n}", question=question, label="a") for n in range(8)])
    write_problems("mixed.jsonl", [*old[:4], *read_problems("test.jsonl")])
    status, _, err = grpo("train", "task.toml", settings=["problems.train=new.jsonl", "problems.eval=mixed.jsonl"])
    assert status == 0 and "Left out 4 of the 10 held-out" in err and read("runs/task/eval.json")["after"]["n"] == 6
    assert grpo("export", "runs/task", "--out=export")[0] == 0
    for model in ("export", "runs/task/checkpoints/step-000004"):
        assert launch.evaluate(model, "mixed.jsonl", max_tokens=2)["overall"]["n"] == 6
    assert "trained on all 8" in grpo("eval", "export", "new.jsonl")[2]
    assert launch.evaluate("export", "new.jsonl", include_trained=True, max_tokens=2)["overall"]["n"] == 8


def test_a_released_run_and_a_stage_after_it_keep_its_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(RELEASED)

    def held_out(out, *overrides):
        return {problem.id for problem in load_data(load_settings("typed.toml", overrides, out)).pooled("held_out")}

    released = {row["id"] for row in read("finished/eval-after.json")["rows"]}
    assert held_out("finished") == held_out("next", "train.model=finished") == released != held_out("fresh")
    assert held_out("next", "train.model=interrupted/checkpoints/step-000002") == released


def test_one_judge_under_two_names_is_not_its_own_anchor(task, grpo):
    async def truthful(body, _):
        if body["questions"]["answer"]["type"] != "noul":
            return await systemone(body)
        answers = {name: {"type": "noul", "noul": int(body["state"].split()[1]) % 2} for name in body["questions"]}
        return {"model": "m-1", "answers": answers}

    odd = {"type": "decision", "instructions": "Odd?"}
    for name, numbers in (("labels", range(100, 140)), ("dev", range(200, 210)), ("odd", range(300, 320))):
        write_problems(f"{name}.jsonl", [Problem(state=f"Case {n}", question=odd, label=n % 2 == 1) for n in numbers])
    with service(truthful) as (url, _):
        other = url.replace("127.0.0.1", "localhost")
        grpo("judge", "certify", "labels.jsonl", "--judge=systemone:m", f"--url={other}", "--out=own.json")
        judge = ["judge.spec=systemone:m", f"judge.url={url}", "problems.train=odd.jsonl", "anchor.problems=dev.jsonl"]
        anchor = ["anchor.judge=systemone:m", f"anchor.url={other}", "anchor.certificate=own.json"]
        status, _, err = grpo("train", "task.toml", settings=judge + anchor)
    assert status == 2 and "is the judge that trains, as both are m-1" in err


@pytest.mark.parametrize(("labels", "bar", "status"), [("ab", 0.55, "insufficient"), ("abcd", 0.55, "certified")])
def test_a_bar_near_chance_certifies_nothing(labels, bar, status):
    assert certify([Mark("choice", label, label) for label in labels] * 100, bar, 0)["status"] == status


def test_a_gates_weight_is_not_ignored_in_silence():
    notes = load_data(load_settings("hedging", ["reward.verifiers.1.gate=true"])).notes
    assert len(notes) == 1 and "its weight does nothing" in notes[0]


def test_a_judges_outage_is_waited_out_and_changes_no_weight(task, grpo, monkeypatch):
    monkeypatch.setattr(transport, "FIRST_BACKOFF", 0.001)
    monkeypatch.setattr(tasks, "FIRST_PAUSE", 0.01)
    down = range(0)

    async def judge(body, _):
        return web.Response(status=503) if len(bodies) in down else await systemone(body)

    with service(judge) as (url, bodies):
        hosted = ["judge.spec=systemone:m", f"judge.url={url}", "judge.retries=1", "train.max_steps=6"]
        assert grpo("train", "task.toml", "--out=whole", settings=hosted)[0] == 0
        down = range(len(bodies) + 12, len(bodies) + 50)
        status, _, err = grpo("train", "task.toml", "--out=waited", settings=hosted)
        assert status == 0 and "the judge is down" in err and "learning rate" not in err.split("waits for")[0]
        down = range(len(bodies) + 12, 10**6)
        status, _, err = grpo("train", "task.toml", "--out=resumed", settings=[*hosted, "train.reward_patience=0.05"])
        assert status == 1 and "The run is saved at step" in err
        down = range(0)
        assert grpo("train", "task.toml", "--out=resumed", settings=hosted)[0] == 0
    assert torch.equal(weights("waited"), weights("whole")) and torch.equal(weights("resumed"), weights("whole"))


def test_a_fetched_run_is_scored_again_and_not_trained_again(task, grpo):
    first = grpo("train", "task.toml", settings=["train.max_steps=5"])[1]
    shutil.rmtree("runs/task/checkpoints")
    stamp = Path("runs/task/model/model.safetensors").stat().st_mtime_ns
    status, out, err = grpo("train", "task.toml", settings=["train.max_steps=5"])
    assert (status, out) == (0, first) and "Nothing is trained" in err
    assert Path("runs/task/model/model.safetensors").stat().st_mtime_ns == stamp


@pytest.mark.parametrize(
    ("command", "lacking"),
    [
        (["report", "run"], "before"),
        (["report", "run"], "warnings"),
        (["export", "run", "--out=export"], "verdict"),
        (["export", "run", "--out=export"], "difference.accuracy"),
        (["compare", "run/eval-before.json", "run"], "by_task"),
        (["compare", "run/eval-before.json", "run"], "standing.rivals"),
        (["train", "task.toml", "--out=run"], "judge"),
        (["train", "task.toml", "--out=next", "--set=train.model=run"], "set"),
    ],
)
def test_a_result_that_lacks_a_key_is_refused_by_its_name(command, lacking, task, grpo):
    launch.train("task.toml", out="run")
    if lacking == "standing.rivals":  # Only a gain is held against the rivals.
        for side, is_right in (("before", False), ("after", True)):
            scores = read(path := f"run/eval-{side}.json")
            rows = [row | {"kind": "plain", "right": is_right, "text": side} for row in scores["rows"]]
            Path(path).write_text(json.dumps(scores | {"rows": rows}))
    result, (*table, key) = read("run/eval.json"), lacking.split(".")
    del (result[table[0]] if table else result)[key]
    Path("run/eval.json").write_text(json.dumps(result))
    status, _, err = grpo(*command)
    assert status == 2 and f"run/eval.json is incomplete: '{key}' is missing" in err


def test_stored_rows_can_go_to_another_process_and_a_damaged_one_is_refused(task, grpo):
    launch.train("task.toml", out="run")
    scores, outcomes = read("run/eval-after.json"), outcomes_of(read_stored(RunFolder("run"), "eval-after"))
    assert pickle.loads(pickle.dumps(outcomes)) == outcomes_of(scores)
    del scores["rows"][0]["text"]
    Path("run/eval-after.json").write_text(json.dumps(scores))
    status, _, err = grpo("compare", "run/eval-before.json", "run")
    assert status == 2 and "eval-after.json is incomplete" in err


def test_a_second_ctrl_c_waits_for_no_judge(task, grpo, monkeypatch):
    def twice(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    waits = []
    monkeypatch.setattr("grpo.model.policy.Policy.zero_gradients", twice)
    with service(systemone) as (url, _):
        real = CachedJudge.close
        monkeypatch.setattr(
            CachedJudge, "close", lambda self, patience=0.0: waits.append(patience) or real(self, patience)
        )
        assert grpo("train", "task.toml", settings=["judge.spec=systemone:m", f"judge.url={url}"])[0] == 130
    assert waits[-1] == 0


@pytest.mark.parametrize("command", ["train", "modal"])
def test_a_hosted_judge_is_asked_before_any_model_loads_or_job_is_sent(command, task, grpo, monkeypatch):
    async def refuse(*_):
        return web.json_response({"error": {"message": "No such model"}}, status=400)

    monkeypatch.delattr("grpo.model.load._load_model")
    monkeypatch.delattr("launch.cli.modal._with_modal")
    monkeypatch.setattr("launch.cli.modal.check_reach", lambda *_: None)
    with service(refuse) as (url, _):
        status, _, err = grpo(command, "task.toml", settings=["judge.spec=systemone:m", f"judge.url={url}"])
    assert status == 2 and "did not answer a first question" in err and "No such model" in err


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["train.model=./absent"], "no such folder"),
        (["train.max_completion_length=500"], "do not fit"),
        (["judge.spec=local:./absent"], "cannot load the judge"),
        (["judge.spec=chat:some/model"], "OPENROUTER_API_KEY"),
        (["judge.require_certificate=true"], "no certificate"),
        (["train.lora_r=2", 'train.lora_target_modules=["absent"]'], "no layer called"),
        (["train.attn_implementation=flash_attention_2"], "needs a GPU"),
        (["train.report_to=absent"], "report_to"),
        (["train.output_dir=train.jsonl/run"], "as the output folder"),
        (["train.output_dir=earlier", "train.seed=1"], "holds a different run"),
    ],
)
def test_a_dry_run_finds_what_would_stop_the_run(settings, complaint, task, student, grpo, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    shutil.copytree(student, "earlier")
    assert grpo("train", "task.toml", "--dry-run")[1].endswith("No fault found.\n")
    status, out, err = grpo("train", "task.toml", "--dry-run", settings=settings)
    assert status == 2 and complaint in err and "No fault" not in out and not Path("runs").exists()


@pytest.mark.parametrize(("options", "mode"), [(4, "auto"), (77, "auto"), (4, "schema")])
def test_the_estimate_is_within_a_quarter_of_what_is_sent(options, mode, model_folder, tmp_path, grpo, monkeypatch):
    async def chat(body, _):
        form = body.get("response_format")
        reply = completion({"q1": teams[0]}) if form else completion("A", {"A": 0.0})
        tokens = len(body["messages"][0]["content"]) // 4, 12 if form else 1
        return reply | {"usage": dict(zip(("prompt_tokens", "completion_tokens"), tokens, strict=True))}

    monkeypatch.chdir(tmp_path)
    table("rows.csv", 200, teams := [f"some_team_{number}" for number in range(options)])
    settings = [f"train.model={model_folder()}", "train.max_steps=3", f"judge.mode={mode}", "reward.teacher=judge"]
    with service(chat) as (url, _):
        asking = (
            "train",
            "rows.csv",
            "--state=text",
            "--question=Team?",
            "--label=team",
            "--judge=chat:m",
            f"--url={url}",
        )
        words = grpo(*asking, "--dry-run", settings=settings)[1].replace(",", "").split("roughly ")[1].split()
        assert grpo(*asking, settings=settings)[0] == 0
    usage = read("runs/rows/eval.json")["judge"]["usage"]
    assert (int(words[0]), int(words[2])) == pytest.approx((usage["requests"], usage["input_tokens"]), rel=0.25)


JUDGED = ("blend", "flawed-judge", "notes", "quickstart", "qwen", "sampled/quickstart")
REFUSALS = {(recipe, "export"): "this reward needs a judge" for recipe in JUDGED}
REFUSALS |= {("mopd", command): "generate their problems" for command in ("eval", "select", "pairs", "export")}
REFUSALS |= {("mopd", "train"): "OPENROUTER_API_KEY", ("refunds", "pairs"): "cannot mask out tool results"}


@pytest.mark.parametrize("recipe", recipe_names())
def test_each_command_takes_each_recipe_or_says_why_not(recipe, model_folder, tmp_path, grpo, monkeypatch):
    """One that asks the model is interrupted at its first reply, and so exits with 130."""

    def no_further(*_):
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    monkeypatch.setattr("grpo.model.policy.Policy.sample", no_further)
    monkeypatch.setattr("problems.io.table.load_data_set", lambda source: [{"question": source, "answer": "1"}])
    shutil.copytree(model_folder(), "model")
    Path("model/config.json").write_text(json.dumps(read("model/config.json") | {"max_position_embeddings": 4096}))
    small = ["train.model=model", *["judge.spec=mock"] * (load_settings(recipe).judge is not None)]
    task = [f"--task={name}" for name in list(load_settings(recipe).tasks)[:1]]
    for name, command, expected in (
        ("train", ["train", recipe, "--dry-run"], 0),
        ("modal", ["modal", recipe, "--dry-run"], 0),
        ("eval", ["eval", "model", recipe], 130),
        ("select", ["problems", "select", recipe, "--out=selected", *task], 130),
        ("pairs", ["problems", "pairs", recipe, "--out=pairs", *task], 130),
        ("export", ["problems", "export", recipe, "--out=export", *task], 0),
    ):
        status, _, err = grpo(*command, settings=small)
        if refusal := REFUSALS.get((recipe, name)):
            assert status == 2 and refusal in err.splitlines()[-1], name
        else:
            assert status == expected, (name, err)
