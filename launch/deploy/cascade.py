"""A student that answers where it is sure, and hands the rest to its judge."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evaluation.probabilities import rows_needed, threshold_for
from grpo.errors import SetupError
from judge.cache import CachedJudge
from judge.log import Log
from judge.meter import Usage
from judge.types import (
    JudgeError,
    JudgeUnusable,
    Probabilities,
    Question,
    Questions,
    State,
    Verdict,
    all_of,
    as_text,
    likeliest,
)
from launch.deploy.spec import states_in
from launch.pipeline.start import tell
from launch.student.card import StudentSpec
from launch.student.lineage import read_lineage
from problems.io.files import holds_problems, read_problems
from problems.io.importer import NAME
from problems.label import likeliest_answer, probabilities_of_all, reference_answer
from problems.record import Problem, ProblemError

if TYPE_CHECKING:
    from launch.student.model import Student

ROUNDING = 1e-4  # A threshold is one row's probability, and that row must not pass it when computed in another batch.
SAMPLE = 500  # Rows by which a threshold is chosen, unless the target needs more
ROOM = 3  # A sample of so many times the least tolerates a few disagreements, where the least tolerates none.


@dataclass
class Cascade:
    student: "Student"
    judge: CachedJudge
    questions: Questions
    escalated: "Escalated | None"

    remote = False

    def __post_init__(self) -> None:
        self.name, self.thresholds = self.student.name, dict[str, float]()  # By the question's name
        self._answered = Counter[str]()  # By whom, over HTTP

    async def calibrate(self, states: Sequence[State], target: float) -> dict[str, Any]:
        """Chooses each question's threshold. Returns, by name, what that comes to on these states."""
        report = {}
        for name, question in self.questions.items():
            tell(f"Asking the student and the judge about {len(states)} rows, to choose a threshold for {name!r}.")
            problems = [Problem(state=state, question=question) for state in states]
            judged = await probabilities_of_all(self.judge, problems)
            if judged and not any(judged):
                raise JudgeUnusable("the judge answered none of those rows")
            sample = list(map(_compared, self.student.answers(problems), judged))
            # Of rows less sure than any of these, nothing is known.
            lowest = min((probability for probability, _ in sample), default=1.0)
            threshold = max(threshold_for(sample, target) * (1 + ROUNDING), lowest * (1 - ROUNDING))
            self.thresholds[name] = threshold = min(1.0, threshold)
            kept = [agrees for probability, agrees in sample if probability > threshold]
            rows, failed = len(sample), judged.count(None)
            report[name] = {"threshold": threshold, "rows": rows, "judge_failed": failed}
            report[name]["escalated"] = (rows - len(kept)) / max(1, rows)
            report[name]["agreement"] = (rows - failed - kept.count(False)) / max(1, rows)
        return report

    def is_sure(self, name: str, probabilities: Probabilities | None) -> bool:
        return bool(probabilities) and max((probabilities or {}).values()) > self.thresholds[name]

    async def escalate(self, name: str, state: State) -> Probabilities:
        problem = Problem(state=state, question=self.questions[name], meta={NAME: name, "judge": self.judge.name})
        found = await reference_answer(self.judge, problem)
        if self.escalated:
            self.escalated.add(problem.model_copy(update={"label": likeliest_answer(problem, found)}))
        return found

    async def ask(self, state: State, questions: Questions) -> Verdict:
        answers = await all_of(self._answer(state, question) for question in questions.values())
        found = {name: verdict.answers["answer"] for name, (verdict, _) in zip(questions, answers, strict=True)}
        answered_by = {name: who for name, (_, who) in zip(questions, answers, strict=True)}
        self._answered.update(answered_by.values())
        return Verdict(found, self.name, sum(verdict.input_tokens for verdict, _ in answers), answered_by)

    def account(self, usage: Usage) -> str:
        """Of the requests that have been served."""
        answers, saved = self._answered.total(), ""
        if self.judge.bought and usage.requests > usage.unpriced:
            saved = f" That saved about ${usage.cost / self.judge.bought * answers - usage.cost:.4f}."
        return f"Of {answers} answers, {self._answered['judge'] / max(1, answers):.1%} were escalated.{saved}"

    async def close(self) -> None:
        await self.judge.close()

    async def _answer(self, state: State, question: Question) -> tuple[Verdict, str]:
        name = next((name for name, own in self.questions.items() if own == question), None)
        if name:  # The bound says nothing about another question.
            with suppress(JudgeError):  # A state that is too long for the student
                verdict = await self.student.ask(state, {"answer": question})
                if self.is_sure(name, verdict.answers["answer"]):
                    return verdict, "student"
        if not state or not as_text(state).strip():
            raise JudgeError("the state is empty")
        try:
            if name:
                return Verdict({"answer": await self.escalate(name, state)}, self.name), "judge"
            return await self.judge.ask(state, {"answer": question}), "judge"
        except JudgeError as error:  # The request is sound, so a client should take this for an outage.
            self.judge.forget_failures()
            raise JudgeUnusable(f"this needs the judge, and the judge failed: {error}") from error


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


