"""A whole run: warm up, examine, train, examine again, and give a verdict."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any

from evaluation.outcomes import set_hash
from evaluation.render.summary import correction_summary
from evaluation.result import outcomes_of
from grpo.api import Trainer
from grpo.errors import RewardError, SetupError
from grpo.model.policy import Policy
from grpo.records import State
from grpo.run.folder import RunFolder
from grpo.run.plan import Plan
from grpo.run.symptoms import PATIENCE, of_task
from judge.types import JudgeDown, JudgeUnusable
from launch.pipeline import free_text
from launch.pipeline.conclusion import UNLIKE, calibrate, conclude
from launch.pipeline.correction import correct_teacher
from launch.pipeline.development import Anchor, Watcher, watcher_for
from launch.pipeline.heldout import Exam
from launch.pipeline.report import check_folder, write_report, write_wrong
from launch.pipeline.resources import Resources, opened
from launch.prepare.data import UNKNOWN_LINEAGE, Data
from launch.prepare.plan import warm_up_source
from launch.prepare.stored import read_stored
from launch.settings.load import leaves
from launch.settings.schema import Settings
from launch.student.lineage import write_lineage
from problems.io import code
from problems.io.files import write_problems
from problems.parse import FAILURES
from problems.plain import typed

ORDER = {"task", "count", "kinds", "question", "model", "seed"}  # What of [generate] makes a run the run it is


def train_and_examine(settings: Settings, data: Data, accounts: RunFolder) -> dict[str, Any]:
    """The judge's answers and the spending are kept in the folder `accounts`, which a run's stages share."""
    with opened(settings, data, accounts) as run:
        folder, processes = run.folder, run.processes
        run.check_certificate()
        watcher = watcher_for(run)
        trainer = build_trainer(run, watcher)  # Only from here on is the folder known to be this run's.
        processes.on_main(lambda: _write_inputs(run))

        # All that the judge is asked ahead of training
        exam = Exam(run)
        trust = processes.on_main(run.check_certificate)  # Again, now that its version is known
        if trust and trust["status"] != "certified":
            processes.say(f"Warning: {trust['words']}, so its reward may not follow the truth.")
        corrections = [report for task in run.typed_tasks for report in correct_teacher(run, task)]
        for report in corrections:
            processes.say(correction_summary(report))
        if watcher:
            watcher.ask_truths()

        def keep(when: str, scores: dict[str, Any]) -> dict[str, Any]:
            processes.on_main(lambda: folder.write(f"eval-{when}", scores))
            return scores

        def score(when: str, policy: Policy) -> dict[str, Any]:
            processes.say(f"Scoring the held-out problems, {when} training.")
            return keep(when, exam.take(policy, f"seed {run.config.seed}, {when} training"))

        trainer.warm_up()
        resumed = trainer.state.global_step > 0
        before = read_stored(folder, "eval-before") if resumed else score("before", trainer.policy)
        why_not_last = _train(trainer, watcher)
        processes.on_main(lambda: check_folder(folder.path))  # Hours may have passed.
        step = watcher.record["best"] if watcher and why_not_last else trainer.state.global_step
        exam.lineage = lineage = run.lineage_at(trainer, step)
        processes.on_main(lambda: write_lineage(folder.path, lineage))
        had_finished = resumed and all(processes.gather(folder.is_examined and folder.has("eval-after")))

        # Replies are kept once they are made, for a tool may answer otherwise by now. Marks are not.
        if remarked := exam.mark_again(before):
            before = keep("before", remarked)
        if had_finished:  # Its model is left just as it is.
            after, probabilities = read_stored(folder, "eval-after"), read_stored(folder, "eval")["probabilities"]
            after = keep("after", exam.mark_again(after) or after) if remarked else after
        else:
            processes.on_main(lambda: run.describe(folder.model, lineage))
            policy = run.load_policy(folder.model) if why_not_last else trainer.policy
            after = score("after", policy)
            if probabilities := calibrate(run, policy):
                processes.on_main(lambda: run.describe(folder.model, lineage, probabilities["temperature"]))
        if not (had_finished and folder.wrong.exists()):  # The user may have been making notes in it.
            processes.on_main(lambda: write_wrong(folder.wrong, outcomes_of(after), typed(data.pooled("held_out"))))
        result = conclude(run, before, after, _warnings(trainer, folder)) | {"probabilities": probabilities}

    result["judge"] |= {"certificate": trust, "corrections": corrections}
    verdict = result["verdict"] if remarked or before.get("code") == after.get("code") else UNLIKE
    state, caveats = trainer.state, processes.on_main(lambda: _caveats(run, trust, watcher))
    if state.global_step < state.max_steps and not (watcher and watcher.record["stop"]):  # An anchor gives its reason.
        verdict += f"\nThe run stopped at step {state.global_step} of {state.max_steps}, as the model had collapsed."
    result["verdict"] = "\n".join(filter(None, (verdict, why_not_last, caveats)))
    processes.on_main(lambda: folder.write("eval", result))
    processes.on_main(lambda: write_report(folder.path))
    return processes.on_main(lambda: folder.read("eval"))


def try_and_warm_up(settings: Settings, data: Data) -> tuple[Settings, Data]:
    """For free text, all that comes before GRPO. Returns the settings and data to go on with."""
    folder, task = RunFolder(settings.train.output_dir), data.tasks[""]
    source = warm_up_source(settings, task)
    if source and folder.has_begun and not folder.warm_up_stage.has_begun:
        source = None  # It began with no warm-up. If that was not for want of rows, it will prove to be another run.
    with opened(settings, data, folder) as run:
        run.open_second_judge()  # A wrong name should fail now.
        is_due = run.processes.on_main(lambda: not folder.has_begun_a_stage)
        if is_due and run.judge and run.judge.name != "mock" and settings.free_text and settings.free_text.trial:
            Plan(**trainer_arguments(run, None)).check()  # A run that cannot start should cost no judging.
            found = free_text.try_judge(run, run.judge)
            run.processes.on_main(lambda: folder.write("trial", found))
        rows = free_text.demonstrations(run, source) if source else []
    task = replace(task, answers=[])  # They are for this warm-up, and not for the trainer's.
    if not rows:
        return settings, replace(data, tasks={"": task})
    run.processes.say(f"First, the warm-up on {source}, in {folder.warm_up_stage}.")
    places = data.places | {id(row): (folder.warm_up_stage.path, number) for number, row in enumerate(rows, 1)}
    stage = replace(data, tasks={"": replace(task, train=rows, development=[])}, places=places)
    train_and_examine(settings.warm_up_stage(), stage, folder)
    run.processes.say("Now GRPO.")
    return settings.after_warm_up(), replace(data, tasks={"": task}, warm_up=source)


def trainer_arguments(run: Resources, watcher: Watcher | None) -> dict[str, Any]:
    """Those that `Trainer` and the `Plan` of a dry run share."""
    config, tasks = run.config, [task.for_trainer() for task in run.tasks]
    if not run.settings.tasks:  # The settings of a run's only task are the run's.
        config, tasks = replace(config, **tasks[0].settings), [replace(tasks[0], settings={})]
    warm_up = [row for task in run.tasks for row in task.warm_up_rows()]
    return {"config": config, "tasks": tasks, "sft_dataset": warm_up, "metadata": _metadata(run, watcher)}


def build_trainer(run: Resources, watcher: Watcher | None = None) -> Trainer:
    def on_step(trainer: Trainer, metrics: dict[str, Any]) -> str | None:
        usage = run.meter.total()
        if usage.requests:
            metrics |= {f"judge/{name}": value for name, value in asdict(usage).items() if name != "seconds"}
            metrics["judge/mean_latency"] = usage.seconds / usage.requests
        for task in run.tasks:
            where = f"at step {trainer.state.global_step}" + (f", in the task {task.name}" if task.name else "")
            for symptom, message in _symptoms(trainer.state, task.name):
                trainer.state.warnings.setdefault(f"{task.name} {symptom}".strip(), f"{where}, {message}")
        try:
            return watcher.on_step(trainer, metrics) if watcher else None
        except SetupError as error:  # The trainer logs and saves this step before it passes that on.
            raise _resumable(error, trainer) from error

    return Trainer(**trainer_arguments(run, watcher), on_step=on_step)


def _metadata(run: Resources, watcher: Watcher | None) -> dict[str, Any]:
    """What config.json holds besides [train]."""
    settings = run.settings
    rewards = {task.name: task.reward.model_dump(mode="json", exclude_defaults=True) for task in run.tasks}
    for _, holder, place in leaves(rewards):
        if file := code.file_of(holder[place]):  # The folder may move, or be named from elsewhere.
            holder[place] = code.moved(holder[place], file.name)
    identity = {
        "problems.eval": set_hash(run.data.pooled("held_out")),
        "judge": run.judge and run.judge.name,
        "generate": settings.generate and settings.generate.model_dump(mode="json", include=ORDER, exclude_none=True),
        "anchor": watcher and watcher.identity,
        "reward": rewards,
        "prompt_versions": [run.prompt_version, 1],  # Stored runs have a second number, which must match.
        "max_words": settings.free_text and settings.free_text.max_words,
    }
    # extra_body may hold a secret of the user's, so only its hash, which is in the judge's name, is recorded.
    left_out: dict[str, Any] = {"train": True, "judge": {"extra_body"}, "generate": {"extra_body"}}
    left_out["free_text"] = {"second_judge": {"extra_body"}}
    rules = {"recipe": settings.recipe, "split": run.data.lineage.split, "bias_rule": run.bias_rule}
    rows = sorted(repr(item.record()) for item in run.data.pooled("train", "answers", "pairs"))
    rules["training_rows"] = sha256(repr(rows).encode()).hexdigest()[:12]  # Unlike the trainer's, one for all seeds
    return settings.model_dump(mode="json", exclude=left_out) | rules | {"identity": identity, "code": run.code}


def _write_inputs(run: Resources) -> None:
    """What the model is trained on, and a table's held-out problems, which cannot change once training has begun."""
    folder, files = run.folder, run.settings.problems
    write_lineage(folder.path, run.data.lineage)
    is_input = folder.held_out.resolve() in [path.resolve() for path in (files.train, files.eval) if path]
    if run.settings.table and not (folder.held_out.exists() and (folder.has_begun or is_input)):
        write_problems(folder.held_out, run.data.pooled("held_out"), overwrite=True)


