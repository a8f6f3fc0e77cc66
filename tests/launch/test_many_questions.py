"""A file that asks many questions: whole ones are held out, texts are asked others, and a new one is told apart."""

import json
from dataclasses import replace
from itertools import cycle, product
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest

import launch
from grpo import Config
from grpo.model.load import load_text
from grpo.run.folder import RunFolder
from judge import Choice, Decision, Score
from judge.meter import Meter
from judge.remote.server import make_app
from judge.settings import JudgeSettings
from judge.types import JudgeUnusable, finish
from launch.cli import main
from launch.deploy.cascade import Cascade
from launch.pipeline.resources import taught_answers
from launch.pipeline.start import prepare
from launch.prepare.costs import forecast
from launch.prepare.data import read_data, with_crossed
from launch.prepare.plan import STUDENT_OF_MANY, planned
from launch.settings.load import load_settings
from launch.student.card import StudentSpec, spec_for, write_card
from launch.student.lineage import Lineage, export_lineage, read_lineage
from launch.student.model import Student
from problems import Problem, write_problems
from problems.label import Teacher
from problems.prepare.cross import ENOUGH, crossed
from problems.prepare.split import hold_out_questions
from problems.prompt import PromptFormat, reply_text
from tests import tiny
from tests.services import serving

STUDENT = "HuggingFaceTB/SmolLM2-135M-Instruct"
COLOURS = ["red", "green", "blue", "grey"]


def problems(questions=14, rows=25, shared_texts=False):
    def one(number, row):
        state, colour = f"Thing {row if shared_texts else (number, row)}", COLOURS[row % 4]
        if number % 2:
            return Problem(state=state, question=Decision(instructions=f"Is this a part {number}?"), label=row < 15)
        question = Choice(instructions=f"Colour {number}?", criteria=dict.fromkeys(COLOURS))
        return Problem(state=state, question=question, label=colour)

    return [one(number, row) for number in range(questions) for row in range(rows)]


def asked(rows):
    return {row.question.instructions for row in rows}


def task_of(tmp_path, rows, *settings):
    write_problems(tmp_path / "many.jsonl", rows, overwrite=True)
    return crossed_data(load_settings(tmp_path / "many.jsonl", settings, tmp_path / "run")).tasks[""]


def crossed_data(settings):
    data = read_data(settings)
    return with_crossed(data, settings.train.seed, ENOUGH) if data.tasks[""].crosses else data


@pytest.mark.parametrize("shared_texts", [False, True])
def test_whole_questions_are_held_out_and_no_text_is_on_both_sides(shared_texts, tmp_path):
    task = task_of(tmp_path, problems(shared_texts=shared_texts))
    assert len(asked(task.held_out) - asked(task.train + task.development)) == 2
    assert {row.state for row in task.held_out}.isdisjoint(row.state for row in task.train + task.crossed)
    never = asked(task.held_out) - asked(task.train)
    assert not [row for row in task.crossed for question in never if question in row.question.instructions]


@pytest.mark.parametrize(("questions", "settings"), [(11, []), (14, ["problems.unseen=0"])])
def test_every_question_is_learnt_if_there_are_few_or_the_user_says_so(questions, settings, tmp_path):
    assert len(asked(task_of(tmp_path, problems(questions), *settings).train)) == questions


def test_a_run_of_an_earlier_release_keeps_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("launch.prepare.data.read_lineage", lambda _: Lineage(split=2))
    task = task_of(tmp_path, problems())
    assert len(asked(task.train)) == 14 and not task.crossed


def test_a_file_is_crossed_unless_its_labels_only_evaluate_or_the_user_says_so(tmp_path):
    assert task_of(tmp_path, problems()).crossed and not task_of(tmp_path, problems(), "problems.cross=false").crossed
    assert not task_of(tmp_path, problems(), "judge.spec=mock", "reward.teacher=judge").crossed


def test_a_question_with_most_of_the_rows_is_never_held_out():
    for number in range(12):
        question = Decision(instructions=f"Main {number}?")
        rows = [Problem(state=f"Row {row}", question=question, label=True) for row in range(400)]
        assert question.instructions in asked(hold_out_questions(rows + problems(12, 20), 0.15)[0])


