"""The tables, plots and page of a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tomatodet.evaluation.bootstrap import (
    RESAMPLE_COUNT,
    Gain,
    compute_gain,
    compute_resampled_maps,
    resample_images,
)
from tomatodet.evaluation.error_analysis import analyze_errors
from tomatodet.evaluation.metrics import METRICS
from tomatodet.reports import plots
from tomatodet.reports.evaluation_tables import Table
from tomatodet.reports.gallery import render_side_by_side
from tomatodet.reports.model_cost import COSTS
from tomatodet.reports.model_results import ModelResult, are_comparable
from tomatodet.structures.sample import Sample
from tomatodet.utils.progress import track_progress
from tomatodet.utils.tables import escape_markdown, format_latex_table, format_markdown_table, write_csv
from tomatodet.visualization.html import write_page

COMPARISON_OUTPUTS = ("table.md", "table.csv", "table.tex", "report.html", "plots")
Gains = dict[str, dict[str, Gain]]  # by model name, then by metric
Costs = Sequence[Mapping[str, Any]]  # the result of `measure_cost` for each model

_MAP_KEYS = ("map50", "map50_95")
_COLUMNS = METRICS | {f"prob_iou_{key}": f"ProbIoU {METRICS[key]}" for key in _MAP_KEYS}
_METHOD = (
    "Figures are percentages: the mean over seeds, ± their standard deviation. A gain is in points over "
    f"the first row, with its 95% interval from {RESAMPLE_COUNT} paired resamples of the images. It is "
    "within noise if that interval contains zero, and within seed noise if Welch's t-test on the seeds "
    "cannot distinguish the rows."
)


def _get_seed_values(model: ModelResult) -> dict[str, list[float]]:
    """Return each available metric's value for each seed."""
    values = {key: [getattr(run, key) for run in model.runs] for key in METRICS}
    if model.prob_iou_runs:
        values |= {f"prob_iou_{key}": [getattr(run, key) for run in model.prob_iou_runs] for key in _MAP_KEYS}
    return values


def _compute_gains(models: Sequence[ModelResult]) -> Gains:
    """Return the gain in each mAP of every model that is comparable with the first."""
    baseline, *others = (model for model in models if are_comparable(model.runs[0], models[0].runs[0]))
    if not others:
        return {}
    image_count = baseline.runs[0].matches.image_count
    draw_counts = resample_images(image_count)
    resampled_maps = {
        model.name: np.mean([compute_resampled_maps(run.matches, draw_counts) for run in model.runs], 0)
        for model in track_progress([baseline, *others], "Resampling")
    }
    baseline_values = _get_seed_values(baseline)
    gains: Gains = {}
    for model in others:
        values, differences = (
            _get_seed_values(model),
            resampled_maps[model.name] - resampled_maps[baseline.name],
        )
        gains[model.name] = {
            key: compute_gain(values[key], baseline_values[key], differences[:, index], image_count)
            for index, key in enumerate(_MAP_KEYS)
        }
    return gains


def _format_percentage(values: Sequence[float]) -> str:
    if not values:
        return ""
    deviation = f" ± {100 * np.std(values, ddof=1):.1f}" if len(values) > 1 else ""
    return f"{100 * np.mean(values):.1f}{deviation}"


def _build_results_table(models: Sequence[ModelResult], costs: Costs) -> Table:
    rows = [
        {"Model": model.name, "Seeds": str(len(model.runs))}
        | {title: _format_percentage(_get_seed_values(model).get(key, [])) for key, title in _COLUMNS.items()}
        | {title: format(cost[key], spec) if key in cost else "" for key, (title, spec) in COSTS.items()}
        for model, cost in zip(models, costs, strict=True)
    ]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    return header, [[row[title] for title in header] for row in rows]


def _build_gains_table(gains: Gains) -> Table:
    rows = []
    for name, gain_by_metric in gains.items():
        row = [name]
        for gain in gain_by_metric.values():
            row += [
                f"{100 * gain.value:+.1f} ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})",
                gain.verdict,
            ]
        rows.append(row)
    return ["Model", "mAP50 gain", "Verdict", "mAP50-95 gain", "Verdict"], rows


def _describe_verdicts(gains: Gains, key: str, baseline_name: str) -> str:
    names_by_verdict: dict[str, list[str]] = {}
    for name, gain_by_metric in gains.items():
        names_by_verdict.setdefault(gain_by_metric[key].verdict, []).append(f'"{name}"')
    if all(verdict.startswith("within") for verdict in names_by_verdict):
        return f"In {METRICS[key]}, every difference from {baseline_name} is within noise."
    clauses = (
        f"{', '.join(names)} {'is' if len(names) == 1 else 'are'} {verdict}"
        for verdict, names in names_by_verdict.items()
    )
    return f"In {METRICS[key]}, against {baseline_name}: {'; '.join(clauses)}."


