"""Structure rules beyond the package order, which `.importlinter` checks."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tomatodet.stack.dependencies import find_requirement_file

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "projects"
PACKAGE = SOURCE / "tomatodet"
MAX_FILES_PER_DIRECTORY = 15
PROJECT_MODULES = {"afbf_yolo", "sn_yolo", "tomatodet", "_tomatodet_import_hook"}
TORCH_MODULES = {"torch", "torchvision", "mmcv", "mmdet", "mmengine", "mmrotate", "mmyolo"}
TORCH_PACKAGES = ("stack", "models", "checkpoint", "deploy", "training")
# Files in other packages that need torch.
TORCH_FILES = (
    "apis/evaluate_config.py",
    "apis/explain.py",
    "apis/export.py",
    "apis/publish_model.py",
    "apis/train.py",
    "backends/torch_backend.py",
    "cli/tools.py",
    "inference/explained_model.py",
    "inference/gradcam.py",
)
# Files that import torch only inside a function that needs it.
LAZY_TORCH_FILES = ("backends/__init__.py", "inference/profile.py")
# What predict, count, zoo, `--help` and the robot API import.
LIGHT_INSTALL_MODULES = (
    "tomatodet.apis.count",
    "tomatodet.apis.predict",
    "tomatodet.backends.onnxruntime_backend",
    "tomatodet.checkpoint.zoo",
    "tomatodet.harvest.picking",
    "tomatodet.inference.detector",
    "tomatodet.inference.live",
    *(f"tomatodet.cli.{path.stem}" for path in (PACKAGE / "cli").glob("[!_]*.py") if path.stem != "tools"),
)


def find_imported_modules(paths):
    """Return the top-level names of everything that the files import, inside functions too."""
    names = set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}


def find_third_party_modules():
    return find_imported_modules(SOURCE.rglob("*.py")) - PROJECT_MODULES - sys.stdlib_module_names


def list_torch_free_files():
    paths = (path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))
    return [
        path
        for path in paths
        if path.parts[0] not in TORCH_PACKAGES
        and path.as_posix() not in TORCH_FILES
        and path.stem != "__main__"
    ]


def assert_imports_without(module_names, blocked_names):
    # None in sys.modules makes an import fail, and the traceback shows the chain of imports.
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked_names})); import {', '.join(module_names)}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_source_directories_have_at_most_15_files():
    paths = [path for name in ("projects", "tools") for path in (ROOT / name).rglob("*.py")]
    counts = Counter(path.parent for path in paths)
    assert counts[PACKAGE]
    assert {str(path): count for path, count in counts.items() if count > MAX_FILES_PER_DIRECTORY} == {}


def test_only_listed_packages_and_files_import_torch():
    paths = [path for path in list_torch_free_files() if path.as_posix() not in LAZY_TORCH_FILES]
    assert [path for path in paths if find_imported_modules([PACKAGE / path]) & TORCH_MODULES] == []


def test_other_modules_do_not_import_torch_indirectly():
    names = [".".join(("tomatodet", *path.with_suffix("").parts)) for path in list_torch_free_files()]
    assert_imports_without([name.removesuffix(".__init__") for name in names], TORCH_MODULES)


def test_afbf_yolo_does_not_import_mmrotate():
    assert "mmrotate" not in find_imported_modules((SOURCE / "afbf_yolo").rglob("*.py"))


def test_every_imported_module_is_in_a_requirement_file():
    assert [name for name in find_third_party_modules() if find_requirement_file(name) is None] == []


def test_light_install_modules_import_only_runtime_requirements():
    blocked_names = {
        name for name in find_third_party_modules() if find_requirement_file(name) != "runtime.txt"
    }
    assert_imports_without(LIGHT_INSTALL_MODULES, blocked_names | {"openvino", "nncf"})
