import numpy as np
import pytest

from tomatodet.data.load import load_dataset
from tomatodet.data.prelabel import write_prelabel
from tomatodet.structures.bbox import points_to_boxes, rboxes_to_corners
from tomatodet.structures.detections import Detections
from tomatodet.utils.errors import TomatodetError


def make_detections(angle=None, classes=("green", "ripe")):
    rboxes = np.array([[100, 50, 60, 20, angle or 0]])
    boxes = points_to_boxes(rboxes_to_corners(rboxes))
    return Detections(classes, 200, 100, np.array([1]), np.array([0.9]), boxes, rboxes if angle else None)


@pytest.mark.parametrize("angle", [None, -0.5])
@pytest.mark.parametrize("format", ["labelme", "rolabelimg", "yolo"])
def test_prelabels_form_a_dataset_and_corrections_are_kept(write_files, tmp_path, format, angle):
    image, out = write_files({"a.jpg": None}) / "a.jpg", tmp_path / "out"
    path = write_prelabel(format, image, make_detections(angle), out)
    dataset = load_dataset(out)
    (sample,) = dataset.get_samples()
    assert dataset.classes[sample.labels[0]] == "ripe"
    np.testing.assert_allclose(sample.get_rboxes()[0], [100, 50, 60, 20, angle or 0], atol=0.01)
    assert ("model-labelled" in path.read_text()) == (format != "yolo")
    path.write_text("corrected")
    assert write_prelabel(format, image, make_detections(angle), out) is None
    assert path.read_text() == "corrected"


def test_colliding_stems_are_numbered(write_files, tmp_path):
    root = write_files({"x/a.jpg": None, "y/a.jpg": None, "y/a.png": None})
    names = [
        write_prelabel("yolo", path, make_detections(), tmp_path / "out").name
        for path in sorted(root.glob("*/*"))
    ]
    assert names == ["a.txt", "a-2.txt", "a-3.txt"]
    with pytest.raises(TomatodetError, match="other classes"):
        write_prelabel("yolo", root / "x/a.jpg", make_detections(classes=("ripe", "green")), tmp_path / "out")
