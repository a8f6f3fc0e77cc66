"""Whether a run's data and settings suit each other. These checks are free, so they come before any payment."""

from itertools import product
from pathlib import Path

from grpo.errors import SetupError
from grpo.run.folder import RunFolder
from judge.types import as_text
from launch.prepare.data import Data, TaskData, read_data
from launch.settings.schema import FreeTextSettings, Settings
from launch.student.card import read_card, spec_of
from problems.io.rows import folded
from problems.plain import Item, PlainRow, placeholders, plain, reference_in, typed
from problems.prepare.split import overlaps
from problems.record import Problem, ProblemError, by_question, listing
from problems.rewards.settings import PARTS, Check, VerifierSettings, check_rubric

SAMPLING = {"num_generations", "top_k", "top_p", "min_p", "max_redraws", "scale_rewards"}
SAMPLING |= {"exploration", "malformed_penalty"}


def load_data(settings: Settings) -> Data:
    """The data of a run that is to be trained. Problems that are still to be generated are left out."""
    data = _checked_data(settings)
    if not RunFolder(settings.train.output_dir).begun_with:  # A run that has begun can no longer change these.
        _check_sampling(settings, data)
        _check_options_kept(settings, data)
    return data


def stored_data(settings: Settings) -> Data:
    """For a command that neither trains nor generates. Generated problems are read from the run that made them."""
    if not settings.generate:
        return _checked_data(settings)
    model = Path(settings.train.model)
    stores = [RunFolder(folder).generated for folder in (model, model.parent, settings.train.output_dir)]
    if not (store := next(filter(Path.is_file, stores), None)):
        advice = "Run `grpo train` on them first, or set problems.train."
        raise SetupError(f"these settings generate their problems, and there is no {stores[-1]} yet. {advice}")
    return _checked_data(settings.with_problems(store))


def _check_sampling(settings: Settings, data: Data) -> None:
    """Exact groups list their replies, so a setting of the sampler would change nothing."""
    for task in settings.all_tasks.values():
        unused = SAMPLING & {*settings.given, *task.train, *task.reward.model_fields_set}
        if unused and settings.objective_of(task) == "exact":
            advice = 'To sample, set train.objective = "grpo" and a lower train.learning_rate.'
            fault = (
                f"{min(unused)} does nothing in {settings.recipe or 'exact groups'}, as no reply is sampled. {advice}"
            )
            if settings.recipe:  # A user's own file may keep it for the runs in which it does sample.
                raise SetupError(f"{fault} The recipe sampled/quickstart does both.")
            data.notes.append(fault)


def _check_options_kept(settings: Settings, data: Data) -> None:
    """A table keeps the options of a student's question. If it is worded anew, it may be another question."""
    table, taught = settings.table, spec_of(read_card(settings.train.model)).questions.values()
    asked = [alike[0].question for alike in by_question(typed(data.pooled("train"))).values()]
    if table and (table.options or table.options_file or table.keep or table.rename):
        return
    for old, new in product(taught, asked):
        if old.type == new.type == "choice" and old not in asked and new.options().keys() < old.options().keys():
            lost = listing(option for option in old.options() if option not in new.options())
            change = f"the student could answer {lost} to {as_text(old.instructions)!r}, which these rows do not offer"
            if table and table.state:
                raise SetupError(f"{change}. Ask in the same words, or list all the options to keep with --options.")
            return data.notes.append(f"Warning: {change}. To keep it, import them with all the --options.")


def _checked_data(settings: Settings) -> Data:
    anchor, data = settings.anchor, read_data(settings)
    needing_labels = data.pooled("answers") + (data.pooled("development") if anchor and not anchor.judge else [])
    data.require(typed(needing_labels), _has_label, "a problem for the warm-up or the anchor needs a label")
    if not data.pooled("train"):
        return data
    if anchor and len(data.pooled("development")) < 2:
        raise ProblemError(f"{anchor.problems}: the anchor needs more than one problem, and dozens to see much")
    for name, task in data.tasks.items():
        _check_task(name, settings, data)
        data.notes.extend(_unlike(task.train, task.held_out + task.development))
    taught = data.pooled("train", "answers", "pairs")
    _check_apart(taught, data.pooled("held_out"), "held-out", data)
    # The held-out set may not even pick the best model, so it is kept apart from the development set too.
    _check_apart(taught + data.pooled("held_out"), data.pooled("development"), "development", data)
    return data


