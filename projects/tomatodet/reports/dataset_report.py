"""The self-contained page of `data check`."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.data.image_io import read_image
from tomatodet.data.validation.checks import count_classes, count_ignore_regions, find_suspect_boxes
from tomatodet.data.validation.issues import ValidationIssue, group_issues
from tomatodet.structures.detections import MIN_ELONGATION
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.visualization.drawing import draw_label, get_class_color
from tomatodet.visualization.html import (
    CaptionedImage,
    create_figure,
    embed_figure,
    embed_image,
    escape_plot_text,
    write_page,
)

IMAGE_SIZE = 640  # the long side of the gallery's images, and the scale of the box-size plot
MARGIN = 16
MAX_FAULTY_IMAGES, MAX_CLEAN_IMAGES = 24, 12
MAX_ISSUES_PER_KIND = 200
MAX_PLOTTED_CLASSES = 20
MAX_NAMED_BOXES = 60
_SUSPECT_COLOR, _IGNORE_COLOR = (0, 0, 255), (160, 160, 160)


def build_count_table(dataset: Dataset) -> tuple[list[str], list[list[str]]]:
    """Return the header and rows of a table with each split's images, ignore regions and boxes by class."""
    columns = dataset.splits | ({"total": dataset.get_samples()} if len(dataset.splits) > 1 else {})
    counts = [count_classes(samples, len(dataset.classes)) for samples in columns.values()]
    ignore_counts = list(map(count_ignore_regions, columns.values()))
    rows = [
        ("images", *map(len, columns.values())),
        ("images without boxes", *(sum(s.crowd.all() for s in samples) for samples in columns.values())),
        *([("crowd or ignore regions", *ignore_counts)] if any(ignore_counts) else []),
        ("boxes", *(column.sum() for column in counts)),
        *zip(dataset.classes, *counts, strict=True),
    ]
    return ["", *columns], [list(map(str, row)) for row in rows]


def _plot_histogram(values: np.ndarray, bins: np.ndarray, x_label: str, y_label: str) -> str:
    figure = create_figure(height=3)
    axes = figure.subplots()
    axes.hist(values, bins.tolist(), color="#d6402b", edgecolor="white")
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.locator_params("y", integer=True)
    return embed_figure(figure)


def _plot_class_counts(dataset: Dataset) -> str:
    totals = count_classes(dataset.get_samples(), len(dataset.classes))
    class_ids = np.sort(np.argsort(-totals)[:MAX_PLOTTED_CLASSES])
    figure = create_figure(height=max(3, len(class_ids) / 4))
    axes, offsets = figure.subplots(), np.zeros(len(class_ids))
    for split, samples in dataset.splits.items():
        counts = count_classes(samples, len(dataset.classes))[class_ids]
        axes.barh(range(len(class_ids)), counts, left=offsets, label=split)
        offsets += counts
    axes.set_yticks(range(len(class_ids)), [escape_plot_text(dataset.classes[i], 24) for i in class_ids])
    axes.invert_yaxis()
    axes.set(xlabel="boxes", xlim=(0, offsets.max() * 1.05 + 1))
    axes.locator_params("x", integer=True)
    axes.legend()
    return embed_figure(figure)


def _render_plots(dataset: Dataset) -> Iterator[CaptionedImage]:
    samples = [sample.select_annotations(np.flatnonzero(~sample.crowd)) for sample in dataset.get_samples()]
    box_counts = np.array([len(sample.labels) for sample in samples])
    if not box_counts.any():
        return
    yield _plot_class_counts(dataset), "Boxes of each class"

    extents = [(s.boxes[:, 2:] - s.boxes[:, :2]) * IMAGE_SIZE / max(s.width, s.height) for s in samples]
    sizes = np.sqrt(np.concatenate(extents).prod(1)).clip(max=IMAGE_SIZE)
    yield (
        _plot_histogram(
            sizes, np.linspace(0, sizes.max() + 1, 41), "square root of the area, pixels", "boxes"
        ),
        f"Box sizes with the image scaled to {IMAGE_SIZE} pixels: median {np.median(sizes):.0f}, "
        f"{np.mean(sizes < 8):.1%} under 8",
    )

    step = box_counts.max() // 40 + 1
    bins = np.arange(0, box_counts.max() + step + 1, step) - 0.5
    yield _plot_histogram(box_counts, bins, "boxes", "images"), f"Boxes per image: at most {box_counts.max()}"

    if rboxes_by_image := [sample.get_rboxes() for sample in samples if sample.polygons]:
        rboxes = np.concatenate(rboxes_by_image)
        is_elongated = rboxes[:, 2] >= MIN_ELONGATION * rboxes[:, 3]
        angles = np.degrees(rboxes[is_elongated, 4])
        yield (
            _plot_histogram(angles, np.linspace(-90, 90, 37), "degrees, clockwise", "boxes"),
            f"Angles of the long side. {1 - is_elongated.mean():.0%} of the boxes are too square to have one",
        )


