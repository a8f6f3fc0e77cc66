"""Turning many single requests into a few batches for a model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from judge.types import Questions, Result, State, as_text

Item = TypeVar("Item")

BATCH_ROWS = 16
LONG_REQUEST = 20_000  # Characters


async def without_stalling(work: Callable[[], Result], state: State, questions: Questions) -> Result:
    """Work on a long request goes to a thread. Short ones stay in order, so that their batches are repeatable."""
    length = len(as_text(state)) + sum(len(question.model_dump_json()) for question in questions.values())
    return await asyncio.to_thread(work) if length > LONG_REQUEST else work()


class Batcher(Generic[Item, Result]):
    """Gathers the items that coroutines submit at about the same time, and runs them together off the event loop."""

    def __init__(self, work: Callable[[list[Item]], list[Result]], length: Callable[[Item], int]) -> None:
        self._work, self._length = work, length
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._task: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        # The thread ends with the queue. While it lives, so does its OpenMP pool, which slows the trainer's down.
        with ThreadPoolExecutor(1) as thread:
            while self._waiting:
                # Only the oldest items are sorted by length, so that a long one is never passed over for good.
                oldest, self._waiting = self._waiting[: 8 * BATCH_ROWS], self._waiting[8 * BATCH_ROWS :]
                oldest.sort(key=lambda entry: self._length(entry[0]))
                for start in range(0, len(oldest), BATCH_ROWS):
                    await self._run(thread, oldest[start : start + BATCH_ROWS])

    async def _run(self, thread: ThreadPoolExecutor, entries: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        entries = [(item, future) for item, future in entries if not future.done()]
        if not entries:
            return
        outcome = asyncio.wrap_future(thread.submit(self._work, [item for item, _ in entries]))
        await asyncio.wait([outcome])
        for number, (_, future) in enumerate(entries):
            if future.done():
                continue
            if error := outcome.exception():
                future.set_exception(error)
            else:
                future.set_result(outcome.result()[number])
