"""A disk cache of byte strings, keyed by a hash of everything that they depend on."""

import hashlib
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.logging import logger

MAX_BYTES = 1_000_000_000
_SUBDIRECTORY = "compiled"


def get_cache_directory(*parts: str) -> Path:
    """Create and return the subdirectory `parts` of the user's cache, or of `TOMATODET_CACHE` if set.

    Raises:
        TomatodetError: If the directory is not writable.
    """
    directory = _get_cache_root().joinpath(*parts)
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise TomatodetError(_describe_unwritable_cache(directory))
    return directory


def load_or_create(key: object, create: Callable[[], bytes]) -> bytes:
    """Return the cached bytes for `repr(key)`, calling `create` on a miss.

    Entries are written atomically, so processes need no lock. A corrupt entry is a miss, and an unwritable
    cache logs one warning.
    """
    path = _get_cache_root() / _SUBDIRECTORY / hashlib.sha256(repr(key).encode()).hexdigest()
    with suppress(OSError), path.open("rb") as entry:
        checksum, content = entry.read(4), entry.read()
        if checksum == _compute_checksum(content):
            return content
    content = create()
    try:
        with atomic_path(path) as temporary_path:
            temporary_path.write_bytes(_compute_checksum(content) + content)
    except OSError:
        _warn_unwritable_cache(_get_cache_root())
    with suppress(OSError):  # another process may be evicting too
        _evict_oldest_entries(path.parent)
    return content


def _get_cache_root() -> Path:
    return Path(os.environ.get("TOMATODET_CACHE") or user_cache_path("tomatodet"))


def _describe_unwritable_cache(directory: Path) -> str:
    return f"cannot write to the cache directory {directory}: set TOMATODET_CACHE to a writable directory"


@cache
def _warn_unwritable_cache(directory: Path) -> None:
    logger.warning(f"Start-up stays slow: {_describe_unwritable_cache(directory)}")


def _compute_checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


def _evict_oldest_entries(directory: Path) -> None:
    """Delete the oldest entries until the rest fit in `MAX_BYTES`."""
    total_bytes = 0
    for path in sorted(directory.iterdir(), key=lambda path: -path.stat().st_mtime):
        total_bytes += path.stat().st_size
        if total_bytes > MAX_BYTES:
            path.unlink()
