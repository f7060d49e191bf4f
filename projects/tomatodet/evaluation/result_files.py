"""Reading result files of any tool: predictions.jsonl, or COCO results."""

import gzip
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.data.dataset import Dataset
from tomatodet.evaluation.class_mapping import ClassMapping, build_class_mapping, select_role_overrides
from tomatodet.evaluation.image_index import MAX_JSON_BYTES, ImageIndex
from tomatodet.structures.detections import Detections
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.text import decode_text, read_text

METRICS_NAME, PREDICTIONS_NAME = "metrics.json", "predictions.jsonl"
RESULT_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
Record = dict[str, Any]  # one line of predictions.jsonl, or one detection


@dataclass(frozen=True)
class SavedPredictions:
    """The content of a result file, with one `Detections` for each sample."""

    samples: list[Sample]
    detections: list[Detections]
    run_metrics: dict[str, Any] | None  # the metrics.json beside the file, if it belongs to a finished run

    def build_class_mapping(
        self,
        data_classes: Sequence[str],
        class_map: Mapping[str, str] | None = None,
        class_roles: Mapping[str, str] | None = None,
    ) -> ClassMapping:
        """Map the file's classes to `data_classes`, as `build_class_mapping` does.

        A run records its model's classes, renames and roles. Other files show only the classes that occur.
        """
        model_classes = self.detections[0].classes
        if self.run_metrics is None:
            return build_class_mapping(
                model_classes, data_classes, class_map, partial=True, class_roles=class_roles
            )
        stored_roles = select_role_overrides(
            self.run_metrics.get("class_roles"), [*model_classes, *data_classes]
        )
        return build_class_mapping(
            model_classes,
            data_classes,
            class_map or self.run_metrics["class_overrides"],
            class_roles={**stored_roles, **(class_roles or {})},
        )


def is_result_file(path: Path | str) -> bool:
    """Return whether `path` has the suffix of a result file."""
    return str(path).lower().endswith(RESULT_SUFFIXES)


def read_run_metrics(directory: Path) -> dict[str, Any] | None:
    """Return the content of metrics.json, or None if `directory` is not a finished run."""
    path = directory / METRICS_NAME
    if not path.is_file() or not (directory / PREDICTIONS_NAME).is_file():
        return None
    try:
        metrics = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise TomatodetError(f"{path} is not valid JSON: {error}") from error
    return metrics if isinstance(metrics, dict) and "class_overrides" in metrics else None


def find_run_metrics(result_file: Path) -> dict[str, Any] | None:
    """Return the metrics of the finished run whose predictions `result_file` is, if any."""
    return read_run_metrics(result_file.parent) if result_file.name == PREDICTIONS_NAME else None


def _read_gzip_text(path: Path) -> str:
    try:
        with gzip.open(path) as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise TomatodetError(f"cannot decompress {path}: {error}") from error
    if len(content) > MAX_JSON_BYTES:
        raise TomatodetError(f"{path} expands to over {MAX_JSON_BYTES / 1e9:g} GB: save fewer detections")
    return decode_text(content, path)


def _read_json_values(path: Path) -> list[Any]:
    """Return the value of a JSON file, or of each line of a JSON Lines file."""
    text = _read_gzip_text(path) if path.suffix.lower() == ".gz" else read_text(path, MAX_JSON_BYTES)
    is_json_lines = ".jsonl" in path.name.lower()
    values = []
    for line_number, document in enumerate(text.split("\n") if is_json_lines else [text], 1):
        try:
            if document.strip():
                values.append(json.loads(document))
        except (ValueError, RecursionError) as error:
            location = f"line {line_number} of {path}" if is_json_lines else path
            raise TomatodetError(f"{location} is not valid JSON: {error}") from error
    return values


def _validate_numbers(detection: Record) -> None:
    numbers = [
        detection["score"],
        *(value for key in ("bbox", "box", "rbox") for value in detection.get(key, ())),
    ]
    if not set(map(type, numbers)) <= {int, float}:
        raise TomatodetError(f"a score or box is not numeric: {json.dumps(detection)[:200]}")


def _infer_category_ids(category_ids: set[Any], classes: Sequence[str]) -> dict[Any, str]:
    """Number `classes` from 0 or from 1, if only one of the two covers `category_ids`."""
    starts = [start for start in (0, 1) if category_ids <= set(range(start, start + len(classes)))]
    if len(starts) != 1:
        raise TomatodetError(
            f"cannot map its category ids to {', '.join(classes)}: add a category_name to each result"
        )
    logger.info(f"Category ids are read as the data's classes in order, from {starts[0]}.")
    return dict(enumerate(classes, starts[0]))


