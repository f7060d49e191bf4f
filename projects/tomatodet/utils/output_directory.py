"""The output guard that every command uses: default location, overwrite protection, lock and cleanup."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import TEMPORARY_PREFIX, atomic_path, create_unique_directory

RUNS_DIRECTORY = Path("runs")
# Maps each file that a command wrote, relative to the directory, to that command.
MANIFEST_NAME = ".tomatodet-outputs.json"
LOCK_NAME = ".tomatodet.lock"
# Holds the previous run's outputs until the current run has written something.
_BACKUP_NAME = ".tomatodet-previous"


@contextmanager
def open_output_directory(
    out: Path | str | None,
    command: str,
    outputs: Iterable[Path | str] = (),
    *,
    inputs: Iterable[Path | str] = (),
    data_root: Path | None = None,
    resume: bool = False,
    replaceable: Iterable[str] = (),
) -> Iterator[Path]:
    """Create, lock and yield a command's output directory.

    A run replaces all files of the same command's previous run, and no others. If it writes nothing, the
    previous files stay, and a directory that it created is removed.

    Args:
        out: The requested directory; by default a new `runs/<command>`, `runs/<command>-2`, ...
        command: The command's name, which the manifest records as the owner of `outputs`.
        outputs: The files and subdirectories that the run may write, relative to the directory.
        inputs: The files that the run reads. They are never replaced or removed.
        data_root: A read-only directory, which must not contain the output directory.
        resume: Leave the previous run's files in place, for the run to continue from.
        replaceable: Files and subdirectories that the caller recognizes as this command's, although no
            manifest lists them.

    Raises:
        TomatodetError: If an output would overwrite another file, or another run holds the lock.
    """
    with _create_locked_directory(out, command, data_root) as directory:
        names = [Path(name).as_posix() for name in outputs]
        if not names:
            yield directory
            return
        manifest = read_manifest(directory)
        owned_names = [name for name, owner in manifest.items() if owner == command]
        previous_files = set(_list_files(directory, [*owned_names, *replaceable]))
        if previous_files:
            input_ids = {_get_file_id(Path(path)) for path in inputs if os.path.exists(path)}
            previous_files = {
                name for name in previous_files if _get_file_id(directory / name) not in input_ids
            }
        _check_overwrites(directory, names, previous_files)

        foreign_entries = {name: owner for name, owner in manifest.items() if owner != command}
        backup = directory / _BACKUP_NAME
        try:
            # Recorded first, so that the outputs of a killed run are still known to the next.
            _write_manifest(directory, foreign_entries | dict.fromkeys([*previous_files, *names], command))
            if not resume:
                _move_files(previous_files, directory, backup)
            yield directory
        finally:
            new_files = set(_list_files(directory, names))
            if not any((directory / name).stat().st_size for name in new_files):
                _remove_files(directory, new_files)
                _move_files(_list_files(backup, previous_files), backup, directory)
            shutil.rmtree(backup, ignore_errors=True)
            _remove_empty_directories(directory, [*previous_files, *names])
            current_files = _list_files(directory, [*previous_files, *names])
            with suppress(OSError):  # on a full disk, the manifest written above remains valid
                _write_manifest(directory, foreign_entries | dict.fromkeys(current_files, command))


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on an existing directory, or raise `TomatodetError` if another run holds it."""
    from filelock import FileLock, Timeout  # imports asyncio, which `Detector` alone does not need

    lock = FileLock(directory / LOCK_NAME)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise TomatodetError(f"another run is writing to {directory}: choose another directory") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot unlink an open file; there `release` does it
            (directory / LOCK_NAME).unlink()
        lock.release()


