"""Thread-level parallelism. One image per core has a higher throughput than all cores on one image."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 8  # beyond this, the interpreter lock is the bottleneck

_thread_state = threading.local()


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_worker_count() -> int:
    """Return the number of threads that `parallel_map` uses."""
    return min(get_core_count(), MAX_WORKERS)


def is_worker_thread() -> bool:
    """Return whether this is one of `parallel_map`'s threads, which should not use every core."""
    return getattr(_thread_state, "is_worker", False)


def iterate_batches(items: Iterable[Item], batch_size: int) -> Iterator[list[Item]]:
    """Yield consecutive lists of `batch_size` items; the last may be shorter."""
    iterator = iter(items)
    while batch := list(islice(iterator, batch_size)):
        yield batch


def parallel_map(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on threads, in order. At most two items per worker are pending, so memory stays bounded."""
    worker_count, iterator = get_worker_count(), iter(items)
    first_items = list(islice(iterator, 2))
    if len(first_items) < 2 or worker_count == 1 or is_worker_thread():
        yield from map(function, chain(first_items, iterator))
        return
    pool = ThreadPoolExecutor(worker_count, initializer=setattr, initargs=(_thread_state, "is_worker", True))
    pending: deque[Future[Result]] = deque()
    try:
        for item in chain(first_items, iterator):
            pending.append(pool.submit(function, item))
            while pending and (pending[0].done() or len(pending) > 2 * worker_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