def test_a_second_run_holds_out_only_the_questions_that_its_model_never_met(tmp_path, monkeypatch):
    first = task_of(tmp_path, problems())
    for learnt in (first.train, problems()):
        lineage = Lineage(asked=Lineage().after(learnt).asked)
        monkeypatch.setattr("launch.prepare.data.read_lineage", lambda _, lineage=lineage: lineage)
        assert asked(task_of(tmp_path, problems()).train) == asked(learnt)


def test_a_file_of_a_few_large_families_trains_with_no_development_rows(tmp_path):
    rows = [row.model_copy(update={"family": f"F{n % 5}"}) for n, row in enumerate(problems(2, 500))]
    task = task_of(tmp_path, rows)
    assert not task.development and len(task.train) + len(task.held_out) == 1000


@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_with_no_label_does_not_erase_a_held_out_label(order, tmp_path):
    rows = problems(2) + [row.model_copy(update={"label": None}) for row in problems(2)]
    held_out = task_of(tmp_path, rows[::order], "judge.spec=mock").held_out
    assert held_out and all(row.label is not None for row in held_out)


def test_a_run_goes_on_if_the_judge_fails_on_the_only_rows_that_have_no_label(monkeypatch):
    async def fail(_, problems, hidden):
        return [None] * len(problems)

    monkeypatch.setattr("launch.pipeline.resources.probabilities_of_all", fail)
    teacher, labelled = Teacher(judge=object(), uses_labels=True), problems(1, 1)[0]
    unlabelled = Problem(state="Too long", question=labelled.question)
    processes = SimpleNamespace(say=print, map=lambda work, rows: work(rows), is_main=True)
    assert taught_answers(teacher, [labelled, unlabelled], processes, "held-out") == ["red", None]
    with pytest.raises(JudgeUnusable, match="answered none"):
        taught_answers(teacher, [unlabelled], processes, "held-out")


def test_a_private_question_does_not_become_common_by_repeats_or_by_training_again():
    private = [Problem(state=f"Note {row}", question=Decision(instructions="Does Ann owe us?")) for row in range(2)]
    rows, lineage = problems(2) + private * 10, Lineage()
    for _ in range(5):
        lineage = lineage.after(rows)
    assert set(lineage.asked.values()) == {25, 2}
    spec = spec_for(rows, (), StudentSpec())
    assert {spec.questions[name].instructions for name in spec.public} == asked(problems(2))


def test_a_mixed_file_does_not_take_its_columns_from_its_first_row():
    pair = Problem(state={"premise": "A", "hypothesis": "B"}, question=Decision(instructions="Does it follow?"))
    assert spec_for([pair, *problems(2)], (), StudentSpec()).state == []
    assert spec_for([pair], (), StudentSpec()).state == ["premise", "hypothesis"]


def test_a_rating_on_another_scale_is_another_question():
    taught, other = (Score(instructions="How urgent?", criteria=levels) for levels in (["1", "2"], ["now", "never"]))
    lineage = Lineage().after([Problem(state="Help!", question=taught)])
    assert lineage.was_asked(taught) and lineage.never_asked(other)


def test_crossing_never_makes_a_held_out_question_and_what_it_makes_counts_as_asked():
    rows = problems()
    made = next(row for row in crossed(rows, 0) if row.question.instructions not in asked(rows))
    assert made.question.instructions not in asked(crossed(rows, 0, [made]))
    assert Lineage().after(rows).never_asked(made.question)
    assert not Lineage().after(rows, crossed(rows, 0)).never_asked(made.question)


def test_a_run_goes_once_through_its_crossed_problems_and_counts_only_those_that_differ(tmp_path):
    def prepared(rows):
        write_problems(tmp_path / "many.jsonl", rows, overwrite=True)
        settings = load_settings(tmp_path / "many.jsonl", [], tmp_path / "run")
        data = crossed_data(settings)
        return data, planned(settings, data.tasks[""], len)[0].train

    data, config = prepared(problems())
    assert config.max_steps == len(data.tasks[""].crossed) // config.prompts_per_step > 60
    assert "other questions too" in data.sizes()[-1]
    decisions = [row for row in problems(28, shared_texts=True) if row.question.type == "decision"]
    assert "other questions too" not in prepared(decisions)[0].sizes()[-1]


