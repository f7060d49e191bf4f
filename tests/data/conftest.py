import json
import zlib

import cv2
import numpy as np
import pytest

from tomatodet.data.image_io import IMAGE_SUFFIXES, write_image
from tomatodet.data.load import load_dataset


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TOMATODET_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def make_texture():
    """Returns a function that makes a smooth image, whose hash matches no other seed's."""

    def make_image(seed, width=200, height=100):
        cells = np.random.default_rng(seed).integers(0, 256, (20, 20, 3), np.uint8)
        return cv2.resize(cells, (width, height), interpolation=cv2.INTER_CUBIC)

    return make_image


@pytest.fixture
def write_files(tmp_path, make_texture):
    """Returns a function that writes {name: content} to a directory. None is a 200 x 100 image."""

    def write(contents, name="data"):
        root = tmp_path / name
        root.mkdir(exist_ok=True)
        for relative, content in contents.items():
            path = root / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() in IMAGE_SUFFIXES and not isinstance(content, bytes):
                write_image(path, make_texture(zlib.crc32(relative.encode())) if content is None else content)
            else:
                content = json.dumps(content) if isinstance(content, dict | list) else content
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        return root

    return write


@pytest.fixture(scope="session")
def read_boxes():
    """Returns a function that loads a dataset as {stem: [(class, x1, y1, x2, y2), ...]}, rounded."""

    def read(root):
        dataset = load_dataset(root)
        return {
            sample.path.stem: [
                (dataset.classes[label], *(round(value) for value in box.tolist()))
                for label, box in zip(sample.labels, sample.boxes, strict=True)
            ]
            for sample in dataset.get_samples()
        }

    return read


class AnnotationFactory:
    """Minimal annotation contents of each format, independent of the product's writers."""

    @staticmethod
    def make_voc(name="ripe", box=(20, 10, 60, 40), size=(200, 100), filename="a.jpg", shape=None):
        shape = (
            shape
            or "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>".format(*box)
        )
        return (
            f"<annotation>\n<filename>{filename}</filename>\n"
            f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
            f"<object><name>{name}</name>{shape}</object>\n</annotation>"
        )

    @staticmethod
    def make_labelme(
        name="ripe", points=((20, 10), (60, 40)), shape_type="rectangle", path="a.jpg", size=(200, 100)
    ):
        shapes = [{"label": name, "points": points, "shape_type": shape_type}]
        return {"shapes": shapes, "imagePath": path, "imageWidth": size[0], "imageHeight": size[1]}

    @staticmethod
    def make_coco(image="a.jpg", categories=((1, "ripe"),), category=1, size=(200, 100), **fields):
        return {
            "images": [{"id": 5, "file_name": image, "width": size[0], "height": size[1]}],
            "categories": [{"id": id, "name": name} for id, name in categories],
            "annotations": [{"image_id": 5, "category_id": category, "bbox": [20, 10, 40, 30], **fields}],
        }

    @staticmethod
    def make_cvat(shape='<box label="ripe" xtl="20" ytl="10" xbr="60" ybr="40"/>', subset=""):
        image = f'<image name="a.jpg" width="200" height="100" subset="{subset}">\n{shape}</image>'
        return f"<annotations>{image}</annotations>"

    yolo = "0 0.2 0.25 0.2 0.3\n"


@pytest.fixture(scope="session")
def annotations():
    return AnnotationFactory