def _train(trainer: Trainer, watcher: Watcher | None) -> str | None:
    """If the best model is the run's model in place of the last, returns why."""
    try:
        if not (watcher and watcher.start(trainer)):
            trainer.train()
    except RewardError as error:
        cause = error.__cause__
        if isinstance(cause, JudgeUnusable) and not isinstance(cause, JudgeDown):  # Such as a spent cap, or a wrong key
            raise _resumable(cause, trainer) from cause
        raise
    return watcher.conclude(trainer) if watcher else None


def _resumable(error: Exception, trainer: Trainer) -> JudgeUnusable:
    step = trainer.state.global_step
    saved = f"\nThe run is saved at step {step}. Once that is mended, run it again to resume." if step else ""
    return JudgeUnusable(f"{error}{saved}")


def _symptoms(state: State, task: str) -> Iterator[tuple[str, str]]:
    """Each has a name, under which a run warns of it once."""
    recent = [of_task(step, task) for step in state.log_history[-PATIENCE:]]
    # Waiting is of no use if the run is about to end.
    if len(recent) == min(PATIENCE, state.max_steps) and all(step.get("malformed") == 1 for step in recent):
        usual = max(FAILURES, key=lambda failure: recent[-1][f"malformed/{failure}"])
        fault = f"every reply is malformed (mostly {usual}), so there is no good one to learn from"
        advice = "Raise train.sft_steps or train.max_completion_length, or lower train.learning_rate."
        yield "malformed", f"{fault}. {advice}"
    if share := recent[-1].get("judge/failed"):
        yield (
            "judge failed",
            f"the judge failed on {share:.0%} of what it was asked. judge/failed has every step's share.",
        )


def _warnings(trainer: Trainer, folder: RunFolder) -> list[str]:
    """Those of training. Once the checkpoints are gone, only the last verdict has them."""
    if folder.latest_checkpoint or not folder.has("eval"):
        return list(trainer.state.warnings.values())
    return [warning for warning in read_stored(folder, "eval")["warnings"] if warning.startswith("at step")]


def _caveats(run: Resources, trust: dict[str, Any] | None, watcher: Watcher | None) -> str | None:
    """What a reader of the verdict must know besides."""
    notes = [trust["words"]] if trust else []
    if not run.data.lineage.known:
        notes.append(UNKNOWN_LINEAGE.format("held-out"))
    if edited := run.folder.read("config")["edited"]:
        notes.append(f"the code of {', '.join(edited)} was edited during the run")
    if isinstance(watcher, Anchor) and not watcher.record["stop"]:
        notes.append(f"the anchor's last look was {watcher.record['looks'][-1]['state']}")
    return f"Note that {', and '.join(notes)}." if notes else None