@pytest.fixture
def plan(model_folder, tmp_path, monkeypatch):
    """The settings and the account of a run on these rows. A tiny tokenizer stands in for the student's."""
    monkeypatch.setattr("grpo.model.load.load_text", lambda config: load_text(replace(config, model=model_folder())))
    monkeypatch.setattr("grpo.model.processes.has_gpu", lambda: False)
    monkeypatch.setattr("launch.pipeline.start.CONTAINER_LIMITS", [tmp_path / "memory.max"])

    def prepared(rows, *given, memory=16e9):
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=memory))
        write_problems(tmp_path / "many.jsonl", rows, overwrite=True)
        settings, _, account = prepare(load_settings(tmp_path / "many.jsonl", given, tmp_path / "run"))
        return settings.train, " ".join(account)

    return prepared


def test_many_questions_get_the_larger_student_unless_one_is_named(plan):
    config, account = plan(problems())
    assert config.model == STUDENT_OF_MANY and f"the student is {STUDENT_OF_MANY}" in account
    assert "That rate suits" not in account and config.token_budget == 2048
    assert plan(problems(), "train.token_budget=4096")[0].token_budget == 4096
    for config, account in [
        plan(problems(11)),
        plan(problems(), "problems.cross=false"),
        plan(problems(), f"train.model={STUDENT}"),
    ]:
        assert config.model == STUDENT and "the student is" not in account
    config, account = plan(problems(), "train.model=some/other")
    assert config.model == "some/other" and config.token_budget == 2048
    assert "suits SmolLM2-135M and SmolLM2-360M" in account


