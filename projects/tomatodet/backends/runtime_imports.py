"""Importing OpenVINO, NNCF and ONNX Runtime without their telemetry, and without changing the host."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

_CONVERTER_MODULE = "openvino.tools.ovc"
_IMPORT_LOCK = threading.RLock()


def import_openvino() -> Any:
    """Import OpenVINO. Its model converter, whose import sends an event, is imported on first access."""
    with _IMPORT_LOCK:
        if "openvino" not in sys.modules:
            sys.modules[_CONVERTER_MODULE] = None  # type: ignore[assignment]
            try:
                vars(import_module("openvino")).setdefault("__getattr__", _import_converter_attribute)
            finally:
                del sys.modules[_CONVERTER_MODULE]
        return import_module("openvino")


def _import_converter_attribute(name: str) -> Any:
    if name == "convert_model":
        return import_module(_CONVERTER_MODULE).convert_model
    if name == "tools":
        import_module(_CONVERTER_MODULE)
        return sys.modules["openvino.tools"]
    raise AttributeError(f"module 'openvino' has no attribute {name!r}")


def import_onnxruntime() -> Any:
    """Import ONNX Runtime, which reads its telemetry switch when it initializes."""
    with _set_environment_flag("ORT_DISABLE_TELEMETRY"):
        onnxruntime = import_module("onnxruntime")
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def import_nncf() -> Any:
    """Import NNCF, which replaces its telemetry with a stub if `NNCF_CI` is set during the import."""
    import_openvino()
    import_onnxruntime()
    with _set_environment_flag("NNCF_CI"):
        import_module("nncf.telemetry")
    return import_module("nncf")


@contextmanager
def _set_environment_flag(name: str) -> Iterator[None]:
    with _IMPORT_LOCK:
        previous = os.environ.get(name)
        os.environ[name] = "1"
        try:
            yield
        finally:
            if previous is None:
                del os.environ[name]
            else:
                os.environ[name] = previous