def _draw_annotations(sample: Sample, classes: tuple[str, ...]) -> np.ndarray:
    """Return the annotated image on a margin, which shows shapes that extend beyond it."""
    scale = IMAGE_SIZE / max(sample.width, sample.height)
    size = [max(1, round(side * scale)) for side in (sample.width, sample.height)]
    image = cv2.resize(read_image(sample.path, IMAGE_SIZE), size, interpolation=cv2.INTER_AREA)
    canvas = np.pad(image, ((MARGIN, MARGIN), (MARGIN, MARGIN), (0, 0)), constant_values=225)
    is_suspect = np.any(list(find_suspect_boxes(sample).values()), axis=0)
    for index, polygon in enumerate(sample.get_polygons()):
        name = "ignore" if sample.crowd[index] else classes[sample.labels[index]]
        color = _IGNORE_COLOR if sample.crowd[index] else get_class_color(name)
        points = (polygon * scale + MARGIN).clip(2, np.add(size, 2 * MARGIN - 3)).round().astype(np.int32)
        if is_suspect[index]:
            cv2.polylines(canvas, [points], True, _SUSPECT_COLOR, 7, cv2.LINE_AA)
        cv2.polylines(canvas, [points], True, color, 2, cv2.LINE_AA)
        if is_suspect[index] or len(is_suspect) <= MAX_NAMED_BOXES:
            draw_label(canvas, name, points.min(0), color, 13)
    return canvas


def _render_gallery(dataset: Dataset, issues: list[ValidationIssue]) -> Iterator[CaptionedImage]:
    """Yield the images with errors, then those with most warnings, then an even sample of the rest."""
    issues_by_path: dict[Path, list[ValidationIssue]] = defaultdict(list)
    for issue in issues:
        issues_by_path[issue.path].append(issue)

    def get_severity(entry: tuple[str, Sample]) -> tuple[int, int]:
        image_issues = issues_by_path[entry[1].path]
        return sum(issue.is_error for issue in image_issues), sum(issue.count for issue in image_issues)

    entries = [(split, sample) for split, samples in dataset.splits.items() for sample in samples]
    faulty = sorted((entry for entry in entries if any(get_severity(entry))), key=get_severity, reverse=True)
    clean = [entry for entry in entries if not any(get_severity(entry))]
    clean = clean[:: len(clean) // (MAX_CLEAN_IMAGES + 1) + 1]
    for split, sample in faulty[:MAX_FAULTY_IMAGES] + clean[:MAX_CLEAN_IMAGES]:
        kinds = "; ".join(dict.fromkeys(issue.kind for issue in issues_by_path[sample.path]))
        caption = f"{sample.path.relative_to(dataset.root)} ({split}, {np.sum(~sample.crowd)} boxes)"
        with suppress(TomatodetError):  # a damaged image, which is listed among the issues
            uri = embed_image(_draw_annotations(sample, dataset.classes), IMAGE_SIZE + 2 * MARGIN)
            yield uri, f"{caption}: {kinds}" if kinds else caption


def write_dataset_report(path: Path, dataset: Dataset, issues: list[ValidationIssue]) -> Path:
    """Write the counts, plots and annotated images of `dataset` with its `issues`, and return `path`."""
    return write_page(
        path,
        "check.html",
        f"Data check: {dataset.root.resolve().name}",
        dataset=dataset,
        path_prefix=f"{dataset.root}{os.sep}" if dataset.root.name else "",
        issue_groups=group_issues(issues),
        error_count=sum(issue.count for issue in issues if issue.is_error),
        warning_count=sum(issue.count for issue in issues if not issue.is_error),
        box_count=count_classes(dataset.get_samples(), len(dataset.classes)).sum(),
        count_table=build_count_table(dataset),
        plots=list(_render_plots(dataset)),
        gallery=list(_render_gallery(dataset, issues)),
        max_issues=MAX_ISSUES_PER_KIND,
    )
