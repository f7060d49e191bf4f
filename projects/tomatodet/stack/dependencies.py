"""Errors that say what to install, for the light install and for OpenCV on a machine without a desktop."""

import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tomatodet.stack.configs import get_resource_directory
from tomatodet.utils.errors import TomatodetError

# The files in requirements/ that make a full install. Each needs the ones before it.
REQUIREMENT_FILES = ("runtime.txt", "optional.txt", "training.txt")
# Import names that differ from their distribution's name.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "bs4": "beautifulsoup4",
    "cv2": "opencv-python-headless",
    "google": "protobuf",
    "mmcv": "onedl-mmcv",
    "mmdet": "onedl-mmdetection",
    "mmengine": "onedl-mmengine",
    "mmrotate": "onedl-mmrotate",
    "yaml": "pyyaml",
}
_DESKTOP_LIBRARIES = ("libGL.so", "libglib", "libgthread", "libxcb")


class DependencyError(TomatodetError, ImportError):
    """A dependency is missing or cannot load. The message has the pip command that fixes it."""


def find_requirement_file(module_name: str) -> str | None:
    """Return the entry of `REQUIREMENT_FILES` that provides the top-level module, or None."""
    distribution = _DISTRIBUTIONS.get(module_name, module_name.replace("_", "-"))
    for file_name in REQUIREMENT_FILES:
        text = (get_resource_directory() / "requirements" / file_name).read_text(encoding="utf-8")
        if distribution in re.findall(r"^[\w.-]+", text, re.MULTILINE):
            return file_name
    return None


@contextmanager
def explain_import_errors() -> Iterator[None]:
    """Turn the import error of a declared dependency into a `DependencyError`. It is also a decorator."""
    try:
        yield
    except ImportError as error:
        message = _describe_fix(error)
        if message is None:
            raise
        raise DependencyError(message) from error


def _describe_fix(error: ImportError) -> str | None:
    if str(error).startswith(_DESKTOP_LIBRARIES):
        # OpenMMLab depends on both OpenCV wheels. They share a directory, and pip writes the GUI one last.
        from importlib.metadata import version

        requirement = f"opencv-python-headless=={version('opencv-python')}"
        return f"OpenCV cannot load ({error}); run: pip install --force-reinstall --no-deps {requirement}"
    if not (isinstance(error, ModuleNotFoundError) and error.name):
        return None
    module_name = error.name.partition(".")[0]
    file_name = find_requirement_file(module_name)
    # A missing submodule of a package that imports is not fixed by installing the package.
    if file_name is None or sys.modules.get(module_name) is not None:
        return None
    runtime, optional, training = (
        f"-r {shlex.quote(str(get_resource_directory() / 'requirements' / name))}"
        for name in REQUIREMENT_FILES
    )
    arguments = {
        "runtime.txt": runtime,
        "optional.txt": f"{optional} (to train or export, add {training})",
        "training.txt": f"{optional} {training}",
    }
    return f"this needs {module_name}, which is not installed; run: pip install {arguments[file_name]}"
