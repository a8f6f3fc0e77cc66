"""The append-only log, and the cache that is kept in it."""

import asyncio
import json
import random
import subprocess
import sys
import time

import pytest
from aiohttp import web

from judge import Choice, JudgeError, JudgeUnusable, Verdict
from judge.cache import CachedJudge
from judge.log import Log
from judge.specs import MockJudge
from judge.types import Crowded
from tests.services import outcomes, service, systemone

TEAM = {"q": Choice(instructions="Which?", criteria={"a": None, "b": None})}
APPENDER = """
import itertools, os, pathlib, sys
from judge.log import Log
log = Log(pathlib.Path(sys.argv[1]))
with open(sys.argv[2], "ab", buffering=0) as acknowledged:
    for number in itertools.count():
        log.append({"id": f"{os.getpid()}-{number}", "filler": "x" * (number % 5 * 5000)})
        acknowledged.write(f"{os.getpid()}-{number}\\n".encode())
"""


def records(path):
    return [record for _, record in Log(path).read_new()]


def test_four_appenders_that_are_killed_lose_no_acknowledged_record(tmp_path):
    path, rng = tmp_path / "log", random.Random(0)
    for turn in range(3):
        receipts = [tmp_path / f"receipt-{turn}-{number}" for number in range(4)]
        writers = [subprocess.Popen([sys.executable, "-c", APPENDER, path, receipt]) for receipt in receipts]
        for writer, receipt in zip(writers, receipts, strict=True):
            while writer.poll() is None and not (receipt.exists() and receipt.stat().st_size):
                time.sleep(0.01)
            time.sleep(rng.random() / 20)
            writer.kill()
            assert writer.wait() == -9
    log = Log(path)
    found = [record["id"] for _, record in log.read_new()]
    acknowledged = {line for receipt in tmp_path.glob("receipt-*") for line in receipt.read_text().split()}
    assert len(acknowledged) >= 12 and acknowledged <= set(found)
    assert len(found) == len(set(found)) and not log.damaged


def test_a_line_torn_at_any_byte_costs_only_itself(tmp_path, caplog):
    whole = '{"n":1}\n{"n":"é"}\n'.encode()
    for end in range(8, len(whole) + 1):
        path = tmp_path / str(end)
        path.write_bytes(whole[:end])
        reader = Log(path)
        seen = list(reader.read_new())
        Log(path).append({"n": 3})
        expected = [{"n": 1}, *[{"n": "é"}] * (end >= len(whole) - 1), {"n": 3}]
        assert records(path) == [record for _, record in [*seen, *reader.read_new()]] == expected
        assert path.read_bytes().startswith(whole[:end])
    assert not caplog.text


def test_damage_in_the_middle_is_reported_and_the_rest_is_read(tmp_path, caplog):
    (tmp_path / "log").write_bytes(b'{"n":1}\n{"n":\x00\xff\n\n{"n":2}\r\n')
    assert records(tmp_path / "log") == [{"n": 1}, {"n": 2}]
    assert "1 damaged lines (2)" in caplog.text


def test_the_key_is_the_judge_and_the_request_with_its_order_of_options(tmp_path):
    swapped = {"q": Choice(instructions="Which?", criteria={"b": None, "a": None})}
    with service(systemone) as (url, bodies):
        for spec, state, questions, sent in [
            ("systemone:m", {"x": 1, "y": 2}, TEAM, 1),
            ("systemone:m", {"y": 2, "x": 1}, TEAM, 1),
            ("systemone:m", {"x": 1, "y": 2}, swapped, 2),
            ("systemone:other", {"x": 1, "y": 2}, TEAM, 3),
        ]:
            outcomes([state], questions, spec=spec, url=url, cache=tmp_path / "cache")
            assert len(bodies) == sent
    with pytest.raises(JudgeUnusable, match="Pick one"):
        outcomes([], TEAM, spec="replay", cache=tmp_path / "cache")


def test_a_failure_replays_as_itself_until_a_live_run_gets_the_answer(tmp_path, caplog):
    async def fails_once(body, _):
        return await systemone(body) if bodies[1:] else web.json_response({"error": "filtered"}, status=403)

    def replay(state):
        return outcomes([state], TEAM, spec="replay", cache=tmp_path / "cache")[0]

    with service(fails_once) as (url, bodies):
        outcomes(["a"], TEAM, spec="systemone:m", url=url, cache=tmp_path / "cache")
        assert isinstance(replay("a"), JudgeError) and "filtered" in str(replay("a"))
        assert isinstance(replay("never asked"), JudgeUnusable)
        (live,) = outcomes(["a"], TEAM, spec="systemone:m", url=url, cache=tmp_path / "cache")
    assert isinstance(live, Verdict) and replay("a") == live and len(bodies) == 2
    assert "failed in an earlier run" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"state": "x"}\n', "not a judge's cache"),
        ("a,b\n", "not a judge's cache"),
        ("[1]", "not a judge's cache"),
        ('{"version":2,"key":""}', "newer"),
    ],
)
def test_another_kind_of_file_is_never_appended_to(content, message, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(JudgeUnusable, match=message):
        outcomes(["a"], TEAM, spec="mock", cache=tmp_path / "file")
    assert (tmp_path / "file").read_text() == content


@pytest.mark.parametrize("at_once", [1, 2, 100])
@pytest.mark.parametrize(("others", "stops_at"), [("F", 20), ("FA", 39), ("FAA", None)])
def test_a_request_that_is_too_long_is_neither_a_failure_nor_a_success(others, stops_at, at_once):
    """Each of the others, which Fails or is Answered, comes after some that are Crowded."""

    class Picky(MockJudge):
        async def ask(self, state, questions):
            if error := {"C": Crowded, "F": JudgeError}.get(state[0]):
                raise error("no")
            return await super().ask(state, questions)

    async def first_stop():
        judge = CachedJudge(Picky(), None, max_failure_rate=0.5)
        for number, kind in enumerate(others * 60, 1):
            crowded = [f"C{number} {part}" for part in range(max(3, at_once))]
            for start in range(0, len(crowded), at_once):
                asked = (judge.ask(state, TEAM) for state in crowded[start : start + at_once])
                await asyncio.gather(*asked, return_exceptions=True)
            (outcome,) = await asyncio.gather(judge.ask(f"{kind}{number}", TEAM), return_exceptions=True)
            if isinstance(outcome, JudgeUnusable):
                return number

    assert asyncio.run(first_stop()) == stops_at


def test_a_stored_answer_that_no_longer_adds_up_is_asked_again(tmp_path):
    path = tmp_path / "cache"
    first = outcomes(["a"], TEAM, spec="mock", cache=path)
    path.write_text(json.dumps(records(path)[0] | {"answers": {"q": {"a": 0.9, "b": 0.9}}}) + "\n")
    assert outcomes(["a"], TEAM, spec="mock", cache=path) == first and len(records(path)) == 2