def calibration_states(path: Path, duty: StudentSpec, target: float, encoding: str | None = None) -> list[State]:
    """A fixed random sample from a table or a file of problems."""
    if not holds_problems(path):
        return drawn((state for _, state in states_in(path, duty.state, [], encoding)), sample_size(target))
    states, times = {}, Counter[tuple[str, str]]()
    for problem in read_problems(path):  # A row that was asked several questions is one row, and a repeat is another.
        text = as_text(problem.state)
        times[text, problem.question_id] += 1
        states[text, times[text, problem.question_id]] = problem.state
    return drawn(states.values(), sample_size(target))


def sample_size(target: float) -> int:
    return max(SAMPLE, ROOM * rows_needed(target))


def drawn(rows: Iterable[State | None], size: int) -> list[State]:
    """Each row that is not empty is as likely as any other, so a state that repeats weighs as it does in the table."""
    states, rng, sample = (state for state in rows if state is not None), random.Random(0), list[State]()
    for count, state in enumerate(states, 1):  # Reservoir sampling, which never holds the table
        if count <= size:
            sample.append(state)
        elif (place := rng.randrange(count)) < size:
            sample[place] = state
    return sample


def unseen(states: list[State], model: str, duty: StudentSpec) -> list[State]:
    """On rows that it was trained on, a student agrees more than on others. But one that repeats will come again."""
    lineage, question = read_lineage(model), next(iter(duty.questions.values()))
    times = Counter(map(as_text, states))
    kept = [
        state
        for state in states
        if times[as_text(state)] > 1 or not lineage.has(Problem(state=state, question=question))
    ]
    if len(kept) < len(states):
        tell(f"Left {len(states) - len(kept)} rows out of the threshold's sample, as the student was trained on them.")
    return kept


def require_enough(states: Sequence[State], source: Path, target: float) -> None:
    if len(states) < (needed := rows_needed(target)):
        raise ProblemError(
            f"{source} has {len(states)} rows, and to promise {100 * target:g}% agreement takes at least {needed}, "
            "or better several times that. Give a table of such rows as --calibration. They need no labels."
        )


def checked_target(fallback: str | None, agreement: float | None, others: Iterable[object]) -> float:
    if not fallback and (agreement is not None or any(others)):
        raise SetupError("--agreement, --calibration, --escalated and the judge's settings go with --fallback SPEC")
    if agreement is not None and not 0 < agreement <= 0.9999:
        raise SetupError("--agreement is a share above 0 and up to 0.9999, such as 0.95")
    return agreement or 0.95


def run_of(model: str) -> Path | None:
    """The folder of the run that `model` is, or is in. An export has none."""
    folder = Path(model).parent if Path(model).name in ("model", "best") else Path(model)
    return folder if (folder / "metrics.jsonl").is_file() else None
