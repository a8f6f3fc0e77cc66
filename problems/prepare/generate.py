"""Having a model write problems, for `grpo problems generate` and a run's table [generate].

Each reply is put on file before it is read. So a run that is killed, or asked for more, first uses up what has been
paid for, and only then asks again.
"""

import hashlib
import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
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
from problems.record import Problem, ProblemError, answers_to, check_answer

VERSION = 1  # Of the file of replies
BATCH = 6  # Problems a request
TOKENS_PER_PROBLEM = 400
WAVE = 8  # Requests at once. Each wave is shown some of what the earlier ones wrote.
PATIENCE = 3  # Waves in a row that may add nothing
Kind = Literal["choice", "decision", "score"]

TEMPLATE_VERSION = 3  # Of the wording below and in `_prompt`
_EACH_HAS = 'Each has a "state", the text to be judged'
_KINDS = {
    "choice": 'a question with 3 to 6 "options", each with a short name and a description. "answer" is the number of '
    "an option, counted from 0",
    "decision": 'a question to be answered yes or no. "answer" is true or false',
    "score": 'a question that rates it on 3 to 5 described "levels", lowest first. "answer" is a level, counted from 0',
}
# Left alone, a model writes mostly first options and yeses, all in one voice. So each problem gets its own orders.
_ANSWERS = {
    "choice": ("the first option", "the second option", "the third option", "the last option"),
    "decision": ("true", "false"),
    "score": ("the lowest level", "a level in between", "the highest level"),
}
_LENGTHS = ("a few words", "one sentence", "two or three sentences", "a short paragraph")
_VOICES = ("plain", "formal", "casual", "hurried, with a typo", "indirect")
_MANNERS = (*_VOICES, "with an irrelevant detail", "full of specifics")
_LEVELS = ("an obvious case", "an ordinary case", "an unusual case", "a case that a careless reader gets wrong")

_TEXT = {"type": "string"}
_OPTION = completions.strict_object({"name": _TEXT, "description": _TEXT})
_FIELDS: dict[str, dict[str, Any]] = {
    # No schema can hold a name to the options before it, and a small model then writes a sentence.
    "choice": {"options": {"type": "array", "items": _OPTION}, "answer": {"type": "integer"}},
    "decision": {"answer": {"type": "boolean"}},
    "score": {"levels": {"type": "array", "items": _TEXT}, "answer": {"type": "integer"}},
}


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


def fill_store(store: Path, order: GenerateSettings, tell: Callable[[str], None]) -> str | None:
    """`tell` gets the account of it, even after a failure. Returns why the store is still short, if it is."""
    meter = Meter(store.with_name(f"{store.name}.spend"))
    service = Service(order.url or OPENROUTER, order, meter)

    async def top_up(generator: Generator) -> None:
        try:
            with tqdm(total=generator.missing().total(), unit="problem", disable=None, leave=False) as bar:
                await generator.top_up(lambda added: bar.update(added - bar.n))
        finally:
            await service.close()
            tell("\n".join([*generator.account(), f"For this store so far: {meter.total()}"]))

    try:
        store.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{store}.replies.busy"):  # A second process waits, rather than pay for the same shortfall.
            generator = Generator(store, order, service)
            finish(top_up(generator))
    except OSError as error:
        raise ProblemError(f"cannot use {store}: {error.strerror}") from error
    cause = generator.last_error or "The model gives nothing new and valid; try another, or another task."
    return f"gave up {missing} problems short. {cause}" if (missing := generator.missing().total()) else None


