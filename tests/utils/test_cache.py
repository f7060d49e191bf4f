from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from tomatodet import TomatodetError
from tomatodet.utils import cache


def test_cache_survives_races_and_corruption_and_evicts(tmp_path, monkeypatch):
    monkeypatch.setenv("TOMATODET_CACHE", str(tmp_path))
    content = bytes(range(256)) * 4000
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        assert set(pool.map(cache.load_or_create, ["key"] * 6, [content.__bytes__] * 6)) == {content}
    assert cache.load_or_create("key", lambda: b"unused") == content
    (entry,) = (tmp_path / "compiled").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.load_or_create("key", lambda: b"again") == b"again"
    monkeypatch.setattr(cache, "MAX_BYTES", 12)
    cache.load_or_create("other", lambda: b"newer")
    assert len(list((tmp_path / "compiled").iterdir())) == 1


def test_unwritable_cache_names_the_environment_variable(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOMATODET_CACHE", str(tmp_path / "file"))
    assert [cache.load_or_create("key", lambda: b"created") for _ in range(2)] == [b"created"] * 2
    assert capsys.readouterr().err.count("TOMATODET_CACHE") == 1
    with pytest.raises(TomatodetError, match="TOMATODET_CACHE"):
        cache.get_cache_directory("ops")
