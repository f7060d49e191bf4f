"""Several models in one table, with significance tests of their differences: `tomatodet compare`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tomatodet.apis.studies import (
    STUDIES,
    TrainingRow,
    create_config_row,
    get_default_work_dir,
    get_study_rows,
    train_rows,
)
from tomatodet.data.load import load_dataset
from tomatodet.evaluation.result_files import PREDICTIONS_NAME, find_run_metrics
from tomatodet.reports.comparison_report import COMPARISON_OUTPUTS, write_comparison
from tomatodet.reports.model_cost import measure_cost
from tomatodet.reports.model_results import find_result_files, load_model_results
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import open_output_directory
from tomatodet.utils.progress import track_progress


def compare(
    sources: str | Path | Sequence[str | Path],
    data: str | Path | None = None,
    *,
    seeds: Sequence[int] | None = None,
    recipe: str | None = None,
    epochs: int | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    work_dir: str | Path | None = None,
    split: str = "val",
    class_map: Mapping[str, str] | None = None,
    class_roles: Mapping[str, str] | None = None,
    cost: bool = True,
    configs: Sequence[str | Path] = (),
    out: str | Path | None = None,
) -> Path:
    """Compare models on the same images, after training those that are given as configs or as a study.

    Args:
        sources: Finished runs, result files, `.py` configs and at most one name of `STUDIES`. The first row
            is the baseline. `NAME=PATH` names a row, and runs with one name are its seeds.
        data: The dataset's directory; if nothing is trained, by default the one that the runs used.
        seeds: The training seeds; by default only 0.
        recipe: `paper` or `recommended`, from scratch. By default a study uses `paper`, and a config its own
            recipe and `load_from`.
        epochs: Replaces the recipe's value for every trained row; likewise `imgsz` and `batch`.
        work_dir: The directory of the training runs; by default `out`/runs, or one in `runs/studies/`.
        split: The images to score if every row is a result file. Runs are compared on the images that all
            of them scored.
        class_map: Renames classes before they are matched; an empty new name excludes the class.
        class_roles: `fruit`, `cluster` or `other` by class name.
        cost: Measure parameters, GFLOPs and latency of the rows that have weights.
        configs: The configs of finished runs with third-party modules, which `cost` needs.
        out: The output directory; by default a new one in `runs/`.

    Returns:
        The output directory.
    """
    sources = [sources] if isinstance(sources, str | Path) else sources
    studies = [source for source in sources if isinstance(source, str) and source in STUDIES]
    if len(studies) > 1 or not sources:
        raise TomatodetError("`sources` takes runs, result files or configs, and at most one study")
    # Resolved before any training, so that a mistyped path does not cost hours.
    result_files, training_rows = _resolve_sources(sources, recipe)
    budget = {"recipe": recipe, "epochs": epochs, "imgsz": imgsz, "batch": batch}
    if not training_rows and any(option is not None for option in (seeds, work_dir, *budget.values())):
        raise TomatodetError(f"the training options apply to a config or a study: {', '.join(STUDIES)}")
    if training_rows and (data is None or split != "val"):
        raise TomatodetError("a study or a config needs `data`, and is scored on its val split")
    if studies:
        budget["recipe"] = recipe or "paper"
    data = Path(data or _get_recorded_data(result_files))
    dataset = load_dataset(data)

    with open_output_directory(
        out,
        "compare",
        COMPARISON_OUTPUTS,
        data_root=dataset.root,
        replaceable=COMPARISON_OUTPUTS if out and _holds_comparison(Path(out).expanduser()) else (),
    ) as output_directory:
        if training_rows:
            if work_dir is None:
                work_dir = output_directory / "runs" if out else get_default_work_dir(data, budget)
            runs = train_rows(training_rows, data, Path(work_dir), seeds or [0], budget, class_roles)
            result_files |= {name: [run / PREDICTIONS_NAME for run in runs[name]] for name in runs}
        samples, models = load_model_results(result_files, dataset, split, class_map, class_roles)
        costs: list[dict[str, Any]] = [{} for _ in models]
        if cost:
            row_configs = {row.name: [row.config] for row in training_rows}
            costs = [
                measure_cost(model.directory, model.run_metrics, row_configs.get(model.name, configs))
                for model in track_progress(models, "Timing")
            ]
        setting = _describe_training(training_rows, budget)
        setting += f"Scored on {len(samples)} images of {data.resolve().name}."
        title = studies[0] if studies else "Comparison"
        write_comparison(output_directory, title, setting, samples, models, costs)
    logger.info(f"Report: {output_directory / 'report.html'}")
    return output_directory


def _split_row_name(source: str | Path, sources: Sequence[str | Path]) -> tuple[str, Path]:
    """Parse `NAME=PATH`. A bare path is named by its file name if that is distinctive, or else in full."""
    name, separator, path = str(source).partition("=")
    if separator and not Path(source).exists():
        return name, Path(path)

    def get_short_name(path: str | Path) -> str:
        return Path(path).absolute().name.partition(".json")[0].removesuffix(".py")

    name = get_short_name(source)
    is_distinctive = list(map(get_short_name, sources)).count(name) == 1 and name != "predictions"
    return name if is_distinctive else str(source), Path(source)


def _resolve_sources(
    sources: Sequence[str | Path], recipe: str | None
) -> tuple[dict[str, list[Path]], list[TrainingRow]]:
    """Return each row's result files (none until trained) in source order, and the rows to train."""
    result_files: dict[str, list[Path]] = {}
    training_rows: list[TrainingRow] = []
    for source in sources:
        name, path = _split_row_name(source, sources)
        if isinstance(source, str) and source in STUDIES:
            new_rows = get_study_rows(source, recipe)
        elif path.suffix == ".py":
            new_rows = [create_config_row(name, path, recipe)]
        else:
            new_rows = []
            for file in find_result_files(path):
                if any(map(file.samefile, result_files.setdefault(name, []))):
                    raise TomatodetError(f"{path} is given twice")
                result_files[name].append(file)
        training_rows += new_rows
        for row in new_rows:
            result_files.setdefault(row.name, [])
    trained_names = [row.name for row in training_rows]
    for name in trained_names:
        if result_files[name] or trained_names.count(name) > 1:
            raise TomatodetError(f"two rows are named {name}: give one of them another NAME=PATH")
    return result_files, training_rows


def _get_recorded_data(result_files: Mapping[str, Sequence[Path]]) -> str:
    runs = (find_run_metrics(path) for paths in result_files.values() for path in paths)
    directories = {str(run.get("data")) for run in runs if run}
    if len(directories) != 1 or not Path(directory := directories.pop()).is_dir():
        raise TomatodetError("give the dataset to compare on as `data`")
    return directory


def _holds_comparison(directory: Path) -> bool:
    """Recognize the outputs of version 0.1, which wrote no manifest, so that its studies resume in place."""
    table = directory / "table.csv"
    if not table.is_file() or (directory / "metrics.json").exists():
        return False
    with table.open("rb") as file:
        return b"model,seeds,precision," in file.read(32)


def _describe_training(rows: Sequence[TrainingRow], budget: Mapping[str, Any]) -> str:
    if not rows:
        return ""
    start = "From scratch" if all(row.recipe for row in rows) else "Configs keep their own recipe and start"
    settings = ", ".join(f"{key} {value}" for key, value in budget.items() if value)
    return f"{start}; {settings}. " if settings else f"{start}. "
