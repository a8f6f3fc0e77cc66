"""Topping up a store of generated problems.

Each reply is put on file before it is read. So a run that is killed, or asked for more, first uses up what has been
paid for, and only then asks again.
"""

import hashlib
import random
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from filelock import FileLock
from pydantic import Field, StringConstraints
from tqdm import tqdm

from judge.log import OPENING, Log
from judge.meter import Meter
from judge.remote import completions
from judge.remote.transport import Service
from judge.settings import OPENROUTER, Positive, ServiceSettings
from judge.types import JudgeError, Question, all_of, as_text, finish
from problems.io.files import read_problems
from problems.io.rows import folded
from problems.prepare import template
from problems.record import Problem, ProblemError

VERSION = 1  # Of the file of replies
BATCH = 6  # Problems a request
TOKENS_PER_PROBLEM = 400
WAVE = 8  # Requests at once. Each wave is shown some of what the earlier ones wrote.
PATIENCE = 3  # Waves in a row that may add nothing
Kind = Literal["choice", "decision", "score"]


class GenerateSettings(ServiceSettings):
    task: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    count: Annotated[int, Field(ge=1)] = 300  # How many problems the store should hold for this task
    kinds: Annotated[tuple[Kind, ...], Field(min_length=1)] = ("choice", "decision", "score")
    question: Question | None = None  # The user's own, for every problem; `kinds` then has no part
    model: str = "deepseek/deepseek-v4.1-flash"
    seed: int = 0
    timeout: Positive = 300.0  # A batch of problems takes far longer to write than one answer does.

    @property
    def asked_kinds(self) -> list[str]:
        return [self.question.type] if self.question else list(dict.fromkeys(self.kinds))


@dataclass
class Progress:
    have: Counter[str] = field(default_factory=Counter)  # By kind
    others: int = 0  # Problems of other tasks
    added: int = 0
    rejected: Counter[str] = field(default_factory=Counter)  # By cause, in this run
    last_error: str | None = None


class Generator:
    def __init__(self, store: Path, order: GenerateSettings, service: Service, notes: list[str]) -> None:
        self._order, self._chat = order, completions.Chat(service, order.model)
        wording = folded(order.task) + (order.question.model_dump_json() if order.question else "")
        self._task_id = hashlib.sha256(wording.encode()).hexdigest()[:16]
        self._store, self._replies = Log(store), Log(store.with_name(f"{store.name}.replies"))
        self._states: dict[str, str] = {}  # As compared -> as written
        self._asked = Counter[str]()  # By kind
        self._requests = 0
        self.progress = Progress()
        for problem in _stored(store, notes):
            self._count(problem)

    async def top_up(self, report: Callable[[Progress], None]) -> None:
        for _, reply in self._replies.read_new():
            if reply.get("version") != VERSION:
                raise ProblemError(f"{self._replies.path} was written by a newer typed-grpo. Upgrade to open it.")
            if reply["task"] == self._task_id:
                self._asked[reply["kind"]] += reply["count"]
                self._requests = max(self._requests, reply["request"] + 1)
                self._take(reply, Counter())  # Its rejections were counted when it came.
        fruitless = 0
        while (wave := self._next_wave()) and fruitless < PATIENCE:
            before = self.progress.added
            await all_of(self._request(kind, count) for kind, count in wave)
            fruitless = 0 if self.progress.added > before else fruitless + 1
            report(self.progress)

    def missing(self) -> Counter[str]:
        """By kind. The kinds get equal shares, but nothing is added past the count."""
        kinds, have = self._order.asked_kinds, self.progress.have.copy()
        for _ in range(self._order.count - sum(have[kind] for kind in kinds)):
            have[min(kinds, key=have.__getitem__)] += 1
        return have - self.progress.have

    def _next_wave(self) -> list[tuple[str, int]]:
        batches = [(at, kind, min(BATCH, n - at)) for kind, n in self.missing().items() for at in range(0, n, BATCH)]
        return [(kind, count) for _, kind, count in sorted(batches)[:WAVE]]

    async def _request(self, kind: str, count: int) -> None:
        order, number, slot = self._order, self._requests, self._asked[kind]
        self._requests += 1
        self._asked[kind] += count
        rng = random.Random(f"{order.seed} {number}")
        seen = rng.sample(list(self._states.values()), min(5, len(self._states)))
        prompt = template.prompt(order.task, kind, order.question, count, slot, seen, rng)
        form = completions.response_format("problems", template.schema(kind, order.question))
        limit, options = TOKENS_PER_PROBLEM * (count + 1), {"temperature": 1, "response_format": form}
        try:
            completion = await self._chat.complete(prompt, limit, lambda reply: reply, **options)
        except JudgeError as error:
            self.progress.rejected["request_failed"] += count
            self.progress.last_error = str(error)
            return
        reply = {"version": VERSION, "task": self._task_id, "request": number, "kind": kind, "count": count}
        reply |= {"model": completion.model or order.model, "template": template.TEMPLATE_VERSION}
        reply |= {"time": datetime.now(UTC).isoformat(timespec="seconds"), "description": order.task}
        reply |= {"cut_off": completion.cut_off, "text": completion.text}
        self._replies.append(reply)
        self._take(reply, self.progress.rejected)

    def _take(self, reply: dict[str, Any], rejected: Counter[str]) -> None:
        body, kind = completions.whole_json(reply["text"]), reply["kind"]
        items = body.get("problems") if isinstance(body, dict) else None
        if not isinstance(items, list):
            rejected["cut_off" if reply["cut_off"] else "not_json" if body is None else "wrong_shape"] += reply["count"]
            return
        provenance = {key: reply[key] for key in ("task", "model", "template", "request", "time")}
        room = self.missing()[kind] if items else 0
        for item in items:
            try:
                problem = template.to_problem(item, kind, self._order.question, provenance)
            except ValueError:
                rejected["invalid"] += 1
                continue
            if _comparable(problem) in self._states:
                rejected["duplicate"] += 1
            elif room:  # What is over stays on file for the next top-up.
                self._store.append(problem.record())
                self._count(problem)
                self.progress.added += 1
                room -= 1

    def _count(self, problem: Problem) -> None:
        self._states[_comparable(problem)] = " ".join(as_text(problem.state).split())[:120]
        generated = problem.meta.get("generated")
        if isinstance(generated, dict) and generated.get("task") == self._task_id:
            self.progress.have[problem.question.type] += 1
        else:
            self.progress.others += 1