def _check_apart(items: list[Item], kept: list[Item], name: str, data: Data) -> None:
    if found := overlaps(items, kept):
        where = [data.places[id(items[number])] for number, _, _ in found]
        lines = [str(line) for path, line in where if path == where[0][0]]
        raise ProblemError(
            f"{where[0][0]}, line {listing(lines, 50)}: a {name} problem has the same {found[0][2]}, so its score "
            "would mean nothing. `grpo problems decontaminate` removes such lines."
        )


def _check_task(name: str, settings: Settings, data: Data) -> None:
    task, table, objective = data.tasks[name], _table(name), settings.objective_of(settings.all_tasks[name])
    reward, scored = settings.all_tasks[name].reward, task.held_out + task.development
    kind = f"{table}problems.train has {'typed problems' if task.typed else 'plain rows'}"
    data.require(scored + task.answers, lambda item: isinstance(item, Problem) == task.typed, kind)
    data.require(task.pairs, _is_pair, 'a pair needs "chosen" and "rejected"')
    if task.pairs and objective != "dpo":
        raise SetupError(f'{table}problems.pairs is for train.objective = "dpo"')
    if not settings.judge and reward.reviews:
        raise SetupError(f"judge.spec must be set (--judge), as {table}reward asks a judge about replies")
    parts: list[VerifierSettings | Check] = [*reward.verifiers, *reward.checks]
    for part in parts:
        if part.gate and "weight" in part.model_fields_set:
            data.notes.append(f"Warning: {part.name} is a gate, which is never paid, so its weight does nothing.")
    (_check_typed if task.typed else _check_plain)(name, settings, data)
    is_rewarded = objective != "sft" and not task.pairs
    task.verifiers.check_references(task.train + scored if is_rewarded else scored, data.place)


def _check_typed(name: str, settings: Settings, data: Data) -> None:
    task, table, given = data.tasks[name], _table(name), settings.all_tasks[name]
    reward, objective = given.reward, settings.objective_of(given)
    if reward.shares and not any(reward.shares_of(problem.question) for problem in typed(task.train)):
        options = listing(typed(task.train)[0].question.options())
        raise SetupError(f"{table}reward.shares must name each option of a question, and no other: {options}")
    if not settings.judge and reward.imitates_judge and objective != "sft" and not task.pairs:
        raise SetupError(f'judge.spec must be set; or to learn from the labels, {table}reward.teacher = "labels"')
    if task.tools or given.problems.system or reward.accuracy or reward.rubric or settings.free_text:
        only = "problems.tools, problems.system, reward.accuracy, reward.rubric and [free_text]"
        raise SetupError(f"{table}{only} are for plain rows only")
    if objective == "sft" or (reward.teacher == "labels" and not task.pairs):
        advice = 'Label it, or give a judge (--judge) and reward.teacher = "both".'
        data.require(task.train, _has_label, f"this problem has no label to learn from. {advice}")


def _check_plain(name: str, settings: Settings, data: Data) -> None:
    task, table, given = data.tasks[name], _table(name), settings.all_tasks[name]
    reward, objective = given.reward, settings.objective_of(given)
    rows, is_plain = task.train + task.held_out + task.development, f"{given.problems.train} has plain rows"
    if objective == "exact":
        raise SetupError(f'exact groups need typed problems, and {is_plain}. Set train.objective = "grpo".')
    if settings.exact:
        raise SetupError(f"[exact] needs typed problems, and {is_plain}")
    is_labelled = settings.free_text and settings.free_text.label
    if task.development and not is_labelled and (not reward.truth or (settings.anchor and settings.anchor.judge)):
        raise SetupError(f"for plain rows the anchor is the verifier {table}reward.accuracy, and no judge")
    for part in sorted(reward.model_fields_set.intersection(PARTS)):
        if getattr(reward, part) and part != "comparison" and not (part == "exploration" and task.tools):
            raise SetupError(f"{table}reward.{part} is for typed problems, and {is_plain}")
    check_judged_columns(name, settings, data)
    if settings.free_text:
        _check_free_text(settings, settings.free_text, task)
        if "\\n" in (given.problems.prompt or ""):
            data.notes.append(r"Warning: the prompt has \n as two characters. For a line break, write $'\n' in bash.")
    if task.tools:
        advice = "with tools, a prompt must be messages. Set problems.system or problems.prompt to make it so."
        data.require(rows, lambda row: isinstance(row.prompt, list), advice)
    demonstrated = task.answers + (task.train if objective == "sft" else [])
    data.require(demonstrated, lambda row: row.columns.get("completion"), 'a demonstration needs a "completion"')
    if objective == "dpo" and not task.pairs and reference_in(task.train[0], "chosen"):
        data.require(task.train, _is_pair, 'a pair needs "chosen" and "rejected"')
    elif objective != "sft" and not task.pairs:
        data.require(rows, lambda row: row.prompt, 'a pair with no "prompt" is for the objective dpo')
        if not reward.plain_weight:
            raise SetupError(f"nothing is rewarded: give {table}reward.verifiers or reward.checks for the plain rows")


