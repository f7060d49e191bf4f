import threading
from itertools import count, islice

from tomatodet.utils import parallel


def test_parallel_map_bounds_its_prefetch_and_joins_its_threads(monkeypatch):
    monkeypatch.setattr(parallel, "get_core_count", lambda: 3)
    source, thread_count = count(), threading.active_count()
    results = parallel.parallel_map(lambda value: value * 2, source)
    assert list(islice(results, 100)) == list(range(0, 200, 2)) and next(source) <= 107
    results.close()
    assert threading.active_count() == thread_count