class Generator:
    def __init__(self, store: Path, order: GenerateSettings, service: Service) -> None:
        self._order, self._chat = order, completions.Chat(service, order.model)
        wording = folded(order.task) + (order.question.model_dump_json() if order.question else "")
        self._task_id = hashlib.sha256(wording.encode()).hexdigest()[:16]
        self._store, self._replies = Log(store), Log(store.with_name(f"{store.name}.replies"))
        self._states: dict[str, str] = {}  # As compared -> as written
        self._asked, self._have = Counter[str](), Counter[str]()  # By kind
        self._rejected = Counter[str]()  # By cause, in this run
        self._requests = self._added = self._of_other_tasks = 0
        self.last_error: str | None = None
        for problem in _stored(store):
            self._count(problem)

    async def top_up(self, report: Callable[[int], object]) -> None:
        """`report` is told after each wave how many problems are new so far."""
        for _, reply in self._replies.read_new():
            if reply.get("version") != VERSION:
                raise ProblemError(f"{self._replies.path} was written by a newer typed-grpo. Upgrade to open it.")
            if reply["task"] == self._task_id:
                self._asked[reply["kind"]] += reply["count"]
                self._requests = max(self._requests, reply["request"] + 1)
                self._take(reply, Counter())  # Its rejections were counted when it came.
        fruitless = 0
        while (wave := self._next_wave()) and fruitless < PATIENCE:
            before = self._added
            await all_of(self._request(kind, count) for kind, count in wave)
            fruitless = 0 if self._added > before else fruitless + 1
            report(self._added)

    def missing(self) -> Counter[str]:
        """By kind. The kinds get equal shares, but nothing is added past the count."""
        kinds, have = self._order.asked_kinds, self._have.copy()
        for _ in range(self._order.count - sum(have[kind] for kind in kinds)):
            have[min(kinds, key=have.__getitem__)] += 1
        return have - self._have

    def account(self) -> Iterator[str]:
        kinds = ", ".join(f"{kind} {self._have[kind]}" for kind in sorted({*self._order.asked_kinds, *+self._have}))
        yield f"{self._store.path}: {self._have.total()} problems for this task ({kinds}), {self._added} of them new"
        if self._of_other_tasks:
            yield f"It also holds {self._of_other_tasks} that were made for a task worded differently."
        if self._rejected:
            yield f"Rejected: {', '.join(f'{cause} {count}' for cause, count in self._rejected.most_common())}"

    def _next_wave(self) -> list[tuple[str, int]]:
        batches = [(at, kind, min(BATCH, n - at)) for kind, n in self.missing().items() for at in range(0, n, BATCH)]
        return [(kind, count) for _, kind, count in sorted(batches)[:WAVE]]

    async def _request(self, kind: str, count: int) -> None:
        order, number, slot = self._order, self._requests, self._asked[kind]
        self._requests += 1
        self._asked[kind] += count
        rng = random.Random(f"{order.seed} {number}")
        seen = rng.sample(list(self._states.values()), min(5, len(self._states)))
        prompt = _prompt(order, kind, count, slot, seen, rng)
        form = completions.response_format("problems", _schema(kind, order.question))
        limit, options = TOKENS_PER_PROBLEM * (count + 1), {"temperature": 1, "response_format": form}
        try:
            completion = await self._chat.complete(prompt, limit, lambda reply: reply, **options)
        except JudgeError as error:
            self._rejected["request_failed"] += count
            self.last_error = str(error)
            return
        reply = {"version": VERSION, "task": self._task_id, "request": number, "kind": kind, "count": count}
        reply |= {"model": completion.model or order.model, "template": TEMPLATE_VERSION}
        reply |= {"time": datetime.now(UTC).isoformat(timespec="seconds"), "description": order.task}
        reply |= {"cut_off": completion.cut_off, "text": completion.text}
        self._replies.append(reply)
        self._take(reply, self._rejected)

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
                problem = _to_problem(item, kind, self._order.question, provenance)
            except ValueError:
                rejected["invalid"] += 1
                continue
            if _comparable(problem) in self._states:
                rejected["duplicate"] += 1
            elif room:  # What is over stays on file for the next top-up.
                self._store.append(problem.record())
                self._count(problem)
                self._added += 1
                room -= 1

    def _count(self, problem: Problem) -> None:
        self._states[_comparable(problem)] = " ".join(as_text(problem.state).split())[:120]
        generated = problem.meta.get("generated")
        if isinstance(generated, dict) and generated.get("task") == self._task_id:
            self._have[problem.question.type] += 1
        else:
            self._of_other_tasks += 1


