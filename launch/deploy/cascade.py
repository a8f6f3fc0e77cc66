"""A student that answers where it is sure, and hands the rest to a judge."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from evaluation.probabilities import rows_needed, threshold_for
from grpo.errors import SetupError
from judge import JudgeError, JudgeSettings, JudgeUnusable, Question, Verdict
from judge.log import Log
from judge.meter import Meter
from judge.types import Probabilities, Questions, State, all_of, as_text, likeliest
from launch.deploy import states_in
from launch.pipeline.start import tell
from launch.student import open_judge
from launch.student.card import StudentSpec
from launch.student.lineage import read_lineage
from problems.io.files import holds_problems, read_problems
from problems.io.importer import NAME
from problems.label import ask_each, likeliest_answer, probabilities_of_all, reference_answer
from problems.record import Problem, ProblemError

ROUNDING = 1e-4  # A threshold is one row's probability, and that row must not pass it when computed in another batch.
SAMPLE = 500  # Rows by which a threshold is chosen, unless the target needs more
ROOM = 3  # A sample of so many times the least tolerates a few disagreements, where the least tolerates none.


class Answer(NamedTuple):
    probabilities: Probabilities | None = None
    by: str | None = None  # In a cascade, "student" or "judge"


class Cascade:
    """`review` serves a table, and `ask` a server. `calibrate` comes before either."""

    remote = False

    def __init__(self, model: str, questions: Questions, judge: JudgeSettings, meter: Meter, kept: Path | None) -> None:
        """The judge's answers are added to `kept`, as labelled problems."""
        self.judge, self._meter, self._questions = open_judge(judge, meter), meter, questions
        self._kept = Escalated(kept, self.judge.name) if kept else None
        self._earlier_cost = meter.total().cost  # Before an interruption
        self._thresholds: dict[str, float] = {}  # By the question's name
        self._answered = Counter[str | None]()  # By whom. None counts those that the judge failed on.
        self._judge_error: str | None = None

        from launch.student.model import Student  # Only now torch, so that a mistake is reported at once.

        self.student = Student(model)
        self.name = self.student.name

    async def calibrate(self, states: Sequence[State], target: float) -> dict[str, Any]:
        """Chooses each question's threshold. Returns, by name, what that comes to on these states."""
        report = {}
        for name, question in self._questions.items():
            tell(f"Asking the student and the judge about {len(states)} rows, to choose a threshold for {name!r}.")
            problems = [Problem(state=state, question=question) for state in states]
            judged = await probabilities_of_all(self.judge, problems)
            if judged and not any(judged):
                raise JudgeUnusable("the judge answered none of those rows")
            sample = list(map(_compared, self.student.answers(problems), judged))
            # Of rows less sure than any of these, nothing is known.
            lowest = min((probability for probability, _ in sample), default=1.0)
            threshold = max(threshold_for(sample, target) * (1 + ROUNDING), lowest * (1 - ROUNDING))
            self._thresholds[name] = threshold = min(1.0, threshold)
            sure = [agrees for probability, agrees in sample if probability > threshold]
            rows, failed = len(sample), judged.count(None)
            report[name] = {"threshold": threshold, "rows": rows, "judge_failed": failed}
            report[name]["escalated"] = (rows - len(sure)) / max(1, rows)
            report[name]["agreement"] = (rows - failed - sure.count(False)) / max(1, rows)
        return report

    async def review(self, name: str, states: Sequence[State], found: Sequence[Probabilities | None]) -> list[Answer]:
        """`found` are the student's answers to the question of this name. The judge's replace the unsure ones."""
        answers = [Answer(probabilities, "student") for probabilities in found]
        unsure = [number for number, probabilities in enumerate(found) if not self._is_sure(name, probabilities)]
        asking = ask_each(partial(self._escalate, name), [states[number] for number in unsure], hidden=True)
        for number, judged in zip(unsure, [answer async for answer in asking], strict=True):
            if isinstance(judged, Exception):  # The student's guess is no stand-in: the bound would not cover it.
                answers[number], self._judge_error = Answer(), str(judged)
            else:
                answers[number] = Answer(judged, "judge")
        self._answered.update(answer.by for answer in answers)
        return answers

    async def ask(self, state: State, questions: Questions) -> Verdict:
        answers = await all_of(self._answer(state, question) for question in questions.values())
        found = {name: verdict.answers["answer"] for name, (verdict, _) in zip(questions, answers, strict=True)}
        answered_by = {name: who for name, (_, who) in zip(questions, answers, strict=True)}
        self._answered.update(answered_by.values())
        unseen = [name for name, (verdict, _) in zip(questions, answers, strict=True) if verdict.unseen]
        return Verdict(found, self.name, sum(verdict.input_tokens for verdict, _ in answers), answered_by, unseen)

    async def _answer(self, state: State, question: Question) -> tuple[Verdict, str]:
        name = next((name for name, known in self._questions.items() if known == question), None)
        if name:  # The bound says nothing about another question.
            with suppress(JudgeError):  # A state that is too long for the student
                verdict = await self.student.ask(state, {"answer": question})
                if self._is_sure(name, verdict.answers["answer"]):
                    return verdict, "student"
        if not state or not as_text(state).strip():
            raise JudgeError("the state is empty")
        try:
            if name:
                return Verdict({"answer": await self._escalate(name, state)}, self.name), "judge"
            return await self.judge.ask(state, {"answer": question}), "judge"
        except JudgeError as error:  # The request is valid, so a client should take this for an outage.
            self.judge.forget_failures()
            raise JudgeUnusable(f"this needs the judge, and the judge failed: {error}") from error

    def _is_sure(self, name: str, probabilities: Probabilities | None) -> bool:
        return probabilities is not None and max(probabilities.values()) > self._thresholds[name]

    async def _escalate(self, name: str, state: State) -> Probabilities:
        problem = Problem(state=state, question=self._questions[name], meta={NAME: name, "judge": self.judge.name})
        found = await reference_answer(self.judge, problem)
        if self._kept:
            self._kept.add(problem.model_copy(update={"label": likeliest_answer(problem, found)}))
        return found

    def account(self, distinct: int | None = None) -> dict[str, Any]:
        """Against buying every answer, or only the `distinct` ones, at the price of those that were just bought."""
        usage, total, saved = self._meter.total(), self._answered.total(), None
        needed = total if distinct is None else distinct
        if self.judge.bought and usage.requests > usage.unpriced:
            saved = (usage.cost - self._earlier_cost) / self.judge.bought * needed - usage.cost
        found: dict[str, Any] = {"escalated": (total - self._answered["student"]) / max(1, total), "saved": saved}
        found |= {"judge_failed": self._answered[None], "judge_error": self._judge_error}
        return found | {"spared": max(0, needed - self.judge.asked), "usage": asdict(usage)}

    async def close(self) -> None:
        await self.judge.close()


