import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from peft import PeftModel

from launch.prepare.checks import load_data
from launch.settings import RECIPES
from launch.settings.load import load_settings
from launch.student.card import StudentSpec, read_card, spec_for, spec_of
from launch.student.lineage import read_lineage
from problems import Problem, read_problems, write_problems
from problems.io import code
from problems.verifiers.marking import conversation
from tests import tiny

# Run where only `verifiers` and the exported package are installed.
SCORE = """
import asyncio, json, sys
import verifiers.v1 as vf

def message(turn):
    if turn["role"] == "tool":
        return vf.ToolMessage(tool_call_id="1", content=turn["content"])
    calls = [vf.ToolCall(id="1", name=c["name"], arguments=json.dumps(c["arguments"])) for c in turn.get("tool_calls", ())]
    return vf.AssistantMessage(content=turn.get("content"), tool_calls=calls or None)

async def main(name, episodes):
    tasks, scores = list(vf.load_taskset(vf.taskset_config_type(name)(id=name))), []
    for number, turns in episodes:
        nodes = [vf.MessageNode(message=message(t), parent=n - 1 if n else None, sampled=t["role"] != "tool") for n, t in enumerate(turns)]
        task = tasks[number]
        trace = vf.Trace(task=vf.TraceTask(type="Exercise", data=task.data), agent=vf.AgentInfo(config=vf.AgentConfig()), nodes=nodes)
        await task.score(trace)
        scores.append(trace.reward)
    from mcp.server.mcpserver import MCPServer
    server = MCPServer("tools")
    for toolset in task.toolsets(task.config):
        toolset.register(server)
    print(json.dumps([len(tasks), scores, [tool.name for tool in await server.list_tools()]]))

asyncio.run(main(*json.load(sys.stdin)))
"""  # noqa: E501


def test_an_adapter_is_merged_and_comes_with_a_card_and_a_modelfile(task, student, grpo):
    assert grpo("train", "task.toml", "--out=run", settings=["train.lora_r=4", "train.learning_rate=0.01"])[0] == 0
    assert grpo("export", "run", "--out=whole")[0] == 0
    ids, base = torch.tensor([[5, 60, 70]]), tiny.load(student / "model")
    before = base(ids).logits
    adapted = PeftModel.from_pretrained(base, "run/model")(ids).logits
    assert torch.allclose(tiny.load("whole")(ids).logits, adapted, atol=1e-4) and not torch.allclose(before, adapted)
    card, modelfile = Path("whole/README.md").read_text(), Path("whole/Modelfile").read_text()
    verdict = json.loads(Path("run/eval.json").read_text())["verdict"]
    assert "\n\n".join(verdict.splitlines()) in card and str(student) not in card
    assert 'PARAMETER stop "<end>"' in modelfile and r'{{ "<end>\n<turn>assistant\n" }}' in modelfile
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader("whole/model.gguf").tensors}
    keys = tiny.load("whole").model.layers[0].self_attn.k_proj.weight
    assert "FROM ./model.gguf" in modelfile and tensors["blk.0.attn_k.weight"][:3].tolist() == keys[[0, 4, 1]].tolist()
    assert not Path("whole/adapter_config.json").exists() and Path("whole/student.json").exists()
    assert [grpo("export", "run", *flags)[0] for flags in (["--out=whole"], ["--out=whole", "--force"])] == [2, 0]
    Path("whole/README.md").write_text(card + "Licence: mine.")
    assert "README.md has been edited" in grpo("export", "run", "--out=whole", "--force")[2]
    Path("whole/README.md").write_text(card)
    Path("whole/notes.txt").write_text("Mine.")
    for out in ("run/model", "whole", ".", "task.toml/x"):
        assert grpo("export", "run", f"--out={out}", "--force")[0] == 2


def test_a_reward_that_needs_a_judge_is_not_exported(grpo, tmp_path):
    status, _, err = grpo("problems", "export", "quickstart", f"--out={tmp_path}/env")
    assert status == 2 and "needs a judge" in err


