"""What a release stored still opens. `make.py` wrote the fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from launch.cli import main
from launch.student.lineage import Lineage
from problems import read_problems
from tests import tiny
from tests.services import grpo_serve, outcomes

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / "2c14cf8.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


def change(folder):
    return tiny.flat(tiny.load(folder)) - tiny.flat(tiny.load("base"))


@pytest.mark.parametrize(("settings", "prefix"), [("typed.toml", ""), ("plain.toml", "plain-")])
def test_an_interrupted_run_ends_as_the_release_ended_it(settings, prefix, capsys):
    assert main(["train", settings, f"--out={prefix}interrupted"]) == 0
    assert "at step 2 of 4" in capsys.readouterr().err
    assert tiny.relative_error(change(f"{prefix}interrupted/model"), change(f"{prefix}finished/model")) < 1e-2
    resumed, whole = (tiny.lines(Path(prefix + run, "metrics.jsonl")) for run in ("interrupted", "finished"))
    assert [step["reward"] for step in resumed] == pytest.approx([step["reward"] for step in whole])
    assert read(f"{prefix}interrupted/eval.json")["after"] == read(f"{prefix}finished/eval.json")["after"]


def test_the_same_settings_and_split_train_as_they_did(monkeypatch):
    monkeypatch.setattr("launch.prepare.data.read_lineage", lambda _: Lineage(split=1))
    assert main(["train", "typed.toml", "--out=again"]) == 0
    assert tiny.relative_error(change("again/model"), change("finished/model")) < 1e-2
    logged = [tiny.lines(Path(run, "metrics.jsonl"))[0] for run in ("again", "finished")]
    assert logged[0].keys() >= logged[1].keys()


@pytest.mark.parametrize(("run", "settings"), [("finished", []), ("adapter", ["--set=train.lora_r=2"])])
def test_a_finished_run_is_recognised_and_left_as_it_is(run, settings):
    def model_files():
        return {path.name: path.read_bytes() for path in Path(run, "model").iterdir()}

    kept, result = model_files(), read(f"{run}/eval.json")
    assert main(["train", "typed.toml", f"--out={run}", *settings]) == 0
    assert model_files() == kept
    assert read(f"{run}/eval.json")["after"].items() >= result["after"].items()


@pytest.mark.parametrize(
    ("model", "scored"), [("finished", "finished"), ("export", "finished"), ("adapter", "adapter")]
)
def test_a_student_gives_the_replies_and_probabilities_that_it_gave(model, scored):
    assert main(["eval", model, "problems.jsonl", "--out=now.json"]) == 0
    expected = read(f"{scored}.json")["rows"]
    for now, was in zip(read("now.json")["rows"], expected, strict=True):
        assert now["text"] == was["text"] and now["probabilities"] == pytest.approx(was["probabilities"], abs=1e-4)
    assert main(["compare", f"{scored}.json", "now.json"]) == 0

    problem = read_problems("problems.jsonl")[0]
    with grpo_serve(model) as url:
        (verdict,) = outcomes([problem.state], {"team": problem.question}, spec="systemone:any", url=url)
    assert verdict.answers["team"] == pytest.approx(expected[0]["probabilities"], abs=1e-4)


def test_runs_export_and_report():
    assert main(["export", "finished", "--out=export", "--force"]) == 0
    assert torch.equal(change("export"), change("finished/model"))
    assert main(["export", "adapter", "--out=merged"]) == 0
    merged = PeftModel.from_pretrained(tiny.load("base"), "adapter/model").merge_and_unload()
    assert torch.equal(tiny.flat(tiny.load("merged")), tiny.flat(merged))
    for run in ("finished", "interrupted", "plain-finished"):
        Path(run, "report.html").unlink(missing_ok=True)
        assert main(["report", run]) == 0 and "<svg" in Path(run, "report.html").read_text()
    assert main(["compare", "finished/eval-before.json", "finished"]) == 0


def test_a_cache_replays_and_a_certificate_still_binds(capsys):
    assert main(["judge", "certify", "problems.jsonl", "--judge=replay", "--cache=cache.jsonl", "--out=now.json"]) == 0
    assert read("now.json") | {"file": "problems.jsonl"} == read("certificate.json")
    assert main(["train", "typed.toml", "--out=trusting", "--set=judge.certificate=certificate.json"]) == 2
    assert "the judge was refused a certificate" in capsys.readouterr().err