def _compared(students: Probabilities | None, judges: Probabilities | None) -> tuple[float, bool | None]:
    """The student's probability, and whether the two agree. A row that is too long for it is always escalated."""
    probability = max(students.values()) if students else 0.0
    if not judges:
        return probability, None
    return probability, not students or likeliest(students) == likeliest(judges)


class Escalated:
    """A file of problems with the judge's answers as their labels. Each is added once."""

    def __init__(self, path: Path, judge: str) -> None:
        if path.suffix != ".jsonl" or (path.exists() and path.stat().st_size and not holds_problems(path)):
            raise SetupError(f"--escalated {path}: give a .jsonl file that is new, or holds problems")
        self._log = Log(path)
        judges = {record.get("id"): (record.get("meta") or {}).get("judge") for _, record in self._log.read_new()}
        if set(judges.values()) - {judge}:
            raise SetupError(f"{path} holds answers that are not this judge's. Move it, or give another --escalated.")
        self._ids = set(judges)

    def add(self, problem: Problem) -> None:
        if problem.id not in self._ids:
            self._ids.add(problem.id)
            try:
                self._log.append(problem.record())
            except OSError as error:
                raise JudgeUnusable(f"cannot write {self._log.path}: {error.strerror}") from error


def calibration_sample(path: Path, model: str, spec: StudentSpec, target: float, encoding: str | None) -> list[State]:
    """From a table or a file of problems that stands in for the rows to come."""
    rows = _problems_states(path) if holds_problems(path) else (s for _, s in states_in(path, spec.state, [], encoding))
    drawn = draw(rows, sample_size(target))
    # On rows that it was trained on, a student agrees more than on others. But one that repeats will come again.
    lineage, question, times = read_lineage(model), next(iter(spec.questions.values())), Counter(map(as_text, drawn))
    sample = [s for s in drawn if times[as_text(s)] > 1 or not lineage.has(Problem(state=s, question=question))]
    if left_out := len(drawn) - len(sample):
        tell(f"Left {left_out} rows out of the threshold's sample, as the student was trained on them.")
    if len(sample) < (needed := rows_needed(target)):
        raise ProblemError(
            f"{path} has {len(sample)} rows, and to promise {100 * target:g}% agreement takes at least {needed}, "
            "or better several times that. Give a table of such rows as --calibration. They need no labels."
        )
    return sample


def _problems_states(path: Path) -> Iterable[State]:
    """A row that was asked several questions is one row, and a repeat is another."""
    states, times = {}, Counter[tuple[str, str]]()
    for problem in read_problems(path):
        text = as_text(problem.state)
        times[text, problem.question_id] += 1
        states[text, times[text, problem.question_id]] = problem.state
    return states.values()


def sample_size(target: float) -> int:
    return max(SAMPLE, ROOM * rows_needed(target))


def draw(rows: Iterable[State | None], size: int) -> list[State]:
    """Each row that is not empty is as likely as any other, so a state that repeats weighs as it does in the table."""
    states, rng, sample = (state for state in rows if state is not None), random.Random(0), list[State]()
    for count, state in enumerate(states, 1):  # Reservoir sampling, which never holds the table
        if count <= size:
            sample.append(state)
        elif (place := rng.randrange(count)) < size:
            sample[place] = state
    return sample


def checked_target(fallback: str | None, agreement: float | None, *others: object) -> float:
    """The share of answers that must be the judge's. `others` are the other flags that only a cascade reads."""
    if not fallback and (agreement is not None or any(others)):
        raise SetupError("--agreement, --calibration, --escalated and the judge's settings go with --fallback SPEC")
    if agreement is not None and not 0 < agreement <= 0.9999:
        raise SetupError("--agreement is a share above 0 and up to 0.9999, such as 0.95")
    return agreement or 0.95


def run_of(model: str) -> Path | None:
    """The folder of the run that `model` is, or is in. An export has none."""
    folder = Path(model).parent if Path(model).name in ("model", "best") else Path(model)
    return folder if (folder / "metrics.jsonl").is_file() else None
