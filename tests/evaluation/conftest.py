import json

import numpy as np
import pytest

from tomatodet.data.load import load_dataset
from tomatodet.data.synthetic import generate_dataset
from tomatodet.structures.detections import Detections


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A generated COCO dataset with 4 train and 12 val images."""
    root = generate_dataset(tmp_path_factory.mktemp("dataset") / "data", 16, 0, 192, 144, val_fraction=0.75)
    return load_dataset(root)


@pytest.fixture(scope="session")
def detect_annotations(dataset):
    """Return exact detections of every `step`th annotation of a sample."""

    def detect(sample, step=1):
        scores = np.linspace(0.9, 0.6, len(sample.labels))
        return Detections(dataset.classes, sample.width, sample.height, sample.labels, scores, sample.boxes)[
            ::step
        ]

    return detect


@pytest.fixture
def save_predictions(dataset, detect_annotations, tmp_path):
    """Write a predictions.jsonl of the val split, after passing its records through `edit`."""

    def save(name="result.jsonl", step=1, edit=lambda records: records):
        records = [
            detect_annotations(sample, step).to_json(sample.path.name) for sample in dataset.splits["val"]
        ]
        (tmp_path / name).write_text("\n".join(map(json.dumps, edit(records))))
        return tmp_path / name

    return save


@pytest.fixture
def without_figures(monkeypatch):
    """Skip rendering the figures, which is most of a report's time."""
    monkeypatch.setattr("tomatodet.reports.plots.save_figures", lambda figures, directory: [])