def test_seeds_get_one_plan_so_that_they_can_be_compared_as_seeds(plan):
    words = ["".join(letters) for letters in product("abcd", repeat=3)]  # How often a text is asked about one is luck.
    rows = [row.model_copy(update={"state": f"{row.state} {word}"}) for row, word in zip(problems(), cycle(words))]
    assert len({len(crossed(rows, seed)) // 16 for seed in range(3)}) > 1
    first, *others = [replace(plan(rows, f"train.seed={seed}")[0], seed=0) for seed in range(3)]
    assert others == [first, first]


def test_replies_have_room_for_the_answers_to_a_held_out_question(tmp_path):
    task, long = task_of(tmp_path, problems()), "the customer wants a refund for a damaged item"
    wanted = Problem(state="Hm", question=Choice(instructions="What for?", criteria={long: None, "no": None}))
    settings = load_settings(tmp_path / "many.jsonl")
    config = planned(settings, replace(task, held_out=[*task.held_out, wanted]), len)[0].train
    assert config.max_completion_length == len(reply_text(wanted.question, long)) + 2


def test_a_machine_with_little_memory_keeps_the_smaller_student_and_is_told(plan):
    config, account = plan(problems(), memory=8e9)
    assert config.model == STUDENT and "needs a machine with 14 GB" in account


@pytest.mark.parametrize(("limit", "model"), [(2**33, STUDENT), (2**34, STUDENT_OF_MANY), ("max", STUDENT_OF_MANY)])
def test_a_container_has_only_the_memory_that_it_is_allowed(limit, model, plan, tmp_path):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    assert plan(problems(), memory=64e9)[0].model == model


@pytest.mark.parametrize(
    ("given", "easy"),
    [
        (["train.cpu_bf16=true"], 2400),
        (["train.cpu_bf16=false"], 1500),
        (["train.cpu_bf16=true", "train.max_steps=90"], 540),
    ],
)
def test_the_easy_start_is_the_same_share_of_a_run_of_any_length(given, easy, plan, tmp_path):
    plan(problems(rows=800))
    settings, data, _ = prepare(load_settings(tmp_path / "many.jsonl", given, tmp_path / "run"))
    negated = [" not " in row.question.instructions for row in data.tasks[""].crossed]
    assert easy <= negated.index(True) < easy + 100
    assert easy / (settings.train.max_steps * settings.train.prompts_per_step) == 3 / 16
    assert data.lineage.was_asked(data.tasks[""].crossed[negated.index(True)].question)


@pytest.mark.parametrize("model", [STUDENT, STUDENT_OF_MANY])
def test_a_run_that_has_begun_keeps_its_student_and_its_split(model, plan, monkeypatch):
    begun = {"train": {"model": model, "max_completion_length": 33}, "split": 3}
    monkeypatch.setattr(RunFolder, "begun_with", begun)
    assert [plan(problems(), memory=memory)[0].model for memory in (8e9, 16e9)] == [model, model]
    assert plan(problems())[0].max_completion_length == 33
    begun["split"] = 2
    assert "whole questions" not in plan(problems())[1]


def test_a_settings_file_keeps_its_model_whatever_it_is_called(tmp_path):
    (tmp_path / "settings").write_text('[train]\nmodel = "mine"\n[problems]\ntrain = "many.jsonl"')
    assert "model" in load_settings(tmp_path / "settings").given


@pytest.mark.parametrize(
    ("model", "bf16", "steps", "batch"),
    [
        (STUDENT_OF_MANY, True, 400, 32),
        (STUDENT_OF_MANY, False, 500, 16),
        (STUDENT, True, 1000, 32),
        ("copies/SmolLM2-135M-Instruct", True, 1000, 32),
        ("some/other", True, 400, 32),
    ],
)
def test_a_smaller_or_faster_student_sees_more_crossed_problems(model, bf16, steps, batch, tmp_path):
    task = task_of(tmp_path, problems())
    settings = load_settings(tmp_path / "many.jsonl", [f"train.model={model}", f"train.cpu_bf16={bf16}"])
    config = planned(settings, replace(task, crossed=task.crossed[:1] * 40_000), len)[0].train
    assert (config.max_steps, config.prompts_per_step) == (steps, batch)


@pytest.mark.parametrize("steps", [5, 20, 1000])
def test_the_forecast_counts_the_rows_that_crossed_steps_will_put_to_the_judge(steps, tmp_path):
    words = ["".join(letters) for letters in product("abcd", repeat=3)]  # For its text to be asked about
    rows = [Problem(state=f"{row.state} {word}", question=row.question) for row, word in zip(problems(), cycle(words))]
    write_problems(tmp_path / "many.jsonl", rows)
    given = ["judge.spec=systemone:any", f"train.max_steps={steps}", "train.prompts_per_step=16"]
    settings = load_settings(tmp_path / "many.jsonl", given, tmp_path / "run")
    data = crossed_data(settings)
    task = data.tasks[""]
    drawn = {row.id for row in task.crossed[: 16 * steps] if row.label is None}
    requests = len(drawn) + len(task.held_out) + len(task.development)
    assert f" {requests} requests" in forecast(settings, data)[-1]


def test_an_earlier_students_rare_questions_stay_out_of_its_export(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    questions = {name: Decision(instructions=f"Is {name} ill?") for name in ("anyone", "Ann")}
    write_card(tmp_path, Config(model="m"), PromptFormat(), StudentSpec(questions, public=["anyone"]))
    (export := tmp_path / "export").mkdir()
    export_lineage(export, tmp_path)
    stored = Lineage(asked=json.loads((export / "trained.json").read_text())["asked"])
    assert [stored.never_asked(question) for question in questions.values()] == [False, True]


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    write_problems(folder / "many.jsonl", problems())
    settings = [f"--set=train.{setting}" for setting in (f"model={model_folder()}", "max_steps=48")]
    assert main(["train", str(folder / "many.jsonl"), f"--out={folder}/run", *settings]) == 0
    return folder / "run"


def test_a_run_and_an_evaluation_report_seen_and_unseen_apart(run):
    found = json.loads((run / "eval.json").read_text())
    for questions in (found["questions"], launch.evaluate(run, run / "held-out.jsonl", max_tokens=1)["questions"]):
        assert questions["unseen"]["student"]["score_n"] == 50 and len(questions["by_question"]) == 2
        assert questions["seen"]["student"]["score_n"] == found["after"]["n"] - 50
        for question, standing in questions["by_question"].items():
            assert standing["rivals"]["commonest"]["score"] == (0.6 if "part" in question else 0.28)
    assert "On the 50 rows whose questions training never asked" in found["verdict"]
    assert "never asked" in (run / "report.html").read_text()


def test_a_question_that_was_never_drawn_is_unseen_until_a_later_run_draws_it(model_folder, tmp_path):
    rows, unshuffled = problems(3, 10), {"train.shuffle_dataset": False, "train.prompts_per_step": 5}
    write_problems(tmp_path / "test.jsonl", [row.model_copy(update={"state": f"New {row.state}"}) for row in rows])

    def unseen(name, model, training, steps):
        write_problems(tmp_path / f"{name}.jsonl", training)
        given = {"train.model": model, "train.max_steps": steps, "problems.eval": tmp_path / "test.jsonl"}
        found = launch.train(tmp_path / f"{name}.jsonl", given | unshuffled, tmp_path / name)["questions"]
        for folder in (tmp_path / name, tmp_path / name / "model"):
            lineage = read_lineage(str(folder))
            assert asked(row for row in rows if lineage.never_asked(row.question)) == found["by_question"].keys()
        return list(found["by_question"])

    assert unseen("first", model_folder(), rows, 2) == ["Is this a part 1?", "Colour 2?"]
    assert unseen("second", str(tmp_path / "first"), rows[::-1], 1) == ["Is this a part 1?"]


def test_a_run_on_crossed_problems_leaves_the_output_head_as_it_was(run, model_folder):
    start, end = tiny.load(model_folder()), tiny.load(run / "model")
    assert start.lm_head.weight.equal(end.lm_head.weight) and not tiny.flat(start).equal(tiny.flat(end))


def test_predict_and_serve_tell_of_a_question_that_training_never_asked(run, grpo, tmp_path):
    student, table = Student(str(run)), tmp_path / "new.csv"
    old = next(question for question in student.spec.questions.values() if question.type == "choice")
    questions = {"old": old, "new": Decision(instructions="Heavy?")}
    questions["other_options"] = Choice(instructions=old.instructions, criteria={"big": None, "small": None})
    assert finish(student.ask("Thing", questions)).unseen == ["new", "other_options"]

    table.write_text("text\nA thing\n")
    status, _, err = grpo("predict", run, table, "--out", tmp_path / "a.csv", "--question=Heavy?", "--type=decision")
    assert status == 0 and "training never asked that question" in err
    assert not launch.predict(run, table, tmp_path / "b.csv")["unseen"]

    with serving(make_app(Student(str(run)))) as url:
        body = {"model": "any", "state": "Thing", "questions": {"old": old.model_dump()}}
        body["questions"]["new"] = {"type": "noul", "instructions": "Heavy?"}
        request = Request(f"{url}/systemone", json.dumps(body).encode(), {"Content-Type": "application/json"})
        with urlopen(request) as response:
            answers = json.load(response)["answers"]
    assert answers["new"]["unseen"] is True and "unseen" not in answers["old"]


def test_a_cascade_tells_of_a_new_question_where_its_student_answers(run):
    questions = {"sure": Decision(instructions="Heavy?"), "unsure": Decision(instructions="Light?")}
    cascade = Cascade(str(run), questions, JudgeSettings(spec="mock"), Meter(), None)
    cascade._thresholds = {"sure": 0, "unsure": 1}
    found = finish(cascade.ask("Thing", questions))
    assert found.answered_by == {"sure": "student", "unsure": "judge"} and found.unseen == ["sure"]


def test_several_questions_of_one_text_read_it_once_and_get_the_same_answers(run, tmp_path):
    student, text = Student(str(run)), "A long text about a thing. " * 4
    rows = [Problem(state=text, question=question) for question in student.spec.questions.values()]
    read = []
    student.policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    together, tokens = student.answers(rows), sum(read)
    alone = [student.answers([row])[0] for row in rows]
    assert all(one == pytest.approx(other, abs=1e-5) for one, other in zip(together, alone, strict=True))
    assert tokens < 0.5 * (sum(read) - tokens)


def test_the_order_in_which_a_question_lists_its_options_changes_no_probability(run):
    student, orders = Student(str(run)), (COLOURS, COLOURS[::-1])
    questions = [Choice(instructions="Colour?", criteria=dict.fromkeys(order)) for order in orders]
    rows = [Problem(state="Thing", question=question) for question in questions]
    (alone,) = student.answers(rows[:1])
    assert all(answer == pytest.approx(alone, abs=1e-6) for answer in student.answers(rows))


def test_an_export_records_no_rare_question(run, tmp_path, monkeypatch):
    rare = Problem(state="Thing", question=Decision(instructions="Is Ann ill?"), label=True)
    monkeypatch.setattr("launch.student.lineage.read_lineage", lambda _: Lineage().after([rare, *problems(2)]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "ours"))
    export_lineage(tmp_path, run)
    assert not read_lineage(str(tmp_path)).never_asked(rare.question)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "theirs"))
    elsewhere = read_lineage(str(tmp_path))
    assert elsewhere.never_asked(rare.question) and not elsewhere.never_asked(problems(2)[0].question)
