"""mmcv's compiled ops, which pip leaves out: built from mmcv's own sources on first use, then cached."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path

import mmcv
import ninja
import torch
from filelock import FileLock

from tomatodet.utils.cache import get_cache_directory
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import atomic_path
from tomatodet.utils.logging import logger

LIBRARY_NAME = "_ext.so"
COMPILER_SCRIPT = Path(__file__).with_name("compiler.py")


class CompileError(TomatodetError):
    """The compiler ran and failed."""


def provide_ops() -> None:
    """Make `mmcv._ext` importable, by adding the directory of its build to mmcv's search path."""
    if PathFinder.find_spec("mmcv._ext", mmcv.__path__) is None:
        source_directory = Path(mmcv.__file__).parent / "ops" / "csrc"
        ops_directory = _build_cuda_ops(source_directory)
        if ops_directory is None:
            ops_directory = build_ops(source_directory, get_ops_directory("cpu"), cuda=False)
        mmcv.__path__.append(str(ops_directory))


@cache
def try_provide_ops() -> None:
    """`provide_ops` for the import hook: one attempt, whose failure is logged.

    The import then fails as it does without tomatodet, which callers such as mmdet expect and handle.
    """
    try:
        provide_ops()
    except (TomatodetError, OSError) as error:
        logger.error(str(error))


def get_ops_directory(target: str) -> Path:
    """Return the cache directory for this mmcv, torch and Python, and `target` ("cpu" or a CUDA target)."""
    abi = sysconfig.get_config_var("SOABI")
    name = f"mmcv{mmcv.__version__}-torch{torch.__version__}-{abi}-{target}"
    return get_cache_directory("ops", name).resolve()


def get_cuda_target() -> str | None:
    """Return the CUDA version and architectures to compile for, or None without a GPU and a CUDA toolkit."""
    if not (torch.version.cuda and torch.cuda.is_available()):
        return None
    from torch.utils.cpp_extension import CUDA_HOME

    if not (CUDA_HOME and Path(CUDA_HOME, "bin", "nvcc").exists()):
        return None
    capabilities = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    architectures = "_".join(f"{major}.{minor}" for major, minor in sorted(capabilities))
    return f"cuda{torch.version.cuda}-{os.environ.get('TORCH_CUDA_ARCH_LIST') or architectures}"


def _build_cuda_ops(source_directory: Path) -> Path | None:
    """Return the directory of the CUDA ops, or None. A failed build takes minutes, so it is not repeated."""
    target = get_cuda_target()
    if target is None:
        return None
    output_directory = get_ops_directory(target)
    failure_log = output_directory / "failed.log"
    if not failure_log.exists():
        try:
            return build_ops(source_directory, output_directory, cuda=True)
        except CompileError:
            shutil.copyfile(output_directory / "build.log", failure_log)
    logger.warning(
        f"Using mmcv's CPU ops: its CUDA ops did not compile. See {failure_log}, and delete it to try again."
    )
    return None


def build_ops(source_directory: Path, output_directory: Path, cuda: bool) -> Path:
    """Compile the ops, unless an earlier or a concurrent process does.

    Args:
        source_directory: mmcv's `ops/csrc`.
        output_directory: An existing directory, which receives the library and `build.log`.
        cuda: Whether to compile the CUDA kernels as well.

    Returns:
        `output_directory`.
    """
    library_path = output_directory / LIBRARY_NAME
    if library_path.exists():
        return output_directory
    _check_build_tools()
    log_path = output_directory / "build.log"
    description = (
        "CUDA ops, which takes about ten minutes" if cuda else "CPU ops, which takes a minute or two"
    )
    logger.info(f"Compiling mmcv's {description}. This happens once. Log: {log_path}")
    # The operating system releases the lock if its holder is killed, and the library is renamed atomically.
    with FileLock(output_directory / "lock"):
        if library_path.exists():
            return output_directory
        for stale_directory in output_directory.glob("build-*"):
            shutil.rmtree(stale_directory, ignore_errors=True)
        with tempfile.TemporaryDirectory(
            prefix="build-", dir=output_directory, ignore_cleanup_errors=True
        ) as build_directory:
            _run_compiler(source_directory, Path(build_directory), cuda, log_path)
            with atomic_path(library_path) as temporary_path:
                Path(build_directory, LIBRARY_NAME).replace(temporary_path)
    return output_directory


def _check_build_tools() -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")[0]
    if shutil.which(compiler) is None:
        raise TomatodetError(
            f"mmcv's ops need a C++ compiler and {compiler} was not found; "
            "install g++ (Debian, Ubuntu: apt install g++) or set CXX"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise TomatodetError(f"mmcv's ops need Python's headers; on Debian or Ubuntu: apt install {package}")


def _run_compiler(source_directory: Path, build_directory: Path, cuda: bool, log_path: Path) -> None:
    command = [sys.executable, "-P", str(COMPILER_SCRIPT), str(source_directory), "cuda" if cuda else "cpu"]
    # ninja is beside Python, which is not on PATH unless its environment was activated.
    env = {**os.environ, "PATH": os.pathsep.join([ninja.BIN_DIR, *os.get_exec_path()])}
    with log_path.open("wb") as log:
        if subprocess.run(command, cwd=build_directory, env=env, stdout=log, stderr=log).returncode:
            raise CompileError(f"mmcv's ops did not compile (they need a C++20 compiler); see {log_path}")