def check_judged_columns(name: str, settings: Settings, data: Data) -> None:
    """The columns that are named are there, each rubric can be read, and the prompt does not give the label away."""
    task, given = data.tasks[name], settings.all_tasks[name]
    rows = plain(task.train + task.held_out + task.development)
    named = settings.free_text.model_dump(include={"reference", "label", "family"}) if settings.free_text else {}
    for flag, column in (named | {"rubric": given.reward.rubric}).items():
        if column and all(reference_in(row, column) is None for row in rows):
            fault = f"--{flag}: no row of {given.problems.train} has a value in {column!r}"
            raise SetupError(f"{fault}. The columns: {listing(rows[0].columns)}")
    if named.get("label") and folded(named["label"]) in map(folded, placeholders(given.problems.prompt or "")):
        raise SetupError(f"the prompt shows {{{named['label']}}}, which is the label. Take it out of the prompt.")
    for row in rows if given.reward.rubric else ():
        try:
            check_rubric(reference_in(row, given.reward.rubric))
        except ValueError as error:
            raise ProblemError(f"{data.place(row)}: {error}") from error


def _check_free_text(settings: Settings, free_text: FreeTextSettings, task: TaskData) -> None:
    if not settings.reward.judged_weights:
        raise SetupError("say what the judge should pay for, with --check QUESTION, --compare QUESTION or --rubric COL")
    if settings.train.objective == "sft":
        raise SetupError('[free_text] warms up by itself, so train.objective cannot be "sft"')
    label, reward = free_text.label, settings.reward
    if not label or label == free_text.reference:
        return
    readers = ["the rubric"] if folded(reward.rubric or "") == folded(label) else []
    for entry, loaded in task.verifiers.entries:
        column = next((name for name in entry.columns if reference_in(task.train[0], name) is not None), "")
        trains_on_it = (entry.weight or entry.gate) and (entry.column or loaded.needs_reference)
        if trains_on_it and folded(column) == folded(label):
            readers.append(f"the verifier {entry.name}")
    if readers:
        raise SetupError(f"{readers[0]} reads the label {label!r}. To train on that, name it as the --reference too.")


def _table(task: str) -> str:
    return f"tasks.{task}." if task else ""


def _has_label(problem: Problem) -> bool:
    return problem.label is not None


def _is_pair(item: Item) -> bool:
    return isinstance(item, PlainRow) and all(item.columns.get(side) for side in ("chosen", "rejected"))


def _unlike(train: list[Item], held_out: list[Item]) -> list[str]:
    """Tables that are imported one by one can end up with other levels or spellings for the same question."""

    def offered(problem: Problem) -> set[str]:
        question = problem.question
        return {as_text(question.criteria)} if question.type == "score" else set(question.options())

    trained: dict[str, set[str]] = {}
    for problem, *_ in by_question(typed(train)).values():
        trained.setdefault(as_text(problem.question.instructions), set()).update(offered(problem))
    unseen, asked = set[str](), {as_text(problem.question.instructions) for problem in typed(held_out)}
    if len(trained) == 1 and asked and not asked & trained.keys():
        return [f"Warning: training asks only {min(trained)!r}, and no held-out problem does."]
    for problem, *_ in by_question(typed(held_out)).values():
        unseen |= offered(problem) - trained.get(as_text(problem.question.instructions), offered(problem))
    warning = "Warning: a held-out question offers {}, and never does in training. Import both with the same --options."
    return [warning.format(listing(sorted(unseen), 5))] if unseen else []
