import asyncio
import json
import re
import urllib.error
import urllib.request

import openai
import pytest
import torch
import typesafe_sdk as sdk

import launch
from judge import Decision
from judge.remote.handler import MAX_BODY_BYTES
from judge.remote.server import make_app
from judge.specs import MockJudge
from launch.cli import deploy
from launch.student.model import Student
from problems import read_problems, student_prompt
from tests import tiny
from tests.launch.tables import mixed, read, write
from tests.services import grpo_serve, outcomes, service, serving, systemone


@pytest.fixture(scope="module")
def url(student):
    with grpo_serve(student) as address:
        yield address


def test_the_official_client_gets_all_three_kinds(url):
    questions = {
        "team": sdk.Choice(instructions="Team?", criteria={"a": None, "b": "Other"}),
        "late": sdk.Noul(instructions="Late?"),
        "mood": sdk.Score(instructions="Mood?", criteria=["calm", "cross"]),
    }
    with sdk.TypeSafeClient(api_key="unused", base_url=url.removesuffix("/v1")) as client:
        answers = client.system_one({"message": "Case 1"}, questions).answers
        assert client.models.list().models[0].name == "run"
    assert answers["team"].choice == max("ab", key=answers["team"].probabilities.get)
    assert 0 < answers["late"].noul < 1
    assert answers["mood"].score == pytest.approx(answers["mood"].probabilities[1])


def test_the_student_is_read_with_the_prompt_that_it_was_trained_on(url, student):
    problem = read_problems(student.parent / "test.jsonl")[0]
    model, tokenizer = tiny.load(student / "model"), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(student_prompt(problem), tokenize=False, add_generation_prompt=True)

    def likelihood(option):
        ids = torch.tensor([tokenizer.encode(f'{prompt}{{"choice": "{option}"}}', add_special_tokens=False)])
        return -model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    (verdict,) = outcomes([problem.state], {"q": problem.question}, spec="systemone:any", url=url)
    expected = torch.tensor([likelihood("a"), likelihood("b")]).softmax(0).tolist()
    assert list(verdict.answers["q"].values()) == pytest.approx(expected, abs=1e-3)


def test_our_client_trains_against_it(url, task, grpo):
    assert grpo("train", "task.toml", settings=["judge.spec=systemone:any", f"judge.url={url}"])[0] == 0
    metrics = tiny.lines(task / "runs/task/metrics.jsonl")
    assert not any(step["judge/failed"] for step in metrics) and metrics[-1]["judge/requests"] == 14


def test_ask_prints_a_line_a_problem_in_order(url, task, grpo):
    problems = read_problems("train.jsonl")
    status, out, _ = grpo("judge", "ask", "train.jsonl", "--judge=systemone:any", f"--url={url}", "--cache=cache")
    lines = [json.loads(line) for line in out.splitlines()]
    assert status == 0 and [line["id"] for line in lines] == [problem.id for problem in problems]
    assert [type(line["answer"]) for line in lines] == [type(problem.label) for problem in problems]
    assert grpo("judge", "ask", "train.jsonl", "--judge=replay", "--cache=cache")[:2] == (0, out)
    status, out, _ = grpo("judge", "ask", "test.jsonl", "--judge=replay", "--cache=cache")
    assert status == 2 and all("error" in json.loads(line) for line in out.splitlines())


def test_any_address_but_loopback_needs_a_key(grpo, monkeypatch):
    monkeypatch.delenv("GRPO_API_KEY", raising=False)
    status, _, err = grpo("serve", "mock", "--host=0.0.0.0")
    assert status == 2 and "GRPO_API_KEY" in err


def test_the_key_is_checked_and_a_compressed_body_is_read():
    with serving(make_app(MockJudge(), "right")) as url:
        options = {"base_url": url.removesuffix("/v1"), "compression": "zstd"}
        request = "word " * 20_000, {"q": sdk.Noul(instructions="Long?")}
        assert 0 <= sdk.TypeSafeClient(api_key="right", **options).system_one(*request).answers["q"].noul <= 1
        with pytest.raises(sdk.TypeSafeAuthenticationError):
            sdk.TypeSafeClient(api_key="wrong", **options).system_one(*request)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("{", 400),
        ("[" * 100 + "]" * 100, 400),
        ('{"state": "a", "questions": {}}', 422),
        (" " * MAX_BODY_BYTES + "{}", 413),
    ],
    ids=["torn", "deep", "no questions", "large"],
)
def test_a_bad_request_is_refused_with_its_cause(body, status):
    with serving(make_app(MockJudge())) as url, pytest.raises(urllib.error.HTTPError) as caught:
        request = urllib.request.Request(f"{url}/systemone", body.encode(), {"Content-Type": "application/json"})
        urllib.request.urlopen(request)
    assert caught.value.code == status and json.load(caught.value)["detail"]


def test_a_judge_is_shown_guidelines_and_examples_and_is_then_another_judge(task, grpo):
    (task / "rules.txt").write_text("Refunds go to a.\n")
    (task / "some.csv").write_text("message,label\nMy money!,a\n")
    with service(systemone) as (url, bodies):
        asking = "judge", "ask", "test.jsonl", "--judge=systemone:m", f"--url={url}", "--cache=cache"
        for guidance in ([], *[["--guidelines=rules.txt", "--examples=some.csv"]] * 2):
            assert grpo(*asking, *guidance)[0] == 0
    shown = "Guidelines:\nRefunds go to a.\n\nExample: My money!\nIts answer: a\n\nNow the text to judge:\nCase 1"
    assert len(bodies) == 12 and all(body["state"].startswith(shown) for body in bodies[6:])


