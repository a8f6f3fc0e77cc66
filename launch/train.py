"""`grpo train`: warm up, evaluate, train, evaluate again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import transformers

from evaluation import result as results
from evaluation.heldout import Outcome, change, judge_summary, set_hash
from evaluation.summary import closing_summary, verdict
from grpo.errors import RewardError
from grpo.files import read_json, write_json
from grpo.health import PATIENCE, of_task
from grpo.metrics import peak_memory
from grpo.policy import Policy
from grpo.processes import Processes
from grpo.text import Text
from grpo.trainer import Trainer
from judge.meter import Meter
from judge.specs import open_judge
from judge.types import JudgeUnusable
from launch.anchor import Anchor
from launch.course import Course, Exam, typed_fields
from launch.data import Data, typed
from launch.judging import wait
from launch.lengths import check_lengths
from launch.rehearse import scoring
from launch.report import write_report
from launch.settings import Settings
from launch.tables import leaves
from launch.trained import write_card
from launch.trust import admit
from problems import code
from problems.parse import FAILURES
from problems.prompt import PROMPT_VERSION
from problems.review import REVIEW_VERSION

EVAL_VERSION = 1
ORDER = ("task", "count", "kinds", "model", "seed")  # What of [generate] makes a run the run it is
CLOSING_PATIENCE = 10.0  # Seconds for which requests in flight may still reach the cache


def train(settings: Settings, data: Data) -> None:
    transformers.logging.disable_progress_bar()
    config, held_out = settings.train, data.pooled("held_out")
    folder, processes = Path(config.output_dir), Processes(config)
    for note in [*data.notes, *check_lengths(settings, data)]:
        processes.say(note)
    meter, judge = Meter(folder / "spend.jsonl"), None
    if own := settings.judge:
        judge = open_judge(own.model_copy(update={"cache": own.cache or folder / "judge.jsonl"}), meter)
    try:
        courses = [Course(name, settings, data, judge) for name in data.tasks]
        taught = typed([item for course in courses if course.judged for item in course.data.train])
        admit(settings.judge, judge, taught)
        anchor = Anchor(settings, settings.anchor, courses, meter) if settings.anchor else None
        trainer = build_trainer(settings, courses, meter, anchor)
        exam = Exam(courses, processes)
        trust = processes.on_main(lambda: admit(settings.judge, judge, taught))  # Now its version is known too.
        if trust and trust["status"] != "certified":
            processes.say(f"Warning: {trust['words']}, so its reward may not follow the truth.")

        def score(name: str, policy: Policy) -> list[Outcome]:
            processes.say(f"Scoring the held-out problems, {name} training.")
            outcomes = exam.take(policy)
            stored = results.stored(f"seed {config.seed}, {name} training", held_out, outcomes, scoring(courses))
            processes.on_main(lambda: write_json(folder / f"eval-{name}.json", stored))
            return outcomes

        trainer.warm_up()
        if trainer.state.global_step == 0:
            before = score("before", trainer.policy)
        else:
            before = results.outcomes_of(read_json(folder / "eval-before.json", results.VERSION))
        if stop := _train(trainer, anchor):
            best = replace(config, model=str(folder / "best"))
            after = score("after", Policy.load(best, Text(best), processes))
        else:
            processes.on_main(lambda: write_card(folder / "model", config, typed_fields(courses)))
            after = score("after", trainer.policy)
    finally:
        if judge:
            wait(judge.close(CLOSING_PATIENCE if judge.remote else 0))

    result, warnings = change(before, after), list(trainer.state.warnings.values())
    unscored = Counter(name for own in after for name, passed in own.checks.items() if passed is None)
    warnings += [f"{name} could not check {count} of the held-out replies." for name, count in unscored.items()]
    models = list(dict.fromkeys(model for own in processes.gather(judge.models if judge else []) for model in own))
    if len(models) > 1:
        warnings.append(f"the judge's version changed during the run: {', '.join(models)}.")
    said = verdict(result) if "mock" not in models else "No verdict: a mock judge's answers are arbitrary."
    notes = [trust["words"]] if trust else []
    if anchor and not stop:
        notes.append(f"the anchor's last look was {anchor.record['looks'][-1]['state']}")
    asked = [own for course in courses if course.judged for own in after if own.id.rpartition("/")[0] == course.name]
    about_judge = {"name": judge and judge.name, "models": models, "usage": asdict(meter.total()), "certificate": trust}
    result = {
        "version": EVAL_VERSION,
        "verdict": " ".join(filter(None, (stop, said, f"Note that {', and '.join(notes)}." if notes else None))),
        **result,
        "judge": judge_summary(asked) | about_judge,
        "set": set_hash(held_out),
        "warnings": warnings,
        "peak_memory": peak_memory(),
    }
    processes.on_main(lambda: write_json(folder / "eval.json", result))
    if processes.is_main:
        print(closing_summary(result, before, after))
        if meter.total().requests:
            print(f"The judge: {meter.total()}.")
        print(f"The model is in {folder / 'model'}, and the report is {write_report(folder)}.")


def build_trainer(settings: Settings, courses: Sequence[Course], meter: Meter, anchor: Anchor | None = None) -> Trainer:
    rewards = {course.name: course.reward.model_dump(mode="json", exclude_defaults=True) for course in courses}
    for _, holder, place in leaves(rewards):
        if file := code.file_of(holder[place]):  # The folder may move, or be named from elsewhere.
            holder[place] = code.moved(holder[place], file.name)
    identity = {
        "problems.eval": set_hash([item for course in courses for item in course.data.held_out]),
        "judge": courses[0].judge and courses[0].judge.name,
        "generate": settings.generate and settings.generate.model_dump(mode="json", include=set(ORDER)),
        "anchor": anchor and anchor.identity,
        "reward": rewards,
        "prompt_versions": [PROMPT_VERSION, REVIEW_VERSION],
    }

    def on_step(trainer: Trainer, metrics: dict[str, Any]) -> str | None:
        if (usage := meter.total()).requests:
            metrics |= {f"judge/{name}": value for name, value in asdict(usage).items() if name != "seconds"}
            metrics["judge/mean_latency"] = usage.seconds / usage.requests
        for course in courses:
            _watch_malformed(trainer, course.name)
        return anchor.on_step(trainer, metrics) if anchor else None

    # extra_body may hold a secret of the user's, so only its hash, which is in the judge's name, is recorded.
    recorded = settings.model_dump(
        mode="json", exclude={"train": True, "judge": {"extra_body"}, "generate": {"extra_body"}}
    )
    hooks: dict[str, Any] = {"on_step": on_step, "metadata": recorded | {"identity": identity}}
    hooks["sft_dataset"] = [row for course in courses for row in course.warm_up_rows()]
    tasks = [course.task() for course in courses]
    if settings.tasks:
        return Trainer(settings.train, tasks=tasks, **hooks)
    (only,) = tasks
    config = replace(settings.train, **only.settings)
    return Trainer(config, only.train_dataset, only.reward_funcs, gates=only.gates, tools=only.tools, **hooks)


def _watch_malformed(trainer: Trainer, task: str) -> None:
    recent = [of_task(step, task) for step in trainer.state.log_history[-PATIENCE:]]
    # Waiting is of no use if the run is about to end.
    if len(recent) == min(PATIENCE, trainer.state.max_steps) and all(step.get("malformed") == 1 for step in recent):
        usual = max(FAILURES, key=lambda failure: recent[-1][f"malformed/{failure}"])
        where = f"at step {trainer.state.global_step}" + (f", in the task {task}" if task else "")
        trainer.state.warnings.setdefault(
            f"{task} malformed".strip(),
            f"{where}, every reply is malformed (mostly {usual}), so there is no good one to learn "
            "from. Raise train.sft_steps or train.max_completion_length, or lower train.learning_rate.",
        )


def _train(trainer: Trainer, anchor: Anchor | None) -> str | None:
    """Returns why the anchor stopped the run, if it did. The best model is then the run's model."""
    if anchor:
        anchor.start(trainer)
    failure: BaseException | None = None
    try:
        if not (anchor and anchor.record["stop"] and trainer.state.global_step >= anchor.record["looks"][-1]["step"]):
            trainer.train()
    except RewardError as error:
        if not isinstance(failure := error.__cause__, JudgeUnusable):
            raise
    if failure := failure or (anchor.failure if anchor else None):
        step = trainer.state.global_step
        saved = f"\nThe run is saved at step {step}. Once that is mended, run it again to resume." if step else ""
        raise JudgeUnusable(f"{failure}{saved}") from failure
    return anchor.conclude() if anchor else None
