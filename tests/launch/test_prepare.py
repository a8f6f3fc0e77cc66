from problems import read_problems


def test_a_table_becomes_clean_training_and_held_out_files(grpo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "all.csv").write_text("text;team\n" + "".join(f"Case {n};{'ab'[n % 2]}\n" for n in range(20)))
    flags = ["all.csv", "--state=text", "--question=Team?", "--out=all.jsonl"]
    assert "show the student the answer" in grpo("problems", "import", *flags, "--label=Text")[2]
    assert "20 labelled (a 10, b 10)" in grpo("problems", "import", *flags, "--label=team")[1]
    assert "4 labelled (a 2, b 2)" in grpo("problems", "split", "all.jsonl")[1]
    assert grpo("problems", "check", "all.train.jsonl", "all.test.jsonl")[0] == 0
    _, out, err = grpo("problems", "decontaminate", "all.jsonl", "--against=all.test.jsonl", "--out=clean.jsonl")
    assert "4 removed" in out and len(err.splitlines()) == 4
    assert read_problems("clean.jsonl") == read_problems("all.train.jsonl")
