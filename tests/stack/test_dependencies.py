import shlex
import sys
from importlib import import_module
from pathlib import Path

import pytest

from tomatodet.stack.dependencies import explain_import_errors
from tomatodet.utils.errors import TomatodetError


@pytest.mark.parametrize(
    ("module_name", "expected_files"),
    [
        ("av", ["runtime.txt"]),
        ("openvino", ["optional.txt"]),
        ("mmengine.runner", ["optional.txt", "training.txt"]),
    ],
)
def test_missing_dependency_names_the_requirement_files(monkeypatch, module_name, expected_files):
    for name in (module_name, module_name.partition(".")[0]):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(TomatodetError, match="not installed") as error, explain_import_errors():
        import_module(module_name)
    arguments = str(error.value).partition("pip install")[2].partition(" (to train")[0]
    paths = [Path(path) for path in shlex.split(arguments)[1::2]]
    assert [path.name for path in paths if path.is_file()] == expected_files
    assert isinstance(error.value, ImportError)


def test_opencv_without_libgl_names_the_fix():
    with pytest.raises(TomatodetError, match=r"opencv-python-headless==\d"), explain_import_errors():
        raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")


@pytest.mark.parametrize("module_name", ["no_such_module", "numpy.no_such_module"])
def test_other_import_errors_propagate(module_name):
    with pytest.raises(ModuleNotFoundError, match=module_name), explain_import_errors():
        import_module(module_name)
