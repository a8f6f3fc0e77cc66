"""What a release stored still opens. `make.py` wrote the fixtures."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from grpo.run import migrate
from grpo.run.folder import RunFolder
from judge.thinking import spoken
from launch.cli import main
from launch.pipeline.entries import read_entries
from launch.prepare.judges import standing
from launch.student.lineage import Lineage, read_lineage
from problems import read_problems
from tests import tiny
from tests.services import grpo_serve, outcomes

HERE = Path(__file__).parent
only_since_bac12d5 = pytest.mark.parametrize("release", ["bac12d5"], indirect=True)


@pytest.fixture(autouse=True, params=["2c14cf8", "bac12d5"])
def release(request, tmp_path, monkeypatch):
    shutil.unpack_archive(HERE / f"{request.param}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def read(path):
    return json.loads(Path(path).read_text())


def change(folder):
    return tiny.flat(tiny.load(folder)) - tiny.flat(tiny.load("base"))


def model_files(run):
    return {path.name: path.read_bytes() for path in Path(run, "model").iterdir()}


def assert_ended_alike(prefix):
    assert tiny.relative_error(change(f"{prefix}interrupted/model"), change(f"{prefix}finished/model")) < 1e-2
    resumed, whole = (tiny.lines(Path(prefix + run, "metrics.jsonl")) for run in ("interrupted", "finished"))
    assert [step.get("reward") for step in resumed] == pytest.approx([step.get("reward") for step in whole])


def resume(settings, prefix, capsys):
    assert main(["train", settings, f"--out={prefix}interrupted"]) == 0
    assert "at step 2 of 4" in capsys.readouterr().err
    assert_ended_alike(prefix)
    now, then = (read(f"{prefix}{run}/eval.json") for run in ("interrupted", "finished"))
    assert {key: now["after"][key] for key in then["after"]} == approximately(then["after"])
    return now, then


def approximately(scores):
    """Intervals may come from another library by now."""
    return {key: pytest.approx(value) if isinstance(value, list) else value for key, value in scores.items()}


@pytest.mark.parametrize(("settings", "prefix"), [("typed.toml", ""), ("plain.toml", "plain-")])
def test_an_interrupted_run_ends_as_the_release_ended_it(settings, prefix, capsys):
    resume(settings, prefix, capsys)


def test_a_run_of_the_release_and_a_new_seed_of_it_are_compared_as_seeds():
    assert main(["train", "typed.toml", "--out=today", "--set=train.seed=7", "--set=train.trust_region=0"]) == 0
    then, now = read_entries([Path("finished"), Path("today")])
    assert then.settings == now.settings and now.settings["training_rows"]


@only_since_bac12d5
def test_a_run_from_a_table_keeps_its_teacher_and_its_looks(capsys):
    now, then = resume("table.toml", "table-", capsys)
    assert [report["by"] for report in now["judge"]["corrections"]] == ["similar texts"]
    assert now["judge"]["corrections"] == then["judge"]["corrections"]
    assert read("table-interrupted/development.json")["looks"] == read("table-finished/development.json")["looks"]
    assert main(["train", "table.toml", "--out=fresh"]) == 0 and not read("fresh/eval.json")["judge"]["corrections"]


@only_since_bac12d5
def test_an_anchored_run_keeps_its_looks(capsys):
    resume("anchored.toml", "anchored-", capsys)
    now, then = (read(f"anchored-{run}/anchor.json")["looks"] for run in ("interrupted", "finished"))
    assert [look["step"] for look in now] == [0, 2, 4] and now == list(map(pytest.approx, then))


@only_since_bac12d5
def test_a_sharded_checkpoint_resumes_on_one_process_unless_its_reward_is_edited():
    Path("edited.py").write_text(Path("script.py").read_text().replace("SCALE = 10", "SCALE = 20"))
    with pytest.raises(ValueError, match="other code for long"):
        runpy.run_path("edited.py")["train"]("sharded-interrupted")
    runpy.run_path("script.py")["train"]("sharded-interrupted")
    assert_ended_alike("sharded-")


def test_the_same_settings_and_split_train_as_they_did(monkeypatch):
    split = RunFolder("finished").read("config")["split"]
    monkeypatch.setattr("launch.prepare.data.read_lineage", lambda _: Lineage(split=split))
    assert main(["train", "typed.toml", "--out=again"]) == 0
    assert tiny.relative_error(change("again/model"), change("finished/model")) < 1e-2
    logged = [tiny.lines(Path(run, "metrics.jsonl"))[0] for run in ("again", "finished")]
    assert logged[0].keys() >= logged[1].keys()


@pytest.mark.parametrize(("run", "settings"), [("finished", []), ("adapter", ["--set=train.lora_r=2"])])
def test_a_finished_run_is_recognised_and_left_as_it_is(run, settings):
    kept, after = model_files(run), read(f"{run}/eval.json")["after"]
    assert main(["train", "typed.toml", f"--out={run}", *settings]) == 0
    assert model_files(run) == kept
    assert {key: read(f"{run}/eval.json")["after"][key] for key in after} == approximately(after)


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


def test_an_upgraded_file_has_every_key_of_todays(release):
    assert main(["train", "typed.toml", "--out=today", "--set=train.max_steps=1"]) == 0
    today, old = RunFolder("today"), RunFolder("finished")
    result, upgraded = read("today/eval.json"), old.read("eval")
    assert today.read("eval") == result and upgraded.keys() == result.keys()
    # A summary has a rating's measures only if they were taken, as it has those of free text.
    of_ratings = {"spearman", *(f"mean_absolute_error{ending}" for ending in ("", "_interval", "_n"))}
    assert all(upgraded[part].keys() == result[part].keys() - of_ratings for part in ("before", "after", "judge"))
    assert [stage["after"]["accuracy"] for stage in upgraded["stages"]] == [upgraded["after"]["accuracy"]]

    is_first = release == "2c14cf8"
    rules = [(folder.read("config")["split"], folder.read("config")["bias_rule"]) for folder in (old, today)]
    # The later release left a record beside the base model, whose rule of splitting a new run keeps.
    assert rules == ([(1, 1), (3, 2)] if is_first else [(2, 1), (2, 2)])
    assert migrate.student(read("finished/model/student.json"))["frames_replies"] is not is_first
    assert migrate.student(card := read("today/model/student.json")) == card
    assert (read_lineage("finished").known, read_lineage("export").split) == (not is_first, 1 if is_first else 2)
    for row in read("finished/eval-after.json")["rows"]:
        row = migrate.reply(row, spoken)
        assert (row["truncated"], row["answer_length"]) == (row["failure"] == "cut_off", len(row["text"]))


def test_a_certificate_from_before_the_rule_on_chance_certifies_nothing_at_a_low_bar():
    problems = read_problems("problems.jsonl")
    for bar, status in ((0.55, "insufficient"), (0.8, "certified")):
        Path("low.json").write_text(json.dumps(read("certificate.json") | {"status": "certified", "bar": bar}))
        assert standing(Path("low.json"), "mock", problems)[0] == status
