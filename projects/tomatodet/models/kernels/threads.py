"""Runs a compiled kernel on torch's threads. A second pool would compete with them: they spin when idle."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

# Below this size, passing the GIL between threads costs more than the threads save.
MIN_ELEMENTS_PER_THREAD = 150_000

OpenMPCallback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@cache
def _get_openmp() -> ctypes.CDLL | None:
    """Return GNU OpenMP if torch has loaded it, as its Linux builds do."""
    try:
        return ctypes.CDLL("libgomp.so.1", getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return None


def run_parallel(kernel: Callable[..., None], job_count: int, element_count: int, *arguments: Any) -> None:
    """Call a `nogil` kernel as `kernel(start_job, end_job, *arguments)` on ranges that cover all jobs.

    Args:
        kernel: The compiled function.
        job_count: The number of independent jobs.
        element_count: The size of the whole task, which limits the thread count.
        *arguments: Passed to the kernel.
    """
    thread_count = min(torch.get_num_threads(), job_count, element_count // MIN_ELEMENTS_PER_THREAD)
    openmp = _get_openmp()
    if thread_count < 2 or openmp is None:
        kernel(0, job_count, *arguments)
        return
    kernel(0, 0, *arguments)  # compiles here, where an exception can reach the caller
    ranges = [
        (job_count * i // thread_count, job_count * (i + 1) // thread_count) for i in range(thread_count)
    ]
    finished = []

    def run_ranges(_data: int) -> None:
        for job_range in ranges[openmp.omp_get_thread_num() :: openmp.omp_get_num_threads()]:
            kernel(*job_range, *arguments)
            finished.append(job_range)

    openmp.GOMP_parallel(OpenMPCallback(run_ranges), None, torch.get_num_threads(), 0)
    if len(finished) < thread_count:
        # ctypes discards a callback's exception. Unless memory ran out, it can only have been Ctrl-C.
        raise KeyboardInterrupt