def _comparable(problem: Problem) -> str:
    """States that differ only in case, spacing or the marks that end a clause are the same state."""
    return re.sub(r"[.,!?;:]+(?= |$)", "", folded(as_text(problem.state)))


def _stored(store: Path, notes: list[str]) -> list[Problem]:
    data = store.read_bytes() if store.exists() else b""
    # Nothing yet, or nothing but the torn first line of a killed run.
    if b"\n" not in data and OPENING.startswith(data[: len(OPENING)]) and not data.endswith(b"}"):
        return []
    problems = read_problems(store, notes)
    is_json_lines = data.removeprefix(b"\xef\xbb\xbf").startswith(b"{")
    if not is_json_lines or not any("generated" in problem.meta for problem in problems):
        raise ProblemError(f"{store} is not a store of generated problems. Choose another file.")
    return problems


# Filling a store of generated problems, for `grpo problems generate` and a run's table [generate].


def fill_store(store: Path, order: GenerateSettings, tell: Callable[[str], None]) -> str | None:
    """`tell` gets the account of it, even after a failure. Returns why the store is still short, if it is."""
    meter, notes = Meter(store.with_name(f"{store.name}.spend")), list[str]()
    service = Service(order.url or OPENROUTER, order, meter)

    async def top_up(generator: Generator) -> None:
        try:
            with tqdm(total=generator.missing().total(), unit="problem", disable=None, leave=False) as bar:
                await generator.top_up(lambda progress: bar.update(progress.added - bar.n))
        finally:
            await service.close()
            tell("\n".join(_account(store, order, generator.progress, meter)))

    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{store}.replies.busy"):  # A second process waits, rather than pay for the same shortfall.
            generator = Generator(store, order, service, notes)
            for note in notes:
                print(note, file=sys.stderr)
            finish(top_up(generator))
    except OSError as error:
        raise ProblemError(f"cannot use {store}: {error.strerror}") from error
    cause = generator.progress.last_error or "The model gives nothing new and valid; try another, or another task."
    return f"gave up {missing} problems short. {cause}" if (missing := generator.missing().total()) else None


def _account(store: Path, order: GenerateSettings, progress: Progress, meter: Meter) -> Iterator[str]:
    kinds = ", ".join(f"{kind} {progress.have[kind]}" for kind in sorted({*order.asked_kinds, *+progress.have}))
    yield f"{store}: {progress.have.total()} problems for this task ({kinds}), {progress.added} of them new"
    if progress.others:
        yield f"It also holds {progress.others} that were made for a task worded differently."
    if progress.rejected:
        yield f"Rejected: {', '.join(f'{cause} {count}' for cause, count in progress.rejected.most_common())}"
    yield f"For this store so far: {meter.total()}"
