"""The rows of a comparison: runs and result files, scored again on the images that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tomatodet.data.dataset import Dataset
from tomatodet.data.split import select_split
from tomatodet.evaluation.fruit_metrics import keep_one_stage_per_fruit
from tomatodet.evaluation.metrics import EvaluationResult, compute_metrics
from tomatodet.evaluation.result_files import (
    PREDICTIONS_NAME,
    SavedPredictions,
    find_run_metrics,
    is_result_file,
    read_predictions,
    read_run_metrics,
)
from tomatodet.reports.history import History, read_history
from tomatodet.structures.iou import compute_aligned_prob_iou
from tomatodet.structures.sample import Sample
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger


@dataclass(frozen=True)
class ModelResult:
    """One model's results, with one run for each seed."""

    name: str
    runs: list[EvaluationResult]
    prob_iou_runs: list[EvaluationResult]  # empty for horizontal boxes
    histories: list[History]
    one_stage: EvaluationResult  # of the first run, with one stage per fruit
    directory: Path  # of the first run
    run_metrics: dict[str, Any]  # its metrics.json, if it has one


def are_comparable(first: EvaluationResult, second: EvaluationResult) -> bool:
    """Return whether two results have the same box type and the same grouping of the dataset's classes."""
    return (
        first.matches.oriented == second.matches.oriented
        and first.matches.mapping.from_data == second.matches.mapping.from_data
    )


def find_result_files(path: Path) -> list[Path]:
    """Return the result files of `path`: a result file, a finished run, or a directory of `seed-*` runs."""
    if path.is_file() and is_result_file(path):
        return [path]
    if not path.is_dir():
        raise TomatodetError(f"{path} is not a study, a config, a run's directory or a result file")
    directories = sorted(path.glob("seed-*")) or [path]
    for directory in directories:
        if not read_run_metrics(directory):
            raise TomatodetError(
                f"{directory} is not a finished run: resume its training, or test its weights"
            )
    return [directory / PREDICTIONS_NAME for directory in directories]


def _read_shared_predictions(
    paths: Sequence[Path], dataset: Dataset, split: str
) -> tuple[list[Sample], dict[Path, SavedPredictions]]:
    """Return the images that all runs scored, or `split` if there is no run, and each file's content."""
    all_samples = dataset.get_samples()
    saved = {
        path: read_predictions(path, dataset, all_samples, "annotated")
        for path in paths
        if find_run_metrics(path)
    }
    if saved:
        split = "compared"
        scored_paths = [{sample.path for sample in run.samples} for run in saved.values()]
        shared_paths = set.intersection(*scored_paths)
        if not shared_paths:
            raise TomatodetError(
                "these runs share no scored image: test their weights on one split, and compare those results"
            )
        if excluded_count := len(set.union(*scored_paths) - shared_paths):
            logger.warning(
                f"Comparing on the {len(shared_paths)} images that every run scored; "
                f"{excluded_count} others are excluded."
            )
        samples = [sample for sample in all_samples if sample.path in shared_paths]
    else:
        split, samples = select_split(dataset, split)
    saved |= {path: read_predictions(path, dataset, samples, split) for path in paths if path not in saved}
    return samples, saved


def load_model_results(
    result_files: Mapping[str, Sequence[Path]],
    dataset: Dataset,
    split: str,
    class_map: Mapping[str, str] | None = None,
    class_roles: Mapping[str, str] | None = None,
) -> tuple[list[Sample], list[ModelResult]]:
    """Score every model on the same images.

    Args:
        result_files: For each model's name, one result file for each seed.
        dataset: The annotated images.
        split: The images to score if none of the files belongs to a run.
        class_map: Class renames; see `build_class_mapping`.
        class_roles: Roles by class name.

    Returns:
        The scored images, and each model's results in the order of `result_files`.
    """
    all_paths = [path for paths in result_files.values() for path in paths]
    samples, saved = _read_shared_predictions(all_paths, dataset, split)
    models = []
    for name, paths in result_files.items():
        runs, prob_iou_runs, one_stage = [], [], None
        for predictions in (saved[path] for path in paths):
            try:
                mapping = predictions.build_class_mapping(dataset.classes, class_map, class_roles)
            except TomatodetError as error:
                raise TomatodetError(f"{name}: {error}") from error
            image_paths = (sample.path for sample in predictions.samples)
            detections_by_path = dict(zip(image_paths, predictions.detections, strict=True))
            detections = [detections_by_path[sample.path] for sample in samples]
            runs.append(compute_metrics(samples, dataset.classes, detections, mapping))
            if not are_comparable(runs[0], runs[-1]):
                raise TomatodetError(
                    f"the runs named {name} differ in classes or box type, so they are not seeds"
                )
            if runs[0].matches.oriented:
                prob_iou_runs.append(
                    compute_metrics(samples, dataset.classes, detections, mapping, compute_aligned_prob_iou)
                )
            if one_stage is None:
                one_stage = compute_metrics(
                    samples, dataset.classes, keep_one_stage_per_fruit(detections, mapping), mapping
                )
        assert one_stage is not None
        histories = [read_history(path.parent) for path in paths if saved[path].run_metrics]
        run_metrics = saved[paths[0]].run_metrics or {}
        models.append(
            ModelResult(name, runs, prob_iou_runs, histories, one_stage, paths[0].parent, run_metrics)
        )
    for description in dict.fromkeys(model.one_stage.matches.mapping.describe() for model in models):
        logger.info(description)
    return samples, models
