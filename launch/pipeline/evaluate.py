"""Scoring any model on a frozen set."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from evaluation import result
from evaluation.exam import ChatEndpoint, Examinee, TypedEndpoint, take_exam
from grpo.errors import SetupError
from judge.meter import Meter
from judge.remote.transport import key_variables
from judge.settings import JudgeSettings
from judge.types import finish
from launch.pipeline.report import write_wrong
from launch.pipeline.start import fitted_to_table, tell
from launch.prepare.checks import check_judged_columns, stored_data
from launch.prepare.costs import addresses_of
from launch.prepare.data import UNKNOWN_LINEAGE, Data, data_to_score, without_trained
from launch.settings import is_recipe
from launch.settings.load import FREE_TEXT, Overrides, load_settings, parsed, settings_from_flags
from launch.settings.schema import Settings
from launch.student import open_judge
from launch.student.card import MARKING, read_card, trained_folder, writing_of
from launch.student.lineage import Lineage, read_lineage, with_unseen
from problems.io.files import distinct, repeats
from problems.io.table import read_items
from problems.plain import typed
from problems.record import Problem, ProblemError

MAX_TOKENS = 96
ENDPOINTS = "chat:", "systemone:", "local:"
ALL_THE_SAME = "To score them all the same, pass --include-trained."


def evaluate(
    model: str | Path,
    problems: str | Path,
    overrides: Overrides = (),
    *,
    url: str | None = None,
    judge: str | None = None,
    judge_url: str | None = None,
    cache: str | Path | None = None,
    samples: int = 0,
    max_tokens: int | None = None,
    fields: Sequence[str] | None = None,
    wrong: str | Path | None = None,
    include_trained: bool = False,
) -> dict[str, Any]:
    """`problems` is typed problems, a table of prompts, a recipe or a settings file. Returns what --out holds."""
    model, path = str(model).removeprefix("student:"), Path(problems)
    if wrong and (Path(wrong).suffix.lower() != ".csv" or Path(wrong).exists()):
        raise SetupError(f"--wrong {wrong}: give a new name that ends in .csv")
    if not set(fields or ()) <= {"confidence", "reason"} or samples < 0 or (max_tokens or 1) < 1:
        raise SetupError('fields is a list of "confidence" and "reason", and samples and max_tokens are counts')
    if path.suffix == ".toml" or is_recipe(str(problems)):
        if url or judge or judge_url or cache or samples or fields or max_tokens or include_trained:
            raise SetupError("with a recipe or settings file, only --set, --out, --wrong and --json apply")
        settings = load_settings(path, parsed(overrides) | {"train.model": str(trained_folder(model) or model)})
        return _as_a_run_would(model, settings, stored_data(settings), wrong)
    if not judge and (judge_url or cache):
        raise SetupError("--judge-url and --cache go with --judge")
    if writing_of(read_card(model)) or any(map(FREE_TEXT.match, parsed(overrides))):
        if url or samples or fields or wrong or model.startswith(ENDPOINTS):
            raise SetupError("free text is scored on a local model, and without --url, --samples, --fields or --wrong")
        flags: dict[str, Any] = {"judge.spec": judge, "judge.url": judge_url, "judge.cache": cache}
        flags["train.max_completion_length"] = max_tokens
        given = {key: value for key, value in flags.items() if value} | parsed(overrides)
        return _on_a_table(model, path, given, include_trained)
    is_endpoint = model.startswith(ENDPOINTS)
    if url and not is_endpoint:
        raise SetupError("--url is for chat:MODEL or systemone:MODEL. The judge's address is --judge-url.")
    if (samples or fields) and is_endpoint and not model.startswith("chat:"):
        raise SetupError(f"{model} writes no text, so --samples and --fields do not apply")
    if overrides and not judge and not is_endpoint:
        tell("Warning: with a file of problems, --set is only for --judge or an endpoint, so it does nothing here.")
    lineage = read_lineage(model)
    left_out = Lineage() if include_trained else lineage
    asked = _read(path, bool(judge), left_out)
    judge_flags, endpoint_flags = {"spec": judge, "url": judge_url, "cache": cache}, {"spec": model, "url": url}
    judge_settings = settings_from_flags(JudgeSettings, judge_flags, overrides) if judge else None
    endpoint = settings_from_flags(JudgeSettings, endpoint_flags, overrides) if is_endpoint else None
    key_variables(addresses_of(judge_settings, endpoint))  # It refuses to send one key to two hosts.

    both, max_tokens = Meter(), max_tokens or MAX_TOKENS
    meter, judge_meter = Meter(part_of=both), Meter(part_of=both)
    teacher = open_judge(judge_settings, judge_meter) if judge_settings else None
    examinee: Examinee
    if endpoint and model.startswith("chat:"):
        examinee = ChatEndpoint(endpoint, meter, fields or (), max_tokens)
    elif endpoint:
        examinee = TypedEndpoint(endpoint, meter)
    else:
        from launch.student.model import Student

        examinee = Student(model, fields, max_tokens)
    outcomes, speed = finish(take_exam(examinee, model, asked, teacher, samples))
    outcomes = with_unseen(outcomes, asked, lineage)
    if wrong:
        write_wrong(Path(wrong), outcomes, asked)
    how = result.scoring_settings(examinee.prompt_format, max_tokens, teacher.name if teacher else None)
    rest = {"usage": asdict(meter.total()), "judge_usage": asdict(judge_meter.total())}
    return _as_stored(speed | rest | result.stored(model, asked, outcomes, how), left_out)


def _as_stored(found: dict[str, Any], lineage: Lineage) -> dict[str, Any]:
    """With lists for tuples, as a file gives it back, and a warning if what the model was trained on is unknown."""
    warnings = [] if lineage.known else [f"{UNKNOWN_LINEAGE.format('of these')}."]
    return json.loads(json.dumps(found)) | {"warnings": warnings}


def _read(path: Path, has_judge: bool, left_out: Lineage) -> list[Problem]:
    numbered, notes = read_items(path), list[str]()
    repeats(path, numbered)
    problems = typed(distinct(item for _, item in numbered))
    if not problems:
        raise SetupError(f"{path} has plain rows. Give --prompt, or the settings file that names their verifiers.")
    if not has_judge and all(problem.label is None for problem in problems):
        raise SetupError(f"{path} has no labels, so give a --judge to measure agreement with")
    try:
        kept = without_trained(problems, left_out, "given", notes)
    except ProblemError as error:
        raise ProblemError(f"{error}. {ALL_THE_SAME}") from None
    tell(*notes, *[ALL_THE_SAME] * (len(kept) < len(problems)))
    return kept


def _on_a_table(model: str, table: Path, given: dict[str, Any], include_trained: bool) -> dict[str, Any]:
    """A student is asked and marked as in its training, but for what is `given`."""
    card = read_card(model) or {}
    given = {key if key.count(".") else f"judge.{key}": value for key, value in given.items()}
    known = {"train.model": str(trained_folder(model) or model), "free_text.warm_up": False}
    known |= {f"train.{key}": card[key] for key in ("chat_template_kwargs", "load_in_4bit") if key in card}
    if writing := writing_of(card):
        if writing.uses_tools:
            raise SetupError(f"{model} calls tools. Give the settings file that names them, in place of {table}.")
        known |= {"problems.prompt": writing.prompt, "problems.system": writing.system}
        known |= {"train.max_completion_length": writing.max_tokens}
        marking = [(name, key) for name, keys in MARKING.items() for key in keys & writing.marking.get(name, {}).keys()]
        known |= {f"{name}.{key}": writing.marking[name][key] for name, key in marking}
    settings = load_settings(table, known | given)
    data = data_to_score(settings, table, include_trained)
    # The columns of its training need not all be in this table, unless a judge is to read them.
    optional = ["free_text.label"] if settings.judge else ["free_text.label", "free_text.reference", "reward.rubric"]
    check_judged_columns("", load_settings(table, known | dict.fromkeys(optional) | given), data)
    return _as_a_run_would(model, settings, data)


def _as_a_run_would(model: str, settings: Settings, data: Data, wrong: str | Path | None = None) -> dict[str, Any]:
    settings, _, _ = fitted_to_table(settings, data)  # For the length of its replies
    tell(*data.notes)
    from launch.pipeline.heldout import Exam
    from launch.pipeline.resources import opened

    with opened(settings, data) as run:
        policy = run.load_policy()  # First, as a model that cannot load should cost no judging.
        found = Exam(run).take(policy, model)
    if wrong:
        write_wrong(Path(wrong), result.outcomes_of(found), typed(data.pooled("held_out")))
    return _as_stored(found, data.lineage)