def test_an_environment_holds_its_rows_and_code(grpo, tmp_path):
    assert grpo("problems", "export", "refunds", f"--out={tmp_path}/shop-env")[0] == 0
    home = tmp_path / "shop-env/shop_env"
    assert len(tiny.lines(home / "test.jsonl")) == 100 and str(RECIPES) not in (home / "environment.json").read_text()
    check = "import shared; print(shared.code.load(shared.SETTINGS['tools'][0])(1))"
    assert "The total is $17" in subprocess.check_output([sys.executable, "-c", check], cwd=home, text=True)


@pytest.mark.slow
def test_verifiers_loads_an_installed_environment_and_scores_as_we_do(grpo, tmp_path):
    assert grpo("problems", "export", "refunds", f"--out={tmp_path}/shop-env")[0] == 0
    assert grpo("problems", "export", "blend", "--task=mood", f"--out={tmp_path}/mood-env")[0] == 0
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = [python, "-m", "pip", "install", "-q", "verifiers==0.4.0", tmp_path / "shop-env", tmp_path / "mood-env"]
    subprocess.run(install, check=True)

    def theirs(name, episodes):
        return json.loads(
            subprocess.check_output([python, "-I", "-c", SCORE], input=json.dumps([name, episodes]).encode())
        )

    rows, episodes = load_data(load_settings("refunds")).pooled("train"), []
    for number, row in enumerate(rows[:10]):
        for names in (["refund"], ["look_up", "refund"], ["look_up", "escalate"]):
            calls = [{"name": name, "arguments": {"order": row.columns["reference"]}} for name in names]
            turns = [
                t for c in calls for t in ({"role": "assistant", "tool_calls": [c]}, {"role": "tool", "content": "."})
            ]
            episodes.append((number, [*turns, {"role": "assistant", "content": "Done."}]))
    reward = code.load(f"{RECIPES}/refunds/dollars.py:handled").as_reward("order")
    orders = [rows[number].columns["reference"] for number, _ in episodes]
    ours = reward(prompts=["?"] * 30, completions=[turns for _, turns in episodes], order=orders)
    assert theirs("shop-env", episodes) == [320, ours, ["look_up", "refund", "escalate"]] and sum(ours) == 10

    label = load_data(load_settings("blend")).tasks["mood"].train[0].label
    replies = [*(f'{{"score": {level}}}' for level in range(3)), "junk"]
    scores = theirs("mood-env", [(0, conversation([], text)) for text in replies])[1]
    assert scores == [*(1 - abs(level - label) / 2 for level in range(3)), -0.5]


def edit(path, change):
    change(found := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(found))


def test_a_student_keeps_the_questions_of_the_parent_whose_task_it_goes_on_with():
    def spec(parent, *wordings):
        problems = [Problem(state="Hi", question={"type": "decision", "instructions": words}) for words in wordings]
        return spec_for(problems, ["text"], parent)

    def asked(found):
        return {name: question.instructions for name, question in found.questions.items()}

    parent = spec(StudentSpec(), "App?", "Card?")
    assert asked(spec(parent, "Card?", "Loan?")) == {"q1": "App?", "q2": "Card?", "q3": "Loan?"}
    assert asked(spec(parent, "Card?")) == asked(parent) and asked(spec(parent, "Loan?")) == {"answer": "Loan?"}


def test_a_checkpoint_has_its_runs_card_and_not_its_temperature(student, tmp_path):
    shutil.copytree(student, run := tmp_path / "run")
    edit(run / "model/student.json", lambda card: card.update(temperature=2.0))
    assert read_card(str(next((run / "checkpoints").iterdir()))) == read_card(str(run)) | {"temperature": 1.0}


def test_eval_replaces_only_an_evaluation_even_if_another_file_appears_meanwhile(task, student, grpo, monkeypatch):
    mine, scoring = '{"version": 1, "rows": [["mine"]]}', ("eval", student, "test.jsonl", "--max-tokens=1")
    assert [grpo(*scoring, "--out=scores.json")[0] for _ in range(2)] == [0, 0]
    Path("mine.json").write_text(mine)
    monkeypatch.setattr("launch.cli.runs.evaluate", lambda *_, **__: {"written": Path("late.json").write_text(mine)})
    for name in ("mine.json", "late.json"):
        assert "holds something else" in grpo(*scoring, f"--out={name}")[2] and Path(name).read_text() == mine


