import json

import pytest

from benchmarks import checkup
from benchmarks.checkup import Part, check_up


def test_every_part_is_recorded_whatever_becomes_of_the_others(tmp_path):
    # What it starts holds the output open too, so the part would not end unless that were killed with it.
    hangs = (
        "import subprocess, sys; print('begun'); subprocess.run([sys.executable, '-c', 'import time; time.sleep(600)'])"
    )
    codes = {"fails": ("raise OSError('no driver')", 60), "hangs": (hangs, 2), "works": ("print('fine')", 60)}
    check_up([Part(name, ["-c", code], limit) for name, (code, limit) in codes.items()], tmp_path / "out.json")
    parts = json.loads((tmp_path / "out.json").read_text())["parts"]
    found = [(part["status"], part["output"][-1]) for part in parts]
    assert found == [("failed", "OSError: no driver"), ("out of time", "begun"), ("passed", "fine")]


def test_an_old_or_missing_package_is_named_before_any_part_runs(tmp_path, monkeypatch, capsys):
    def version(name, installed=checkup.metadata.version):
        return {"transformers": "5.17.0", "torch": "2.11.0+cu128"}.get(name) or installed(name.replace("trl", "absent"))

    assert checkup.missing_packages() == []
    monkeypatch.setattr(checkup.metadata, "version", version)
    monkeypatch.setattr("sys.argv", ["checkup", "--out", str(tmp_path / "out.json")])
    with pytest.raises(SystemExit, match="2"):
        checkup.main()
    old, missing, *advice = capsys.readouterr().err.splitlines()
    assert (
        old.startswith("transformers is 5.17.0") and missing == "trl==1.20.0 is missing" and "pip install" in advice[1]
    )
    assert not (tmp_path / "out.json").exists()


@pytest.mark.slow
def test_the_whole_check_up_on_a_tiny_model(tmp_path, monkeypatch):
    out = tmp_path / "out.json"
    monkeypatch.setattr("sys.argv", ["checkup", "--model", "random:qwen3.5-tiny", "--scale", "1", "--out", str(out)])
    assert checkup.main() == 0
    printed = out.read_text()
    assert all(words in printed for words in ("one pass a prompt", "times as fast as TRL", "A step takes"))
