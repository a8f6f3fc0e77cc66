"""A whole run: warm up, examine, train, examine again, and give a verdict."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from evaluation import result as results
from evaluation.outcomes import set_hash
from evaluation.render.summary import correction_summary
from grpo.api import Trainer
from grpo.errors import RewardError
from grpo.model.policy import Policy
from grpo.run.checkpoint import checkpoints
from grpo.run.files import read_json, write_json
from grpo.run.folder import has_begun
from grpo.run.metrics import PATIENCE, of_task
from judge.types import JudgeDown, JudgeUnusable
from launch.pipeline import conclusion
from launch.pipeline.anchor import Anchor
from launch.pipeline.best import BestModel
from launch.pipeline.conclusion import calibrate
from launch.pipeline.correction import correct_teacher
from launch.pipeline.heldout import Exam
from launch.pipeline.report import HELD_OUT, WRONG, check_folder, write_report, write_wrong
from launch.pipeline.resources import Resources, opened
from launch.prepare.data import Data
from launch.prepare.trust import check_certificate
from launch.settings.load import leaves
from launch.settings.schema import Settings
from launch.student.lineage import write_lineage
from problems.io import code
from problems.io.files import write_problems
from problems.parse import FAILURES
from problems.plain import typed
from problems.record import Problem
from problems.rewards.review import REVIEW_VERSION

FINISHED = ("eval.json", "eval-after.json", "model")
ORDER = {"task", "count", "kinds", "question", "model", "seed"}  # What of [generate] makes a run the run it is


Watcher = Anchor | BestModel | None  # What looks at the development set as the run goes


def train_and_examine(settings: Settings, data: Data, accounts: Path) -> dict[str, Any]:
    """The judge's answers and the spending are kept in the folder `accounts`, which a run's stages share."""
    folder = Path(settings.train.output_dir)
    with opened(settings, data, accounts) as run:
        processes, (taught, anchor) = run.processes, guards(settings, run)
        watcher = anchor or (BestModel(run) if data.pooled("development") else None)
        trainer = build_trainer(settings, run, watcher)
        processes.on_main(lambda: write_lineage(folder, run.lineage))
        if settings.table:
            processes.on_main(lambda: _write_held_out(folder / HELD_OUT, settings, data))
        exam = Exam(run.tasks, processes)
        if anchor:
            anchor.check_independent()
        trust = processes.on_main(
            lambda: check_certificate(settings.judge, run.judge, taught)
        )  # Now its version is known too.
        if trust and trust["status"] != "certified":
            processes.say(f"Warning: {trust['words']}, so its reward may not follow the truth.")

        corrections = [report for task in run.typed_tasks for report in correct_teacher(task, processes)]
        for report in corrections:
            processes.say(correction_summary(report))

        def keep(when: str, found: dict[str, Any]) -> dict[str, Any]:
            processes.on_main(lambda: write_json(folder / f"eval-{when}.json", found))
            return found

        def score(when: str, policy: Policy) -> dict[str, Any]:
            processes.say(f"Scoring the held-out problems, {when} training.")
            return keep(when, exam.take(policy, f"seed {run.config.seed}, {when} training"))

        trainer.warm_up()
        resumed = trainer.state.global_step > 0
        had_finished = resumed and all(processes.gather(all((folder / name).exists() for name in FINISHED)))
        before = read_json(folder / "eval-before.json", results.VERSION) if resumed else score("before", trainer.policy)
        stop = _train(trainer, watcher)
        processes.on_main(lambda: check_folder(folder))  # Hours may have passed.
        if not had_finished:
            processes.on_main(lambda: run.describe(folder / "model"))
        policy = run.load_policy(folder / "model") if stop else trainer.policy
        # Replies are kept once they are made, for a tool may answer otherwise by now. Marks are not: a verifier may
        # have been edited since, or may read something that has.
        after = read_json(folder / "eval-after.json", results.VERSION) if had_finished else score("after", policy)
        remarked = exam.mark_again(before, processes)
        before = keep("before", remarked) if remarked else before
        if remarked and had_finished:
            after = keep("after", exam.mark_again(after, processes) or after)
        if (probabilities := calibrate(run, policy)) and not had_finished:
            processes.on_main(lambda: run.describe(folder / "model", probabilities["temperature"]))
        result = conclusion.conclude(run, before, after, _warnings(trainer, folder))
        result["probabilities"], held_out = probabilities, typed(data.pooled("held_out"))
        processes.on_main(lambda: write_wrong(folder / WRONG, results.outcomes_of(after), held_out))

    notes = [trust["words"]] if trust else []
    if edited := read_json(folder / "config.json", 1)["edited"] if processes.is_main else []:
        notes.append(f"the code of {', '.join(edited)} was edited during the run")
    if not remarked and before.get("code") != after.get("code"):
        result["verdict"] = conclusion.UNLIKE
    if anchor and not stop:
        notes.append(f"the anchor's last look was {anchor.record['looks'][-1]['state']}")
    result["judge"] |= {"certificate": trust, "corrections": corrections}
    caveat = f"Note that {', and '.join(notes)}." if notes else None
    result["verdict"] = " ".join(filter(None, (stop, result["verdict"], caveat)))
    processes.on_main(lambda: write_json(folder / "eval.json", result))
    processes.on_main(lambda: write_report(folder))
    return read_json(folder / "eval.json", conclusion.VERSION) if processes.is_main else result


def _write_held_out(path: Path, settings: Settings, data: Data) -> None:
    """Once training has begun, these problems cannot change."""
    sources = [source.resolve() for source in (settings.problems.train, settings.problems.eval) if source]
    if not path.exists() or not (has_begun(path.parent) or path.resolve() in sources):
        write_problems(path, data.pooled("held_out"), overwrite=True)


def _warnings(trainer: Trainer, folder: Path) -> list[str]:
    """Those of training. Once the checkpoints are gone, only the last verdict has them."""
    if checkpoints(folder) or not (folder / "eval.json").is_file():
        return list(trainer.state.warnings.values())
    return [own for own in read_json(folder / "eval.json", conclusion.VERSION)["warnings"] if own.startswith("at step")]


def guards(settings: Settings, run: Resources) -> tuple[list[Problem], Anchor | None]:
    """The problems that the judge teaches, once it has been admitted for them; and the anchor."""
    taught = typed([item for task in run.tasks if task.judged for item in task.data.train])
    check_certificate(settings.judge, run.judge, taught)
    return taught, Anchor(settings.anchor, settings.judge, run) if settings.anchor else None


def build_trainer(
    settings: Settings, run: Resources, watcher: Watcher = None, kind: type[Trainer] = Trainer
) -> Trainer:
    def on_step(trainer: Trainer, metrics: dict[str, Any]) -> str | None:
        usage = run.meter.total()
        if usage.requests:
            metrics |= {f"judge/{name}": value for name, value in asdict(usage).items() if name != "seconds"}
            metrics["judge/mean_latency"] = usage.seconds / usage.requests
        for task in run.tasks:
            _watch_malformed(trainer, task.name)
        return watcher.on_step(trainer, metrics) if watcher else None

    anchor = watcher if isinstance(watcher, Anchor) else None
    hooks: dict[str, Any] = {"on_step": on_step, "metadata": _metadata(settings, run, anchor)}
    hooks["sft_dataset"] = [row for task in run.tasks for row in task.warm_up_rows()]
    tasks = [task.for_trainer() for task in run.tasks]
    if settings.tasks:
        return kind(run.config, tasks=tasks, **hooks)
    (only,) = tasks
    config = replace(run.config, **only.settings)
    return kind(config, only.train_dataset, only.reward_funcs, gates=only.gates, tools=only.tools, **hooks)


def _metadata(settings: Settings, run: Resources, anchor: Anchor | None) -> dict[str, Any]:
    """What config.json holds besides [train]."""
    rewards = {task.name: task.reward.model_dump(mode="json", exclude_defaults=True) for task in run.tasks}
    for _, holder, place in leaves(rewards):
        if file := code.file_of(holder[place]):  # The folder may move, or be named from elsewhere.
            holder[place] = code.moved(holder[place], file.name)
    identity = {
        "problems.eval": set_hash([item for task in run.tasks for item in task.data.held_out]),
        "judge": run.judge and run.judge.name,
        "generate": settings.generate and settings.generate.model_dump(mode="json", include=ORDER, exclude_none=True),
        "anchor": anchor and anchor.identity,
        "reward": rewards,
        "prompt_versions": [run.wording.version if run.wording else 1, REVIEW_VERSION],
    }
    # extra_body may hold a secret of the user's, so only its hash, which is in the judge's name, is recorded.
    left_out: dict[str, Any] = {"train": True, "judge": {"extra_body"}, "generate": {"extra_body"}}
    own: dict[str, Any] = {"recipe": settings.recipe, "split": run.lineage.split, "identity": identity}
    asked = Counter(item.question.model_dump_json() for task in run.tasks for item in typed(task.data.train))
    own["asked_once"] = [
        name for name, question in run.duty.questions.items() if asked[question.model_dump_json()] == 1
    ]
    own["code"] = {name: fingerprint for task in run.tasks for name, fingerprint in task.code.items()}
    return settings.model_dump(mode="json", exclude=left_out) | own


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


def _train(trainer: Trainer, watcher: Watcher) -> str | None:
    """If the best model is the run's model in place of the last, returns why."""
    if watcher:
        watcher.start(trainer)
    try:
        if not (watcher and watcher.has_stopped(trainer.state.global_step)):
            trainer.train()
        failure: BaseException | None = watcher.failure if watcher else None
    except RewardError as error:
        failure = error.__cause__
        if not isinstance(failure, JudgeUnusable) or isinstance(failure, JudgeDown):
            raise
    if failure:
        step = trainer.state.global_step
        saved = f"\nThe run is saved at step {step}. Once that is mended, run it again to resume." if step else ""
        raise JudgeUnusable(f"{failure}{saved}") from failure
    return watcher.conclude() if watcher else None
