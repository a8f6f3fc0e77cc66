import json
import shutil

import pytest

import launch
from evaluation import result
from evaluation.outcomes import Generated, outcome_of
from problems import Problem
from tests.services import completion, service, systemone

SO = {"type": "decision", "instructions": "So?"}
MANY = [Problem(state=str(n), question=SO, label=n % 2 == 0) for n in range(200)]


def scored(grpo, *arguments):
    status, out, err = grpo("eval", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_a_run_is_scored_as_its_training_scored_it_and_more(task, student, grpo):
    found = scored(grpo, student, "test.jsonl", "--judge=mock", "--samples=4", "--max-tokens=24", "--out=e.json")
    overall, trained = found["overall"], json.loads((student / "eval.json").read_text())["after"]
    assert {key: overall[key] for key in trained} == trained
    assert set(found["by_kind"]) == {"choice", "decision", "score"} and overall["order_flips_n"] == 2
    rows = json.loads((task / "e.json").read_text())["rows"]
    wrong = [row["probabilities"]["0"] for row in rows if row["kind"] == "score"]
    assert overall["ranked_probability_score"] == pytest.approx(sum(p**2 for p in wrong) / 2)
    assert overall["pass_at"]["1"] == pytest.approx(sum(row["sampled"].count(row["label"]) for row in rows) / 24)
    assert "Within noise" in grpo("compare", student, "e.json")[1]
    assert "Brier score" in grpo("eval", student, "test.jsonl")[1]
    assert grpo("eval", student, "test.jsonl", "--out=train.jsonl")[0] == 2


def test_endpoints_are_scored_with_their_cost_and_their_liking_for_the_first_option(task, grpo):
    async def first_option(body, _):
        _, found, options = body["messages"][0]["content"].partition("Options: ")
        return completion({"choice": options[0]} if found else "I cannot say.")

    with service(first_option) as (url, _):
        found = scored(grpo, "chat:m", "test.jsonl", f"--url={url}", "--set=input_price=1", "--set=output_price=0")
    assert found["overall"]["order_flips"] == 1 and found["overall"]["malformed"] == {"not_json": 4}
    assert found["overall"]["brier"] is None and found["usage"]["cost"] == pytest.approx(8 * 100 / 1e6)
    with service(systemone) as (url, _):
        overall = scored(grpo, "systemone:m", "test.jsonl", f"--url={url}", "--judge=mock")["overall"]
    assert (overall["agreement"], overall["order_flips"]) == (1, 0) and overall["brier"] > 0


@pytest.fixture
def saved(tmp_path):
    def save(right, other=None, problems=MANY, settings=()):
        """An evaluation in which the first `right` problems are right. The rest get `other`, or the wrong answer."""
        texts = [json.dumps({"decision": problem.label == (n < right)}) for n, problem in enumerate(problems)]
        replies = [Generated(other if other and n >= right else text, False) for n, text in enumerate(texts)]
        outcomes = [outcome_of(problem, reply, None, ()) for problem, reply in zip(problems, replies, strict=True)]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(result.stored("m", problems, outcomes, dict(settings))))
        return path

    return save


@pytest.mark.parametrize(
    ("rights", "verdict"),
    [
        ([140], "improved but not replicated"),
        ([140, 150], "improved"),
        ([180, 101], "improved but not replicated"),
        ([102], "within noise"),
        ([60], "worse"),
    ],
)
def test_the_verdict_of_a_comparison(rights, verdict, saved, grpo):
    paths = [saved(100), *map(saved, rights)]
    found = json.loads(grpo("compare", *paths, "--json")[1])
    assert found["verdict"] == verdict and grpo("compare", *paths)[1].endswith(f"{verdict.capitalize()}.\n")
    assert found["difference"] == pytest.approx((sum(rights) / len(rights) - 100) / 200)
    assert found["noise_floor"] == (pytest.approx(abs(rights[0] - rights[1]) / 200) if rights[1:] else None)


def test_a_behaviour_that_was_not_trained_is_reported(saved, grpo):
    changes = json.loads(grpo("compare", saved(100), saved(140, "I'm sorry, I can't help with that."), "--json")[1])
    assert changes["behaviours"]["refusals"]["difference"] == 0.3 and changes["behaviours"]["refusals"]["changed"]
    assert not any(
        c["changed"] for c in json.loads(grpo("compare", saved(9), saved(10), "--json")[1])["behaviours"].values()
    )


def test_unlike_evaluations_are_refused(saved, grpo):
    flaky = saved(100)
    flaky.write_text(json.dumps(json.loads(flaky.read_text()) | {"failed": 3}))
    for others, message in [
        ([saved(100, problems=MANY[1:])], "different problems"),
        ([saved(100, settings={"max_tokens": 5})], "differ in max_tokens"),
        ([saved(200), saved(200, problems=MANY[::-1])], "given twice"),
        ([flaky], "3 requests failed"),
    ]:
        status, _, err = grpo("compare", saved(100), *others)
        assert status == 2 and message in err


def test_one_key_is_never_sent_to_both_a_model_and_its_judge_on_other_hosts(task, grpo, monkeypatch):
    monkeypatch.setenv("GRPO_API_KEY", "secret-key-123456")
    with service(systemone) as (url, bodies):
        judge = "--judge=systemone:j", f"--judge-url={url.replace('127.0.0.1', 'localhost')}"
        status, _, err = grpo("eval", "systemone:m", "test.jsonl", f"--url={url}", *judge)
    assert status == 2 and "GRPO_API_KEY would go to" in err and not bodies


def test_the_cap_is_on_what_a_model_and_its_judge_spend_together(task, grpo):
    with service(systemone) as (url, bodies):  # Each request costs $0.001.
        both = "systemone:m", "test.jsonl", f"--url={url}", "--judge=systemone:j", f"--judge-url={url}"
        found = scored(grpo, *both)
        assert (found["usage"]["requests"], found["judge_usage"]["requests"]) == (8, 6)
        bodies.clear()
        status, _, err = grpo("eval", *both, settings=["max_cost=0.0095"])
    assert status == 2 and "reaches the cap" in err and len(bodies) == 10


def test_an_export_knows_its_training_rows_without_its_run_and_says_so_if_it_does_not(task, student, grpo, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(task / "cache"))
    shutil.copytree(student, "run")
    assert grpo("export", "run", "--out=export")[0] == 0
    shutil.rmtree("run")
    (task / "all.jsonl").write_text((task / "train.jsonl").read_text() + (task / "test.jsonl").read_text())
    found = launch.evaluate("export", "all.jsonl", max_tokens=2)
    assert (found["overall"]["n"], found["warnings"]) == (6, [])
    shutil.rmtree("cache")
    assert "no record of its earlier training" in launch.evaluate("export", "all.jsonl", max_tokens=2)["warnings"][0]
    verdict = launch.train("task.toml", {"train.model": "export", "train.max_steps": 1})["verdict"]
    assert "no record of its earlier training" in verdict
