"""A task's problems, tools and reward, as a package that `verifiers` can load."""

import json
import keyword
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import judge
import problems
from grpo.errors import SetupError
from grpo.run.files import write_json
from launch.export import check_free, exporting
from launch.prepare.data import TaskData
from launch.settings import RECIPES
from launch.settings.load import CODE, leaves
from launch.settings.schema import TaskSettings
from problems.io import code
from problems.plain import Item
from problems.prompt import student_prompt
from problems.record import Problem
from problems.verifiers.marking import conversation

VERSION, MANIFEST = 1, "environment.json"
TAKEN = {"harbor", "nemo_gym", "openenv", "textarena", "verifiers", "problems", "judge", *sys.stdlib_module_names}
PROJECT = """[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "0.1.0"
requires-python = ">=3.11"
# Add what your own tools and verifiers import.
dependencies = ["verifiers>=0.4,<0.5", "chardet>=7.8", "filelock>=3.30", "orjson", "tqdm",
    "jsonschema>=4.18", "math-verify>=0.9", "pydantic>=2.10"]

[tool.setuptools]
packages = ["{package}"]
package-data = {{ {package} = ["**/*"] }}
"""


def export_environment(task: TaskSettings, data: TaskData, out: Path, force: bool) -> None:
    name = out.resolve().name
    package = name.replace("-", "_")
    if not re.fullmatch("[a-z][a-z0-9_]*", package) or package in TAKEN or keyword.iskeyword(package):
        raise SetupError(f"--out also names the package, and {name!r} cannot. Choose one like refunds-env.")
    reward = task.reward
    judged = reward.imitates_judge and (reward.imitation or reward.score_within or reward.confidence)
    if reward.reviews or (data.typed and judged):
        advice = 'Remove its checks, and for typed problems set reward.teacher = "labels".'
        raise SetupError(f"this reward needs a judge, which cannot be exported. {advice}")
    if not data.typed and not reward.verifiers:
        raise SetupError("there is no verifier to export")
    check_free(out, force)

    def row(item: Item) -> dict[str, Any]:
        if isinstance(item, Problem):
            return {"id": item.id, "prompt": student_prompt(item, fields=reward.fields), "record": item.record()}
        record = {**item.columns, "prompt": item.prompt}
        return {"id": item.id, "prompt": conversation(item.prompt, []), "record": record}

    with exporting(out, force) as folder:
        home, ignore = folder / package, shutil.ignore_patterns("__pycache__")
        shutil.copytree(RECIPES / "environment", home, ignore=ignore)
        for module in (judge, problems):
            shutil.copytree(Path(str(module.__file__)).parent, home / "library" / module.__name__, ignore=ignore)
        exported = _with_code(task.model_dump(mode="json"), home)
        manifest = {"typed": data.typed, "reward": exported["reward"], "tools": exported["problems"]["tools"]}
        write_json(home / MANIFEST, {"version": VERSION, **manifest})
        for split, items in (("train", data.train), ("test", data.held_out)):
            (home / f"{split}.jsonl").write_text("".join(json.dumps(row(item)) + "\n" for item in items))
        (folder / "pyproject.toml").write_text(PROJECT.format(name=name, package=package))


def _with_code(settings: dict[str, Any], home: Path) -> dict[str, Any]:
    """Copies in the user's files, with what they import from beside them, and points the settings at the copies."""
    folders: dict[Path, str] = {}
    for key, holder, place in leaves(settings):
        if CODE.fullmatch(key) and (file := code.file_of(holder[place])):
            folder = folders.setdefault(file.parent.resolve(), f"code_{len(folders)}")
            for path in code.with_imports(file):
                (copy := home / folder / path.relative_to(file.parent)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            holder[place] = code.moved(holder[place], f"<environment>/{folder}/{file.name}")
    return settings