def _comparable(problem: Problem) -> str:
    """States that differ only in case, spacing or the marks that end a clause are the same state."""
    return re.sub(r"[.,!?;:]+(?= |$)", "", folded(as_text(problem.state)))


def _stored(store: Path) -> list[Problem]:
    data = store.read_bytes() if store.exists() else b""
    # Nothing yet, or nothing but the torn first line of a killed run.
    if b"\n" not in data and OPENING.startswith(data[: len(OPENING)]) and not data.endswith(b"}"):
        return []
    problems = read_problems(store)
    is_json_lines = data.removeprefix(b"\xef\xbb\xbf").startswith(b"{")
    if not is_json_lines or not any("generated" in problem.meta for problem in problems):
        raise ProblemError(f"{store} is not a store of generated problems. Choose another file.")
    return problems


def _schema(kind: str, question: Question | None) -> dict[str, Any]:
    fields = {"question": _TEXT, **_FIELDS[kind]}
    if question:
        fields = {"answer": {**_TEXT, "enum": list(question.options())} if kind == "choice" else fields["answer"]}
    return {"problems": {"type": "array", "items": completions.strict_object({"state": _TEXT, **fields})}}


def _prompt(
    order: GenerateSettings, kind: str, count: int, first_slot: int, seen: list[str], rng: random.Random
) -> str:
    """`first_slot` is how many problems of this kind were asked for before, so that the answers go round evenly."""
    question = order.question
    answers = [json.dumps(a, ensure_ascii=False) for a in answers_to(question)] if question else _ANSWERS[kind]
    lines = [f"Write {count} problems for teaching a small model this task:", "", order.task, ""]
    if question:
        lines.append(f'{_EACH_HAS}, and its "answer" to: {as_text(question.instructions)}')
        for answer, meaning in zip(answers, question.options().values(), strict=True):
            lines.append(f"- {answer}: {as_text(meaning)}".removesuffix(": "))
    else:
        lines.append(f'{_EACH_HAS}, and a "question" about it: {_KINDS[kind]}.')
    rule = "The state alone must settle the answer, without naming it. Make each state about something different."
    lines += [rule, ""]
    for number in range(count):
        style = f"{rng.choice(_LENGTHS)}; {rng.choice(_MANNERS)}; {rng.choice(_LEVELS)}"
        answer = answers[(first_slot + number) % len(answers)]
        lines.append(f"{number + 1}. The state is {style}. The right answer is {answer}.")
    if seen:
        lines += ["", "These states exist already. Write about other things:", *(f"- {state}" for state in seen)]
    fields = ", ".join(f'"{name}"' for name in _schema(kind, question)["problems"]["items"]["properties"])
    fields += ' (an option is an object with "name" and "description")' * (kind == "choice" and not question)
    return "\n".join([*lines, "", f'Reply with JSON only: {{"problems": [...]}}, each an object with {fields}.'])


def _to_problem(item: Any, kind: str, question: Question | None, provenance: dict[str, Any]) -> Problem:
    """Raises ValueError. The model's intended answer is no true label, so it is kept under `meta`."""
    try:
        state, intended, asked = item["state"].strip(), item["answer"], question or _question_in(item, kind)
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("a field is missing or has the wrong type") from error
    if isinstance(asked, dict) and kind == "choice" and type(intended) is int:  # Earlier templates asked for its name.
        intended = dict(enumerate(asked["criteria"])).get(intended)
    meta = {"generated": provenance | {"intended_answer": intended}}
    problem = Problem.model_validate({"state": state, "question": asked, "meta": meta})
    check_answer(problem.question, intended, "the intended answer")
    return problem


def _question_in(item: Any, kind: str) -> dict[str, Any]:
    criteria: Any = None
    if kind == "choice":
        criteria = {option["name"].strip(): option["description"].strip() or None for option in item["options"]}
        listed = [option["name"].strip().casefold() for option in item["options"]]
    else:
        listed = [level.strip() for level in item["levels"]] if kind == "score" else []
    if len(set(listed)) < len(listed) or not all(listed):
        raise ValueError("an option is empty or repeated")
    return {"type": kind, "instructions": item["question"].strip(), "criteria": listed if kind == "score" else criteria}
