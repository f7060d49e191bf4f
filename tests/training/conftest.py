import pytest
from tests.training.helpers import write_discs, write_tiny_config

from tomatodet.data.synthetic import generate_dataset


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes") / "温室 scenes"
    generate_dataset(directory, 12, seed=0, width=160, height=128)
    return directory


@pytest.fixture(scope="session")
def discs(tmp_path_factory):
    return write_discs(tmp_path_factory.mktemp("discs") / "温室 discs")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("tomatodet.apis.train._report_best_weights", lambda runner: None)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """The work directory of a tiny network that has learned the discs."""
    from tomatodet.apis.train import train

    directory = tmp_path_factory.mktemp("trained")
    extra = """
train_cfg = dict(max_epochs=12, val_interval=6)
train_dataloader = dict(dataset=dict(pipeline=[dict(type="WindowMosaic"), dict(type="PackHulls")]))
model = dict(test_cfg=dict(score_thr=0.001))
"""
    data = write_discs(directory / "discs", train_count=64, val_count=8, seed=1)
    return train(write_tiny_config(directory, extra), data, work_dir=directory / "run")