def test_an_export_holds_neither_a_row_nor_its_hash(task, grpo, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(task / "cache"))
    rows = [
        Problem(state=f"Patient {n}", question={"type": "decision", "instructions": f"Mr {n // 2}'s gout?"}, label=True)
        for n in range(4)
    ]
    write_problems("train.jsonl", [*read_problems("train.jsonl"), *rows], overwrite=True)
    assert grpo("train", "task.toml", "--out=run", settings=["train.max_steps=1"])[0] == 0
    write_problems("train.jsonl", read_problems("train.jsonl")[1:12:3], overwrite=True)
    assert grpo("train", "task.toml", "--out=next", settings=["train.max_steps=1", "train.model=run"])[0] == 0
    shutil.copytree("run", "old")  # Whose card does not say which questions are public, and whose verdict quotes one
    edit("old/model/student.json", lambda card: card.pop("public"))
    edit("old/eval-before.json", lambda found: found["rows"].append(found["rows"][0] | {"question": "Mr 0's gout?"}))
    edit(
        "old/eval.json",
        lambda found: found["warnings"].append(f"it never says no to {rows[0].question.instructions!r}"),
    )
    for run, out in (("run", "shared"), ("next", "shared-next"), ("old", "shared-old")):
        status, _, err = grpo("export", run, f"--out={out}")
        contents = b" ".join(path.read_bytes() for path in Path(out).iterdir())
        secrets = ["Patient", "gout", str(task), *read_lineage(run).states]
        assert status == 0 and "leaves out 2 questions" in err
        assert not [secret for secret in secrets if secret.encode() in contents]
        assert [question.instructions for question in spec_of(read_card(out)).questions.values()] == [
            "Team?",
            "Late?",
            "Mood?",
        ]
    assert read_lineage("shared") == read_lineage("run") and read_lineage("shared").has(rows[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(task / "elsewhere"))
    for export in ("shared", "shared-next", "shared-old"):
        elsewhere = read_lineage(export)
        assert not (elsewhere.states or elsewhere.known) and elsewhere.never_asked(rows[0].question)


def test_a_folders_code_runs_only_if_the_command_asks(task, student, grpo, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(task / "modules"))
    monkeypatch.syspath_prepend(task / "modules")
    shutil.copytree(student, "run")
    Path("run/model/custom.py").write_text(
        f"open({str(task / 'ran')!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\nclass Custom(PreTrainedTokenizerFast): ...\n"
    )
    settings, tokenizer = Path("run/config.json"), Path("run/model/tokenizer_config.json")
    settings.write_text(settings.read_text().replace('"trust_remote_code": false', '"trust_remote_code": true'))
    auto_map = {"auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    tokenizer.write_text(json.dumps(json.loads(tokenizer.read_text()) | auto_map))
    status, _, err = grpo("export", "run", "--out=shared")
    assert status == 2 and "--trust-remote-code" in err
    grpo("eval", "run", "test.jsonl", "--max-tokens=1")
    grpo("train", "task.toml", "--dry-run", settings=["train.model=run"])
    assert not Path("ran").exists()
    assert grpo("export", "run", "--out=shared", "--trust-remote-code")[0] == 0 and Path("ran").exists()


def test_a_forced_export_stays_private_and_drops_its_old_files(task, student, grpo):
    Path("shared").mkdir(mode=0o700)
    Path("shared/export.json").write_text('{"version": 1, "files": ["old.json"]}')
    Path("shared/old.json").write_text("{}")
    Path("shared.partial").write_text("Mine.")
    assert grpo("export", student, "--out=shared", "--force")[0] == 0
    assert Path("shared").stat().st_mode & 0o777 == 0o700 and not Path("shared/old.json").exists()
    assert Path("shared.partial").read_text() == "Mine."
    context = json.loads(Path("shared/config.json").read_text())["max_position_embeddings"]
    assert f"PARAMETER num_ctx {context}\n" in Path("shared/Modelfile").read_text()