@contextmanager
def atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield a hidden directory whose content moves into the new or empty `directory` on success."""
    existed = directory.exists()
    if existed and (not directory.is_dir() or set(os.listdir(directory)) - {LOCK_NAME}):
        raise TomatodetError(f"{directory} already exists and is never overwritten: choose a new directory")
    # An existing directory may be a mount point or a working directory, so it is filled and not replaced.
    staging = (directory if existed else directory.parent) / f"{TEMPORARY_PREFIX}{os.getpid()}"
    staging.mkdir(parents=True)
    try:
        yield staging
        if existed:
            for entry in list(staging.iterdir()):
                entry.rename(directory / entry.name)
        else:
            staging.rename(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _resolve_output_directory(data_root: Path | None, out: Path | str | None, command: str) -> Path:
    """Return `out`, or create a directory in `runs/`, beside `data_root` if it would otherwise be inside."""
    if not out:
        runs_directory = RUNS_DIRECTORY
        if data_root and _is_inside(runs_directory, data_root):
            runs_directory = data_root.resolve().parent / RUNS_DIRECTORY
        return create_unique_directory(runs_directory / command)
    directory = Path(out).expanduser()
    if data_root and _is_inside(directory, data_root):
        raise TomatodetError(
            f"{directory} is inside {data_root}, which is never written to: choose an `out` outside it"
        )
    return directory


def read_manifest(directory: Path) -> dict[str, str]:
    """Return the command that wrote each file in `directory`, by relative path. Empty without a manifest."""
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
        if isinstance(manifest, list):  # the format of version 0.1, in which only `predict` wrote one
            manifest = dict.fromkeys(manifest, "predict")
        paths = {Path(name): owner for name, owner in manifest.items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    # Listed files get deleted, so a manifest must not name anything outside its directory.
    return {
        path.as_posix(): owner
        for path, owner in paths.items()
        if path.parts and not path.anchor and ".." not in path.parts
    }


@contextmanager
def _create_locked_directory(out: Path | str | None, command: str, data_root: Path | None) -> Iterator[Path]:
    """Yield the locked output directory, and remove it and its new parents afterwards if it is empty."""
    requested = Path(out).expanduser() if out else RUNS_DIRECTORY
    created = [path for path in (requested, *requested.parents) if not path.exists()]
    directory = _resolve_output_directory(data_root, out, command)
    if not out:
        created.insert(0, directory)
    if directory.exists() and not directory.is_dir():
        raise TomatodetError(f"`out` must be a directory, but {directory} is a file")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(directory):
            yield directory
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()


def _check_overwrites(directory: Path, names: list[str], replaceable_files: set[str]) -> None:
    links = (name for name in names if (directory / name).is_symlink())
    existing_files = _list_files(directory, names, follow_links=True)
    for name in (*links, *existing_files):
        if name not in replaceable_files:
            raise TomatodetError(f"the results would overwrite {directory / name}: choose another `out`")


def _list_files(directory: Path, names: Iterable[str], follow_links: bool = False) -> list[str]:
    """Return the existing files among `names` and below them, relative to `directory`."""
    files = []
    root = directory.resolve()
    for name in names:
        if not os.path.exists(path := root / name):
            continue
        for candidate in path.rglob("*") if path.is_dir() else [path]:
            if candidate.is_file() and (follow_links or candidate.resolve() == candidate):
                files.append(candidate.relative_to(root).as_posix())
    return files


def _write_manifest(directory: Path, manifest: dict[str, str]) -> None:
    if not manifest:
        (directory / MANIFEST_NAME).unlink(missing_ok=True)
        return
    with atomic_path(directory / MANIFEST_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(manifest, sort_keys=True))


def _move_files(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).replace(destination / name)


def _remove_files(directory: Path, names: Iterable[str]) -> None:
    for name in names:
        (directory / name).unlink()


def _remove_empty_directories(directory: Path, names: Iterable[str]) -> None:
    """Remove the empty subdirectories of `directory` among `names` and their parents."""
    candidates = {path for name in map(Path, names) for path in (name, *name.parents) if path.parts}
    for path in sorted(candidates, reverse=True):
        with suppress(OSError):
            (directory / path).rmdir()


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_inside(path: Path, directory: Path) -> bool:
    return path.resolve().is_relative_to(directory.resolve())