def _describe_conclusion(models: Sequence[ModelResult], gains: Gains) -> str:
    baseline_name = models[0].name
    sentences = [_describe_verdicts(gains, key, baseline_name) for key in _MAP_KEYS if gains]
    if any("one seed" in gain.verdict for model_gains in gains.values() for gain in model_gains.values()):
        sentences.append("One seed cannot show how much another training run would differ.")
    if incomparable := [model.name for model in models[1:] if model.name not in gains]:
        sentences.append(
            f"Not comparable with {baseline_name}, for other classes or another box type: "
            f"{', '.join(incomparable)}."
        )
    return " ".join(sentences)


def _write_csv_table(path: Path, models: Sequence[ModelResult], costs: Costs, gains: Gains) -> None:
    """Write one number to a cell, on the 0 to 1 scale of metrics.json."""
    rows = []
    for model, cost in zip(models, costs, strict=True):
        row: dict[str, object] = {"model": model.name, "seeds": len(model.runs)}
        for key, values in _get_seed_values(model).items():
            row[key] = np.mean(values)
            if len(values) > 1:
                row[f"{key}_std"] = np.std(values, ddof=1)
        row |= cost
        for key, gain in gains.get(model.name, {}).items():
            row |= {
                f"{key}_gain_{name}".removesuffix("_value"): value for name, value in asdict(gain).items()
            }
        rows.append(
            {key: round(value, 5) if isinstance(value, float) else value for key, value in row.items()}
        )
    header = list(dict.fromkeys(key for row in rows for key in row))
    write_csv(path, header, [[row.get(key, "") for key in header] for row in rows])


def _create_figures(models: Sequence[ModelResult], gains: Gains) -> list[plots.NamedFigure]:
    figures = []
    if gains:
        for key in _MAP_KEYS:
            figure = plots.plot_gains({name: gain[key] for name, gain in gains.items()}, METRICS[key])
            figures.append(
                (f"gain_{key}", f"Gain in {METRICS[key]}, with its 95% interval over images", figure)
            )
    if any(history for model in models for history in model.histories):
        for key in _MAP_KEYS:
            figure = plots.plot_model_histories({model.name: model.histories for model in models}, key)
            figures.append((key, f"{METRICS[key]} by epoch; shading spans the seeds", figure))
    figure = plots.plot_model_pr_curves({model.name: [run.matches for run in model.runs] for model in models})
    return [*figures, ("precision_recall", "Precision and recall at IoU 0.5, the mean over classes", figure)]


def write_comparison(
    output_directory: Path,
    title: str,
    setting: str,
    samples: Sequence[Sample],
    models: Sequence[ModelResult],
    costs: Costs,
) -> None:
    """Write `COMPARISON_OUTPUTS`.

    Args:
        output_directory: An existing directory.
        title: The page's title.
        setting: Sentences on how the models were trained and scored.
        samples: The scored images.
        models: The rows, baseline first.
        costs: The result of `measure_cost` for each row.
    """
    gains = _compute_gains(models)
    if conditions := dict.fromkeys(f"{cost['imgsz']} px on {cost['backend']}" for cost in costs if cost):
        setting += f" Cost and latency at {' or '.join(conditions)}."
    tables = [_build_results_table(models, costs)]
    if gains:
        tables.append(_build_gains_table(gains))
    conclusion = _describe_conclusion(models, gains)

    markdown_blocks = [
        escape_markdown(setting),
        *(format_markdown_table(*table) for table in tables),
        escape_markdown(conclusion),
    ]
    latex_blocks = [format_latex_table(*table) for table in tables]
    for name, blocks in (("table.md", markdown_blocks), ("table.tex", latex_blocks)):
        (output_directory / name).write_text(
            "\n\n".join(filter(None, blocks)) + "\n", "utf-8", "backslashreplace"
        )
    _write_csv_table(output_directory / "table.csv", models, costs, gains)
    errors_by_model = {
        model.name: analyze_errors(model.one_stage.matches, model.one_stage.best_conf) for model in models
    }
    write_page(
        output_directory / "report.html",
        "comparison.html",
        title,
        setting=setting,
        conclusion=conclusion,
        tables=tables,
        method=_METHOD,
        plots=plots.save_figures(_create_figures(models, gains), output_directory / "plots"),
        grids=render_side_by_side(errors_by_model, samples, output_directory / "plots"),
    )
