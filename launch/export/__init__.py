"""A trained model or a task, written out for other programs.

An export lists its files, so that replacing it never deletes or overwrites anything of the user's.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpo.errors import SetupError
from grpo.run.files import read_json, replacing, write_json

LISTING, VERSION = "export.json", 1
EDITABLE = ("README.md", "Modelfile", "pyproject.toml")  # Those that a user may well have added to


def check_free(folder: Path, force: bool) -> None:
    if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise SetupError(f"{blocking} is a file, and --out needs a folder")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise SetupError("--out cannot be the working folder, or hold it")
    ours, hashes = [], {}
    with suppress(SetupError, KeyError):
        listed = read_json(folder / LISTING, VERSION)
        ours, hashes = [LISTING, *listed["files"]], listed.get("hashes", {})
    if others := [name for name in _files(folder) if name not in ours]:
        raise SetupError(f"{folder} holds {others[0]}, which no export wrote. Choose another folder.")
    if edited := [name for name, now in _hashes(folder).items() if hashes.get(name, now) != now]:
        raise SetupError(f"{folder / edited[0]} has been edited. Move it away, or choose another folder.")
    if ours and not force:
        raise SetupError(f"{folder} holds an earlier export. Choose another folder, or pass --force.")


@contextmanager
def exporting(folder: Path, force: bool) -> Iterator[Path]:
    with replacing(folder.resolve()) as partial:
        yield partial
        check_free(folder, force)  # Something may have been put there meanwhile.
        write_json(partial / LISTING, {"version": VERSION, "files": _files(partial), "hashes": _hashes(partial)})
        outdated = set(_files(folder)) - set(_files(partial))
    for name in outdated:
        (folder / name).unlink()


def _hashes(folder: Path) -> dict[str, str]:
    paths = filter(Path.is_file, (folder / name for name in EDITABLE))
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
