import multiprocessing
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from _tomatodet_import_hook import OpenMMLabFinder
from tomatodet.stack import ops
from tomatodet.utils.errors import TomatodetError

BINDINGS = """
#include <Python.h>
int dispatch();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_ext", nullptr, -1};
PyMODINIT_FUNC PyInit__ext() {
  PyObject *module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", dispatch());
  return module;
}
"""
WRITES_LIBRARY = "Path('_ext.so').write_text(sys.argv[2])"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """A stub compiler script. `set_code` sets its body, and `get_targets` lists the target of each run."""
    script, record = tmp_path / "compiler.py", tmp_path / "runs"
    record.touch()
    monkeypatch.setattr(ops, "COMPILER_SCRIPT", script)
    monkeypatch.setenv("TOMATODET_CACHE", str(tmp_path / "cache"))
    header = "import os, sys, time\nfrom pathlib import Path\n"
    header += f"print(sys.argv[2], file=open({str(record)!r}, 'a'), flush=True)\n"
    return SimpleNamespace(
        set_code=lambda code: script.write_text(header + code), get_targets=lambda: record.read_text().split()
    )


def start_build(directory):
    def build():
        os.setsid()
        ops.build_ops(directory, directory, cuda=False)

    process = multiprocessing.get_context("fork").Process(target=build)
    process.start()
    return process


@pytest.mark.slow
def test_sources_with_repeated_names_compile_into_a_module(tmp_path):
    csrc, directory = tmp_path / "mmcv sources", tmp_path / "缓存 directory"
    (csrc / "pytorch" / "cpu").mkdir(parents=True)
    (csrc / "common").mkdir()
    directory.mkdir()
    (csrc / "common" / "helper.hpp").write_text("int kernel();")
    (csrc / "pytorch" / "cpu" / "nms.cpp").write_text("int kernel() { return at::ones({6}).numel(); }")
    (csrc / "pytorch" / "nms.cpp").write_text(
        '#include "helper.hpp"\nint dispatch() { return 7 * kernel(); }'
    )
    (csrc / "pytorch" / "pybind.cpp").write_text(BINDINGS)

    ops.build_ops(csrc, directory, cuda=False)

    check = [sys.executable, "-c", "import torch, _ext; print(_ext.answer)"]
    assert subprocess.check_output(check, cwd=directory, text=True) == "42\n"


def test_finished_build_is_reused_silently_and_needs_no_compiler(compiler, tmp_path, monkeypatch, capfd):
    compiler.set_code(WRITES_LIBRARY)
    ops.build_ops(tmp_path, tmp_path, cuda=False)
    assert "Compiling" in capfd.readouterr().err
    monkeypatch.setenv("CXX", "no-such-compiler")
    ops.build_ops(tmp_path, tmp_path, cuda=False)
    assert compiler.get_targets() == ["cpu"]
    assert capfd.readouterr().err == ""


def test_two_processes_share_one_build(compiler):
    compiler.set_code(f"time.sleep(0.5); {WRITES_LIBRARY}")
    processes = [start_build(ops.get_ops_directory("cpu")) for _ in range(2)]
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0, 0]
    assert compiler.get_targets() == ["cpu"]


def test_killed_build_is_removed_and_repeated(compiler):
    directory = ops.get_ops_directory("cpu")
    compiler.set_code("Path('_ext.so').write_text('half'); time.sleep(60)")
    process = start_build(directory)
    while process.is_alive() and not list(directory.glob("build-*/_ext.so")):
        time.sleep(0.02)
    os.killpg(process.pid, 9)
    process.join()
    assert not (directory / ops.LIBRARY_NAME).exists()

    compiler.set_code(WRITES_LIBRARY)
    ops.build_ops(directory, directory, cuda=False)
    assert (directory / ops.LIBRARY_NAME).read_text() == "cpu"
    assert not list(directory.glob("build-*"))


def test_failed_build_names_its_log(compiler, tmp_path):
    compiler.set_code(f"{WRITES_LIBRARY}; sys.exit('no such header')")
    with pytest.raises(TomatodetError, match=r"build\.log"):
        ops.build_ops(tmp_path, tmp_path, cuda=False)
    assert "no such header" in (tmp_path / "build.log").read_text()
    assert not (tmp_path / ops.LIBRARY_NAME).exists()


def test_missing_compiler_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(TomatodetError, match=r"apt install g\+\+"):
        ops.build_ops(tmp_path, tmp_path, cuda=False)


def test_missing_python_headers_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(ops.sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(TomatodetError, match=r"apt install python3\.\d+-dev"):
        ops.build_ops(tmp_path, tmp_path, cuda=False)


@pytest.mark.parametrize("package", [ops.mmcv, ops.torch], ids=["mmcv", "torch"])
def test_another_version_gets_another_cache(compiler, monkeypatch, package):
    before = ops.get_ops_directory("cpu")
    monkeypatch.setattr(package, "__version__", "9.9")
    assert ops.get_ops_directory("cpu") != before


@pytest.fixture
def mmcv_search_path(tmp_path, monkeypatch):
    """mmcv's search path, with no ops on it."""
    monkeypatch.delitem(sys.modules, "mmcv._ext", raising=False)
    monkeypatch.setattr(ops.mmcv, "__path__", [str(tmp_path)])
    return ops.mmcv.__path__


def test_prebuilt_mmcv_ops_are_used_unchanged(compiler, mmcv_search_path, tmp_path):
    (tmp_path / "_ext.so").touch()
    ops.provide_ops()
    assert mmcv_search_path == [str(tmp_path)]
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("target", "expected_target"), [(None, "cpu"), ("cuda13.0-9.0", "cuda")])
def test_cuda_ops_are_built_where_they_can_run(
    compiler, mmcv_search_path, monkeypatch, target, expected_target
):
    monkeypatch.setattr(ops, "get_cuda_target", lambda: target)
    compiler.set_code(WRITES_LIBRARY)
    ops.provide_ops()
    assert compiler.get_targets() == [expected_target]
    assert mmcv_search_path[-1] == str(ops.get_ops_directory(target or "cpu"))


def test_failed_cuda_build_falls_back_to_cpu_ops_and_is_not_repeated(
    compiler, mmcv_search_path, monkeypatch, capfd
):
    monkeypatch.setattr(ops, "get_cuda_target", lambda: "cuda13.0-9.0")
    compiler.set_code(f"{WRITES_LIBRARY}; sys.exit(sys.argv[2] == 'cuda')")
    for _ in range(2):
        ops.provide_ops()
        assert mmcv_search_path.pop() == str(ops.get_ops_directory("cpu"))
        assert "failed.log" in capfd.readouterr().err
    assert compiler.get_targets() == ["cuda", "cpu"]


def test_import_hook_logs_a_failed_build_once_and_does_not_raise(compiler, mmcv_search_path, capfd):
    compiler.set_code("sys.exit(1)")
    ops.try_provide_ops.cache_clear()
    for _ in range(2):
        assert OpenMMLabFinder().find_spec("mmcv._ext", mmcv_search_path) is None
    ops.try_provide_ops.cache_clear()
    assert compiler.get_targets() == ["cpu"]
    assert capfd.readouterr().err.count("did not compile") == 1


def test_toolkit_without_a_gpu_is_not_used(monkeypatch):
    monkeypatch.setattr(ops.torch.cuda, "is_available", lambda: False)
    assert ops.get_cuda_target() is None
