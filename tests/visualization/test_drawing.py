import numpy as np
import pytest
from PIL import ImageFont

from tomatodet import Detections, TomatodetError
from tomatodet.visualization import drawing, fonts
from tomatodet.visualization.drawing import draw_detections, get_class_color, get_display_names

BLANK = np.zeros((480, 640, 3), np.uint8)


def create_detections(boxes, classes=("green", "ripe")):
    count = len(boxes)
    return Detections(classes, 640, 480, np.arange(count) % len(classes), np.full(count, 0.9), boxes)


def get_label_mask(detections, image=BLANK):
    without_labels = draw_detections(image, detections, [""] * len(detections))
    return (draw_detections(image, detections) != without_labels).any(2)


@pytest.fixture
def without_system_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "_SYSTEM_FONTS", ())
    monkeypatch.delenv("TOMATODET_FONT", raising=False)
    fonts._warn_missing_font.cache_clear()


def test_boxes_scale_with_the_image_which_is_not_modified():
    image = np.zeros((960, 1280, 3), np.uint8)
    annotated = draw_detections(image, create_detections([[100, 100, 200, 200]]))
    assert tuple(annotated[300, 200]) == get_class_color("Unripe") and not image.any()


@pytest.mark.parametrize("seed", range(3))
def test_labels_cover_neither_small_boxes_nor_each_other(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    corners = rng.integers(40, 300, (40, 2))
    boxes = np.hstack([corners, corners + rng.choice([8, 20, 60], (40, 1))])
    label_areas = []

    def render_solid_label(text, color, font_size):
        width, height = drawing._measure_label(text, font_size)
        label_areas.append(width * height * text[-1].isdigit())
        return np.full((height, width, 3), 7, np.uint8)

    monkeypatch.setattr(drawing, "_render_label", render_solid_label)
    mask = get_label_mask(create_detections(boxes))
    assert np.count_nonzero(label_areas) >= 8 and mask.sum() == sum(label_areas)
    assert max(mask[y1:y2, x1:x2].mean() for x1, y1, x2, y2 in boxes) <= drawing.MAX_COVERED_FRACTION


def test_line_does_not_cover_a_small_fruit_in_a_large_image():
    annotated = draw_detections(np.zeros((1920, 2560, 3), np.uint8), create_detections([[99, 99, 103, 103]]))
    assert 0 < annotated[396:412, 396:412].any(2).mean() < 0.2


def test_label_size_follows_the_box():
    image = np.zeros((1920, 2560, 3), np.uint8)
    small, large = (
        get_label_mask(create_detections([[99, 99, 99 + size, 150]]), image) for size in (20, 200)
    )
    assert 0 < 1.5 * small.any(1).sum() < large.any(1).sum()


def test_crowd_has_a_legend_and_no_labels():
    corners = np.indices((10, 9)).reshape(2, -1).T * (60, 48) + 40
    detections = create_detections(np.hstack([corners, corners + 25]))
    assert not get_label_mask(detections).any() and get_label_mask(detections[:50]).any()
    legend_colors = set(map(tuple, draw_detections(BLANK, detections)[0].tolist()))
    assert {
        tuple(round(0.8 * value) for value in get_class_color(name)) for name in ("green", "ripe")
    } < legend_colors


@pytest.mark.parametrize("size", [(1, 1), (5, 900), (900, 5)])
def test_tiny_images_and_empty_detections_are_drawn(size):
    image = np.zeros((*size, 3), np.uint8)
    assert draw_detections(image, create_detections([[0, 0, 640, 480]]), header="3 fruit").any()
    assert not draw_detections(image, create_detections([])).any()


def test_names_without_a_font_fall_back_and_say_what_to_install(without_system_fonts, capsys):
    assert get_display_names(["成熟", "叶子", "leaf"]) == ["ripe", "class 1", "leaf"]
    assert capsys.readouterr().err.count("fonts-noto-cjk") == 1


def test_font_override_is_used_only_for_text_that_it_covers(without_system_fonts, tmp_path, monkeypatch):
    path = tmp_path / "font.ttf"
    path.write_bytes(ImageFont.load_default(10).font_bytes)
    monkeypatch.setenv("TOMATODET_FONT", str(path))
    assert fonts.get_font_path("ripe 1") == path and fonts.get_font_path("ripe 成熟") is None
    monkeypatch.setenv("TOMATODET_FONT", __file__)
    with pytest.raises(TomatodetError, match="TOMATODET_FONT"):
        fonts.get_font_path("成熟")
