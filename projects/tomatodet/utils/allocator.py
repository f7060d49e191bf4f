"""An allocator setting for processes that only train."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def retain_freed_memory() -> None:
    """Make glibc reuse large blocks, which each training step would otherwise unmap and fault in again.

    The setting is process-wide and cannot be undone, so only a command's entry point may call this.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
