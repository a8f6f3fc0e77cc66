"""A trained model or a task, written out for other programs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from grpo.errors import SetupError
from grpo.run.files import read_json, replacing, write_json

# A folder that an export writes. It lists its own files, so that replacing it never deletes any others.

LISTING, VERSION = "export.json", 1


def check_free(folder: Path, force: bool) -> None:
    if blocking := next((path for path in (folder, *folder.parents) if path.is_file()), None):
        raise SetupError(f"{blocking} is a file, and --out needs a folder")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise SetupError("--out cannot be the working folder, or hold it")
    ours: list[str] = []
    with suppress(SetupError, KeyError):
        ours = [LISTING, *read_json(folder / LISTING, VERSION)["files"]]
    if others := [name for name in _files(folder) if name not in ours]:
        raise SetupError(f"{folder} holds {others[0]}, which no export wrote. Choose another folder.")
    if ours and not force:
        raise SetupError(f"{folder} holds an earlier export. Choose another folder, or pass --force.")


@contextmanager
def exporting(folder: Path, force: bool) -> Iterator[Path]:
    with replacing(folder.resolve()) as partial:
        yield partial
        check_free(folder, force)  # Something may have been put there meanwhile.
        write_json(partial / LISTING, {"version": VERSION, "files": _files(partial)})
        outdated = set(_files(folder)) - set(_files(partial))
    for name in outdated:
        (folder / name).unlink()


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
