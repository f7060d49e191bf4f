"""Scoring weights or a result file on an annotated dataset: `tomatodet test`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tomatodet.data.dataset import Dataset
from tomatodet.data.load import load_dataset
from tomatodet.data.split import select_split
from tomatodet.evaluation.class_mapping import select_role_overrides
from tomatodet.evaluation.evaluation_set import EvaluationSet, select_evaluation_set
from tomatodet.evaluation.metrics import EVALUATION_CONF
from tomatodet.evaluation.result_files import is_result_file, read_predictions
from tomatodet.evaluation.robustness import measure_corrupted_maps, measure_recalls
from tomatodet.inference.detector import Detector
from tomatodet.inference.shared_passes import stream_detectors
from tomatodet.reports.evaluation_report import REPORT_OUTPUTS, write_report
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import open_output_directory
from tomatodet.utils.progress import track_progress


def evaluate(
    weights: str | Path,
    data: str | Path,
    *,
    split: str = "val",
    imgsz: int | None = None,
    out: str | Path | None = None,
    backend: str | None = None,
    config: str | Path | None = None,
    tile: int | None = None,
    class_map: Mapping[str, str] | None = None,
    class_roles: Mapping[str, str] | None = None,
    corruptions: bool = False,
) -> dict[str, Any]:
    """Score a model or a result file, and write metrics.json, predictions.jsonl and report.html.

    Args:
        weights: A zoo name, a checkpoint, an exported file, or a result file of any tool.
        data: The dataset's directory. It may hold only negative images.
        split: `val`, `test`, `train` or `all`.
        imgsz: As for `Detector`; likewise `backend`, `config` and `tile`.
        out: The output directory; by default a new one in `runs/`.
        class_map: Renames classes before they are matched; an empty new name excludes the class.
        class_roles: `fruit`, `cluster` or `other` by class name, for the model's classes and the dataset's.
        corruptions: Also measure mAP under corruptions, and recall by distance and under magenta LEDs.

    Returns:
        The content of metrics.json.
    """
    source, dataset = Path(weights), load_dataset(Path(data))
    with open_output_directory(
        out, "test", REPORT_OUTPUTS, inputs=[source], data_root=dataset.root
    ) as output_directory:
        if not is_result_file(source):
            detector = Detector(weights, None, imgsz, backend, tile, config)
            evaluation_set = select_evaluation_set(dataset, detector.card, split, class_map, class_roles)
            results, metadata = _run_detector(detector, evaluation_set, corruptions)
            metadata["weights"] = str(source.resolve() if source.is_file() else weights)
        elif corruptions or any(option is not None for option in (imgsz, backend, config, tile)):
            raise TomatodetError(
                "`corruptions`, `imgsz`, `backend`, `config` and `tile` need weights, not a result file"
            )
        else:
            evaluation_set, results = _read_result_file(source, dataset, split, class_map, class_roles)
            metadata = {"predictions": str(source.resolve())}

        metrics = write_report(
            output_directory,
            evaluation_set.samples,
            dataset.classes,
            title=f"{source.name} on {dataset.root.resolve().name}",
            mapping=evaluation_set.mapping,
            metadata={**evaluation_set.metadata, **metadata},
            history_directory=source.parent if source.name in ("best.pth", "last.pth") else None,
            **results,
        )
    logger.info(f"Report: {output_directory / 'report.html'}")
    return metrics


def _run_detector(
    detector: Detector, evaluation_set: EvaluationSet, corruptions: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the detection arguments of `write_report`, and more entries for metrics.json."""
    samples, mapping = evaluation_set.samples, evaluation_set.mapping
    if corruptions and not any(len(sample.labels) for sample in samples):
        raise TomatodetError(f"`corruptions` needs annotations, and the {len(samples)} images have none")
    create_detector = partial(
        Detector,
        detector.backend,
        imgsz=detector.imgsz,
        tile=detector.tile,
        class_roles=select_role_overrides(mapping.role_overrides, mapping.model_classes),
    )
    multi_label, one_stage, default = (
        create_detector(EVALUATION_CONF, all_classes=True),
        create_detector(EVALUATION_CONF),
        create_detector(),
    )
    stream = stream_detectors([multi_label, one_stage, default], (sample.path for sample in samples))
    columns = zip(*track_progress(stream, "Testing", len(samples)), strict=True)
    results = dict(zip(("detections", "one_stage_detections", "default_detections"), columns, strict=True))

    metadata: dict[str, Any] = {"imgsz": detector.imgsz, "tile": detector.tile}
    if corruptions:
        metadata["recall_by_condition"] = measure_recalls(default, samples, mapping)
        metadata["corruptions"] = measure_corrupted_maps(multi_label, samples, mapping)
    return {**results, "conf": default.conf}, metadata


def _read_result_file(
    path: Path,
    dataset: Dataset,
    split: str,
    class_map: Mapping[str, str] | None,
    class_roles: Mapping[str, str] | None,
) -> tuple[EvaluationSet, dict[str, Any]]:
    """Return what the file covers, and the detection arguments of `write_report`."""
    split, samples = select_split(dataset, split)
    saved = read_predictions(path, dataset, samples, split)
    mapping = saved.build_class_mapping(dataset.classes, class_map, class_roles)
    logger.info(mapping.describe())
    metadata = {"data": str(dataset.root.resolve()), "split": split}
    conf = (saved.run_metrics or {}).get("fruit", {}).get("conf")
    return EvaluationSet(split, saved.samples, mapping, metadata), {
        "detections": saved.detections,
        "conf": conf,
    }
