import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
MAY_IMPORT = {
    "launch": {"evaluation", "problems", "judge", "grpo", "grpo_kernels"},
    "evaluation": {"problems", "judge"},
    "problems": {"judge"},
    "judge": set(),
    "grpo": {"grpo_kernels"},
    "grpo_kernels": set(),
}
# Inside a folder, from the top down. A part imports only those on lower lines.
LAYERS = {
    "grpo": [
        "as_trl minimal",
        "api",
        "run",
        "objectives",
        "trainer",
        "tasks",
        "sampling rewards prompts",
        "interfaces",
        "model",
        "config",
        "records errors background",
    ],
    "launch": ["cli", "modal export deploy", "pipeline", "prepare", "settings recipes", "student"],
    "problems": ["rewards prepare", "label verifiers parse", "io prompt", "plain", "record"],
    "evaluation": [
        "render trust ranking",
        "compare text",
        "exam result",
        "baselines",
        "outcomes probabilities",
    ],
}


def folder_of(package):
    return ROOT / ("kernels/grpo_kernels" if package == "grpo_kernels" else package)


def sources(package):
    files = set(folder_of(package).rglob("*.py")) - {ROOT / "grpo/__main__.py"}
    assert files
    return sorted(files)


def imports(path):
    """The dotted name of all that a file imports, wherever in the file."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_downward_only_and_never_to_trl(package):
    forbidden = {*MAY_IMPORT, "trl", "tests", "benchmarks"} - MAY_IMPORT[package] - {package}
    for path in sources(package):
        assert not {name.split(".")[0] for name in imports(path)} & forbidden, path


@pytest.mark.parametrize("package", LAYERS)
def test_imports_go_downward_inside_a_folder_too(package):
    depth = {part: number for number, layer in enumerate(LAYERS[package]) for part in layer.split()}
    for path in set(sources(package)) - {ROOT / package / "__init__.py"}:
        part = path.relative_to(ROOT / package).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith(f"{package}.")} - {part}
        assert part in depth, f"give {part} a place in LAYERS"
        assert all(depth[other] > depth[part] for other in used), path


def test_the_source_does_not_grow():
    """The aim is 23,000 lines. Until that is reached, lower these limits as the source shrinks."""
    files = [path for package in MAY_IMPORT for path in folder_of(package).rglob("*.py")]
    assert sum(len(path.read_text().splitlines()) for path in files) <= 29_791 and len(files) <= 225


def test_no_folder_has_more_than_15_files():
    sizes = Counter(path.parent for package in MAY_IMPORT for path in folder_of(package).rglob("*.py"))
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def reached_from(path, seen):
    """The files of the trainer's package that it imports, directly or through others."""
    seen.add(path)
    for name in (name for name in imports(path) if name.startswith("grpo.")):
        for module in (name, name.rpartition(".")[0]):
            file = ROOT / f"{module.replace('.', '/')}.py"
            if file.is_file() and file not in seen:
                reached_from(file, seen)
    return seen


def test_the_trainer_stays_short_and_needs_little():
    path = ROOT / "grpo/trainer.py"
    assert len(path.read_text().splitlines()) <= 220
    assert len(reached_from(path, set())) <= 26


def test_only_the_command_line_reads_flags_or_prints_results():
    for path in (path for package in MAY_IMPORT for path in sources(package) if path.parent.name != "cli"):
        if path.name == "minimal.py":  # It is a program of its own.
            continue
        calls = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)]
        prints = [call for call in calls if getattr(call.func, "id", "") == "print"]
        assert not any(name.startswith("argparse") for name in imports(path)), path
        relays = path.name in ("container.py", "maths_worker.py")  # Their output is a pipe to another process.
        assert relays or all("file" in {keyword.arg for keyword in call.keywords} for call in prints), path


def test_hugging_faces_kernels_package_is_not_hidden_by_our_folder():
    import kernels

    assert hasattr(kernels, "get_kernel")