def _convert_coco_results(
    results: list[Record], dataset: Dataset, image_index: ImageIndex, split: str
) -> list[Record]:
    """Return COCO results as lines of predictions.jsonl, without image sizes."""
    file_names, class_names = image_index.read_coco_ids(split)
    unresolved = [result for result in results if result["image_id"] not in file_names]
    if any("file_name" not in result for result in unresolved) and len(unresolved) < len(results):
        raise TomatodetError(
            f"image_id {unresolved[0]['image_id']} is not a {split} image: is the file for another split?"
        )
    if unresolved:
        file_names, class_names = {}, {}  # written without the COCO file, so with other ids
    category_ids = {result["category_id"] for result in results if "category_name" not in result}
    if category_ids and not class_names:
        class_names = _infer_category_ids(category_ids, dataset.classes)
    if unknown_ids := category_ids - set(class_names):
        raise TomatodetError(f"category_id {unknown_ids.pop()} is not among the data's {class_names}")

    detections_by_image = defaultdict(list)
    for result in results:
        _validate_numbers(result)
        detection = {
            "label": result.get("category_name") or class_names[result["category_id"]],
            "score": result["score"],
        }
        if result.get("rbox") or len(result["bbox"]) == 5:
            detection["rbox"] = result.get("rbox") or result["bbox"]
        else:
            x, y, width, height = result["bbox"]
            detection["box"] = [x, y, x + width, y + height]
        image_name = result.get("file_name") or file_names.get(result["image_id"], result["image_id"])
        detections_by_image[image_name].append(detection)
    return [{"image": name, "detections": detections} for name, detections in detections_by_image.items()]


def _read_records(path: Path, dataset: Dataset, samples: Sequence[Sample], split: str) -> dict[int, Record]:
    """Return the file's record of each image that it has, by index into `samples`."""
    image_index, records = ImageIndex(dataset, samples), _read_json_values(path)
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
        if not all("detections" in record for record in records):
            records = _convert_coco_results(records, dataset, image_index, split)
    records_by_index = {}
    for record in records:
        if (index := image_index.find_sample(record["image"])) is None:
            continue
        if index in records_by_index:
            raise TomatodetError(f"it has two results for {samples[index].path.name}")
        records_by_index[index] = record
    if not records_by_index:
        raise TomatodetError(f"it names none of the {len(samples)} {split} images of {dataset.root}")
    return records_by_index


def _parse_detections(record: Record, sample: Sample, classes: Sequence[str]) -> Detections:
    detections = Detections.from_json({"width": sample.width, "height": sample.height, **record}, classes)
    if (detections.width, detections.height) != (sample.width, sample.height):
        raise TomatodetError(
            f"it has {sample.path.name} at {detections.width}x{detections.height}, "
            f"but the image is {sample.width}x{sample.height} after EXIF rotation"
        )
    if (detections.boxes[:, 2:] < detections.boxes[:, :2]).any():
        raise TomatodetError(f"a box in {sample.path.name} is not [x1, y1, x2, y2]")
    if ((detections.scores < 0) | (detections.scores > 1)).any():
        raise TomatodetError(f"a score in {sample.path.name} is not between 0 and 1")
    # `predict`'s scores are already totals, which `keep_best_stage` would derive again from `class_probs`.
    return replace(detections, class_probs=None)


def _collect_class_names(records: Sequence[Record]) -> list[str]:
    """Validate the detections of `records`, and return the sorted class names that occur."""
    detections = [detection for record in records for detection in record["detections"]]
    for detection in detections:
        _validate_numbers(detection)
        if not isinstance(detection["label"], str) or not detection["label"].strip():
            raise TomatodetError(f"the label {detection['label']!r} is not a class name")
    if 0 < sum("rbox" in detection for detection in detections) < len(detections):
        raise TomatodetError("only some of its detections have an rbox")
    return sorted({detection["label"] for detection in detections})


def read_predictions(path: Path, dataset: Dataset, samples: Sequence[Sample], split: str) -> SavedPredictions:
    """Read a result file's detections for `samples`.

    An image that the file omits has no detections. A finished run's file is the exception: it omits only
    images that the run did not score, and these are dropped from the returned samples.

    Args:
        path: A file with one of `RESULT_SUFFIXES`.
        dataset: The dataset of `samples`, which resolves the file's image names and COCO ids.
        samples: The images to be scored.
        split: Their split's name.
    """
    run_metrics = find_run_metrics(path)
    try:
        records = _read_records(path, dataset, samples, split)
        classes = _collect_class_names(list(records.values()))
        if run_metrics:
            classes = run_metrics["model_classes"]
        indices = sorted(records) if run_metrics else range(len(samples))
        detections = [
            _parse_detections(records.get(index, {"detections": []}), samples[index], classes)
            for index in indices
        ]
    except KeyError as error:
        raise TomatodetError(
            f"{path} is neither predictions.jsonl nor COCO results: it lacks {error}"
        ) from error
    except (TypeError, ValueError, AttributeError) as error:
        raise TomatodetError(f"{path} is neither predictions.jsonl nor COCO results: {error}") from error
    except TomatodetError as error:
        raise TomatodetError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    if len(records) < len(indices):
        logger.warning(
            f"{path} omits {len(samples) - len(records)} of {len(samples)} images: "
            "their annotations count as false negatives."
        )
    if run_metrics and run_metrics["oriented"]:
        detections = [
            result if len(result) else replace(result, rboxes=np.zeros((0, 5))) for result in detections
        ]
    return SavedPredictions([samples[index] for index in indices], detections, run_metrics)