def test_the_chat_route_needs_the_key_and_a_question():
    question = {"late": Decision(instructions="Late?")}
    for app, key, error in (
        (make_app(MockJudge(), "right", question), "wrong", openai.AuthenticationError),
        (make_app(MockJudge(), "right"), "right", openai.BadRequestError),
    ):
        with serving(app) as url, pytest.raises(error):
            client = openai.OpenAI(base_url=url, api_key=key)
            client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi."}])


def test_the_servers_key_is_not_sent_to_its_judge(student, task, grpo, monkeypatch):
    seen = []

    async def answer(body, request):
        seen.append(request.headers.get("Authorization"))
        return await systemone(body)

    async def calibrate(cascade, *_):
        await cascade.judge.ask("Hi", {"late": Decision(instructions="Late?")})
        return {}

    monkeypatch.setattr(deploy.Cascade, "calibrate", calibrate)
    monkeypatch.setattr(deploy, "calibration_sample", lambda *_: [])
    monkeypatch.setattr(deploy, "_listen", lambda *_: asyncio.sleep(0))
    with service(answer) as (url, _):
        for variable in ("GRPO_API_KEY", "GRPO_API_KEY_127_0_0_1"):
            monkeypatch.setenv("GRPO_API_KEY", "for-clients")
            monkeypatch.setenv(variable, "a-key")
            flags = "--fallback=systemone:m", f"--url={url}", f"--cache={variable}", "--calibration=test.jsonl"
            assert grpo("serve", student, *flags)[0] == 0
    assert seen == [None, "Bearer a-key"]


def test_a_request_with_many_questions_lets_another_in_between_them(student, monkeypatch):
    order, answers = [], Student.answers
    monkeypatch.setattr(Student, "answers", lambda self, ask: order.extend(p.state for p in ask) or answers(self, ask))

    async def both():
        served, questions = Student(str(student)), {f"q{n}": Decision(instructions=f"{n}?") for n in range(4)}
        await asyncio.gather(served.ask("many", questions), served.ask("one question", {"q": questions["q0"]}))

    asyncio.run(both())
    assert order == ["many", "one question", "many", "many", "many"]


def test_a_stop_finishes_the_answers_under_way_and_drops_what_is_half_sent(capsys):
    head = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\n"
    head += b"Content-Type: application/json\r\nContent-Length: 14\r\n\r\n"
    asked = asyncio.Event()

    class Slow(MockJudge):
        async def ask(self, state, questions):
            asked.set()
            await asyncio.sleep(1.2)  # Longer than a slow client is given
            return await super().ask(state, questions)

    async def run():
        app = make_app(Slow(), questions={"late": Decision(instructions="Late?")})
        server = asyncio.create_task(deploy._listen(app, "slow", "127.0.0.1", 0))
        while not (found := re.search(r":(\d+)/v1", capsys.readouterr().err)):
            await asyncio.sleep(0.01)
        streams = [await asyncio.open_connection("127.0.0.1", int(found[1])) for _ in range(3)]
        for (_, writer), sent in zip(streams, (head[:30], head + b'{"sta', head + b'{"state": "a"}'), strict=True):
            writer.write(sent)
        await asked.wait()
        server.cancel()
        replies = [await reader.read() for reader, _ in streams]
        await asyncio.wait([server])
        for _, writer in streams:
            writer.close()
        return replies

    # Had it waited for the body, the second would have got a 408.
    assert [reply[:12] for reply in asyncio.run(run())] == [b"", b"", b"HTTP/1.1 200"]


@pytest.mark.usefixtures("in_empty_folder")
def test_openais_client_gets_the_answers_of_predict(sorter):
    texts = [mixed(n) for n in range(12)]
    write("in.csv", [("text",), *((text,) for text in texts)])
    launch.predict(sorter, "in.csv", "out.csv")
    with grpo_serve(sorter) as url:
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)

        def ask(content, **options):
            earlier = [{"role": "user", "content": "2 oooo"}, {"role": "assistant", "content": "a"}]
            messages = [{"role": "system", "content": "Sort."}, *earlier, {"role": "user", "content": content}]
            return client.chat.completions.create(model="any", messages=messages, temperature=0, **options)

        for text, row in zip(texts, read("out.csv"), strict=True):
            reply = ask(f" {text}\n")
            assert json.loads(reply.choices[0].message.content) == {"choice": row["answer"]}
            assert reply.probabilities["answer"][row["answer"]] == pytest.approx(float(row["probability"]), abs=1e-4)
        chunks = list(ask([{"type": "text", "text": "1 xxxx"}], stream=True, stream_options={"include_usage": True}))
        assert chunks[0].choices[0].delta.content == '{"choice": "b"}' and chunks[-1].usage.prompt_tokens > 0
        assert [model.id for model in client.models.list()] == ["run"]
        assert json.load(urllib.request.urlopen(url.replace("/v1", "/health"))) == {"status": "ok"}
        for content, complaint in ((" ", "empty"), ([{"type": "image_url"}], "Only text"), ("o" * 600, "at most 512")):
            with pytest.raises(openai.BadRequestError, match=complaint):
                ask(content)
        request = urllib.request.Request(
            f"{url}/systemone", b'{"state": "1 xxxx"}', {"Content-Type": "application/json"}
        )
        assert json.load(urllib.request.urlopen(request))["answers"]["answer"]["choice"] == "b"
