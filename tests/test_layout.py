import ast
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


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_downward_only_and_never_to_trl(package):
    files = list((ROOT / ("kernels/grpo_kernels" if package == "grpo_kernels" else package)).rglob("*.py"))
    assert files
    forbidden = {*MAY_IMPORT, "trl", "tests", "benchmarks"} - MAY_IMPORT[package] - {package}
    for path in set(files) - {ROOT / "grpo/__main__.py"}:
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            names += [node.module] if isinstance(node, ast.ImportFrom) else []
            assert not {name.split(".")[0] for name in names} & forbidden, path


def test_hugging_faces_kernels_package_is_not_hidden_by_our_folder():
    import kernels

    assert hasattr(kernels, "get_kernel")
