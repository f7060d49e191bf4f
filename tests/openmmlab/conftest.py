"""Fixtures that run OpenMMLab's tools and ours in fresh processes, from the checkout and from a wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from tomatodet import convert_dataset, generate_dataset

ROOT = Path(__file__).resolve().parents[2]
TIMEOUT_SECONDS = 900


@dataclass
class Installation:
    """An interpreter that has tomatodet, and the directory that holds its configs, tools and zoo."""

    python: Path
    resource_directory: Path
    env: dict

    def run(self, *arguments, cwd, check=True):
        """Run Python with `arguments`, and return its stdout and stderr."""
        result = subprocess.run(
            [self.python, *map(str, arguments)],
            cwd=cwd,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert (result.returncode == 0) == check, result.stdout[-5000:]
        return result.stdout

    def find_config(self, name):
        (path,) = self.resource_directory.glob(f"configs/*/{name}")
        return path


def get_clean_env():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


@pytest.fixture(scope="session")
def find_stock_file():
    """A function that returns a path under the `.mim` directory of mmdet, mmyolo or mmrotate."""
    return lambda package, path: Path(PathFinder.find_spec(package).origin).parent / ".mim" / path


@pytest.fixture(scope="session")
def checkout():
    return Installation(Path(sys.executable), ROOT, dict(os.environ))


@pytest.fixture(scope="session")
def source_copy(tmp_path_factory):
    """The files that a build needs, so that it writes nothing into the checkout."""
    directory = tmp_path_factory.mktemp("source")
    ignore = shutil.ignore_patterns("__pycache__", "*.egg-info")
    for name in ("projects", "configs", "requirements", "tools", "zoo"):
        shutil.copytree(ROOT / name, directory / name, ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "model-index.yml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    return directory


@pytest.fixture(scope="session")
def install_tomatodet(source_copy, tmp_path_factory):
    """A function that installs tomatodet, without its dependencies, into a new virtual environment."""

    def install(editable=False, share_dependencies=True):
        directory = tmp_path_factory.mktemp("venv")
        venv.create(directory, symlinks=True)
        python = directory / "bin" / "python"
        site_directory = Path(sysconfig.get_path("purelib", vars={"base": directory}))
        hook = "build_editable" if editable else "build_wheel"
        code = f"from setuptools.build_meta import {hook}; {hook}({str(directory)!r})"
        subprocess.run([sys.executable, "-c", code], cwd=source_copy, check=True, capture_output=True)
        command = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index"]
        subprocess.run([*command, "--no-compile", *directory.glob("*.whl")], env=get_clean_env(), check=True)
        if share_dependencies:
            # A path line does not process that directory's own .pth files, so the checkout stays invisible.
            directories = [path for path in sys.path if Path(path).name == "site-packages"]
            (site_directory / "dependencies.pth").write_text("\n".join(directories))
        resource_directory = source_copy if editable else site_directory / "tomatodet" / ".mim"
        return Installation(python, resource_directory, get_clean_env())

    return install


@pytest.fixture(scope="session")
def wheel(install_tomatodet):
    return install_tomatodet()


@pytest.fixture(params=["checkout", "wheel"])
def installation(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Four training and two validation images, in the layouts of the `*-format.py` configs."""
    directory = tmp_path_factory.mktemp("data")
    generate_dataset(directory / "tomato_coco", 6, 0, 320, 256)
    convert_dataset(directory / "tomato_coco", "dota", directory / "tomato_dota")
    return directory


@pytest.fixture
def project(tmp_path, data_directory):
    """A user's working directory, with the datasets under `data/`."""
    (tmp_path / "data").symlink_to(data_directory)
    return tmp_path
