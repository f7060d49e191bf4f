"""Unique directories, and file writes that never leave a partial file or line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Self

TEMPORARY_PREFIX = ".partial-"


def create_unique_directory(requested: Path) -> Path:
    """Create and return the first of `requested`, `requested-2`, `requested-3`, ... that does not exist."""
    requested.parent.mkdir(parents=True, exist_ok=True)
    directory, suffixes = requested, count(2)
    while True:
        try:
            directory.mkdir()
            return directory
        except FileExistsError:
            directory = requested.with_name(f"{requested.name}-{next(suffixes)}")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is synced to disk and renamed to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


class LineWriter:
    """A context manager that writes UTF-8 lines to a new file, which ends in a complete line after any error.

    A lone surrogate, as in a file name that is not valid Unicode, is written as its backslash escape.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._complete_size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._file.truncate(self._complete_size)

    def write_line(self, line: str) -> None:
        """Append `line` and a newline, unbuffered."""
        remaining = content = f"{line}\n".encode(errors="backslashreplace")
        while remaining:
            remaining = remaining[self._file.write(remaining) :]
        self._complete_size += len(content)
