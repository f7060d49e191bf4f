"""Loading a torch file without importing or calling anything that it names.

torch's `weights_only` unpickler does the reading. The classes that OpenMMLab and Ultralytics pickle are
replaced by inert placeholders, which only record their constructor arguments and state.
"""

import pickletools
import re
import threading
import zipfile
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import torch

from tomatodet.utils.errors import TomatodetError

_REPLACED_GLOBALS = re.compile(
    r"(ultralytics|torch\.nn\.modules|mmengine|mmcv|mmdet|mmyolo|mmrotate|numpy|pathlib)\..*"
    r"|builtins\.(getattr|slice|range)|argparse\.Namespace|types\.SimpleNamespace"
)
# torch's pre-zip format, which OpenMMLab's published weights use, holds three headers before the content.
_LEGACY_PICKLE_COUNT = 4
_SAFE_GLOBALS_LOCK = threading.Lock()  # torch keeps one allow-list for the process


class Placeholder:
    """Stands for a pickled object. A subclass has the name of the class or function that it replaces."""

    reduce_args: tuple[Any, ...]
    reduce_state: Any

    def __new__(cls, *args: Any) -> "Placeholder":
        instance = super().__new__(cls)
        instance.reduce_args = args
        return instance

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"reduce_state": state})


def load_torch_file(path: Path) -> Any:
    """Load a file that `torch.save` wrote, with tensors on the CPU and known classes as `Placeholder`s.

    Raises:
        TomatodetError: The file is damaged, or names any other class or function.
    """
    try:
        placeholders = [
            (type(name.rpartition(".")[2], (Placeholder,), {}), name)
            for name in _list_globals(path)
            if _REPLACED_GLOBALS.fullmatch(name)
        ]
        with (
            _SAFE_GLOBALS_LOCK,
            torch.serialization.safe_globals(list(placeholders)),
            path.open("rb") as file,
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise any exception type
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise TomatodetError(
                f"{path} is refused: it names {refused[1]}, and only tensors and plain data are read"
            ) from error
        raise TomatodetError(
            f"{path} is damaged, or is not a checkpoint of tensors and plain data"
        ) from error


def _list_globals(path: Path) -> set[str]:
    """The dotted names in the file's pickles. Also verifies a zip file's checksums, which torch ignores."""
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return {name for _ in range(_LEGACY_PICKLE_COUNT) for name in _scan_pickle(file)}
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile("checksum mismatch")
        (member,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        return _scan_pickle(BytesIO(archive.read(member)))


def _scan_pickle(file: IO[bytes]) -> set[str]:
    names = (str(argument) for opcode, argument, _ in pickletools.genops(file) if opcode.name == "GLOBAL")
    # Pickle protocol 2 spells built-ins as Python 2 did.
    return {
        name.replace(" ", ".").replace("__builtin__", "builtins").replace("xrange", "range") for name in names
    }


_DROPPED = object()


def to_plain_data(value: Any) -> Any:
    """Convert to CPU tensors, numbers, strings and built-in containers, which any `torch.load` accepts.

    NumPy values, paths and config dicts become built-ins, whether they are real or `Placeholder`s. Any
    other object is dropped from a dict, and becomes None in a sequence.
    """
    converted = _convert(value)
    return None if converted is _DROPPED else converted


def _convert(value: Any) -> Any:
    if isinstance(value, Placeholder):
        value = _resolve_placeholder(value)
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, np.ndarray | np.generic):
        return _convert(value.tolist())
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Mapping):
        items = ((to_plain_data(key), _convert(item)) for key, item in value.items())
        return {key: item for key, item in items if item is not _DROPPED}
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(map(to_plain_data, value))
    return value if type(value) in (str, bytes, int, float, bool, type(None)) else _DROPPED


def _resolve_placeholder(placeholder: Placeholder) -> Any:
    name, arguments = type(placeholder).__name__, placeholder.reduce_args
    if name == "ConfigDict" and arguments:
        return arguments[0]
    if name in ("PosixPath", "WindowsPath"):
        return PurePath(*arguments)
    if name == "scalar":
        dtype, data = arguments
        return np.frombuffer(data, dtype.reduce_args[0])[0]
    if name == "_reconstruct":
        _, shape, dtype, is_fortran, data = placeholder.reduce_state
        if isinstance(data, bytes) and data:  # an object array holds a list
            return np.frombuffer(data, dtype.reduce_args[0]).reshape(shape, order="F" if is_fortran else "C")
    return _DROPPED
