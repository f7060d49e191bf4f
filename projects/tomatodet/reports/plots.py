"""The matplotlib figures of the evaluation and comparison reports."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tomatodet.evaluation.bootstrap import Gain
from tomatodet.evaluation.matching import Matches
from tomatodet.evaluation.metrics import (
    CONF_GRID,
    METRICS,
    RECALL_GRID,
    EvaluationResult,
    compute_conf_curves,
    compute_pr_curve,
)
from tomatodet.reports.history import History
from tomatodet.visualization.drawing import get_class_color
from tomatodet.visualization.html import CaptionedImage, create_figure, embed_figure, escape_plot_text

NamedFigure = tuple[str, str, Figure]  # the file's stem, the caption, and the figure

_MAX_LEGEND_ENTRIES = 12
_MAX_MARKED_POINTS = 14


def save_figures(figures: Sequence[NamedFigure], directory: Path) -> list[CaptionedImage]:
    """Write each figure to `directory` as a PNG file, and return it embedded, with its caption."""
    return [(embed_figure(figure, directory / f"{stem}.png"), caption) for stem, caption, figure in figures]


def _create_axes(x_label: str, y_label: str, *, unit_range: bool = True) -> tuple[Figure, Axes]:
    figure = create_figure()
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.set_axisbelow(True)
    if unit_range:
        axes.set_ylim(0, 1.02)
    if x_label in ("epoch", "severity"):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure, axes


def _add_legend(axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        labels = [escape_plot_text(label) for label in labels[:_MAX_LEGEND_ENTRIES]]
        axes.legend(handles[:_MAX_LEGEND_ENTRIES], labels, fontsize=8, framealpha=0.7)


def _add_line(axes: Axes, x: np.ndarray, y: np.ndarray, label: str, **style: Any) -> None:
    is_finite = np.isfinite(y)
    marker = "." if is_finite.sum() <= _MAX_MARKED_POINTS else ""
    # The space keeps a label with a leading underscore in the legend.
    axes.plot(x[is_finite], y[is_finite], label=f" {label}", marker=marker, **style)


def _get_class_colors(names: Sequence[str]) -> list[Any]:
    """Return the colors of annotated images, darkened for a white page, unless two classes share one."""
    colors = [tuple(channel / 310 for channel in get_class_color(name)[::-1]) for name in names]
    return colors if len(set(colors)) == len(names) else [f"C{index}" for index in range(len(names))]


def plot_losses(history: History) -> Figure:
    """Plot each loss column of `history` by epoch."""
    figure, axes = _create_axes("epoch", "training loss", unit_range=False)
    for column, values in history.items():
        if "loss" in column:
            _add_line(axes, history["epoch"], values, column)
    _add_legend(axes)
    return figure


def plot_metric_history(history: History) -> Figure:
    """Plot the validation metrics of `history` by epoch."""
    figure, axes = _create_axes("epoch", "on val")
    for column, title in METRICS.items():
        if column in history:
            _add_line(axes, history["epoch"], history[column], title)
    _add_legend(axes)
    return figure


def plot_pr_curves(result: EvaluationResult) -> Figure:
    """Plot each annotated class's precision by recall."""
    figure, axes = _create_axes("recall", "precision")
    for name, color in zip(result.per_class, _get_class_colors(list(result.per_class)), strict=True):
        curve = compute_pr_curve(result.matches, result.matches.mapping.classes.index(name))
        _add_line(axes, RECALL_GRID, curve, f"{name} {result.per_class[name]['map50']:.3f}", color=color)
    axes.set_xlim(0, 1)
    _add_legend(axes)
    return figure


def plot_f1_curves(result: EvaluationResult) -> Figure:
    """Plot each annotated class's F1, and their mean, by score threshold."""
    figure, axes = _create_axes("score threshold", "F1")
    names, classes = list(result.per_class), result.matches.mapping.classes
    curves = [compute_conf_curves(result.matches, classes.index(name))[2] for name in names]
    axes.axvline(
        result.best_conf, color="gray", linestyle=":", label=f" best threshold {result.best_conf:.2f}"
    )
    if len(names) > 1:
        _add_line(axes, CONF_GRID, np.mean(curves, 0), "mean", color="black", linewidth=2.2)
    for name, curve, color in zip(names, curves, _get_class_colors(names), strict=True):
        _add_line(axes, CONF_GRID, curve, name, color=color)
    axes.set_xlim(0, 1)
    _add_legend(axes)
    return figure


def plot_confusion_matrix(counts: Sequence[Sequence[int]], classes: Sequence[str]) -> Figure:
    """Plot (classes, classes) counts by annotated and predicted class, normalized by row."""
    matrix = np.array(counts)
    fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    labels = [escape_plot_text(name, 18) for name in classes]
    figure = create_figure()
    axes = figure.add_subplot(xlabel="predicted", ylabel="annotated")
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    axes.set_xticks(range(len(labels)), labels, rotation=25, ha="right", fontsize=8)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    if len(labels) <= _MAX_LEGEND_ENTRIES:
        for row, column in np.argwhere(matrix):
            text = f"{fractions[row, column]:.2f}\n({matrix[row, column]})"
            color = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, text, color=color, ha="center", va="center", fontsize=8)
    return figure


def plot_breakdown(bins: Sequence[Mapping[str, Any]], x_label: str) -> Figure:
    """Plot mAP50 and recall of `by_size` or `by_brightness` of metrics.json."""
    figure, axes = _create_axes(x_label, "")
    positions = np.arange(len(bins))
    for offset, key, label in ((-0.2, "map50", "mAP50"), (0.2, "recall", "recall")):
        bars = axes.bar(positions + offset, [entry[key] for entry in bins], 0.38, label=label)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(positions, [f"{entry['band']}\nn = {entry['labels']}" for entry in bins], fontsize=8)
    axes.set_ylim(0, 1.08)
    axes.legend(fontsize=8, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    return figure


def plot_corruptions(clean_map50: float, corruptions: Mapping[str, Sequence[Mapping[str, float]]]) -> Figure:
    """Plot mAP50 by severity for `corruptions` of metrics.json, with `clean_map50` at severity 0."""
    figure, axes = _create_axes("severity", "mAP50")
    for name, entries in corruptions.items():
        values = np.array([clean_map50, *(entry["map50"] for entry in entries)])
        _add_line(axes, np.arange(len(values)), values, name)
    _add_legend(axes)
    return figure


def plot_model_histories(histories_by_model: Mapping[str, Sequence[History]], column: str) -> Figure:
    """Plot one metric by epoch for each model: the mean over its seeds, with their range shaded."""
    figure, axes = _create_axes("epoch", f"{METRICS[column]} on val", unit_range=False)
    for index, (name, histories) in enumerate(histories_by_model.items()):
        if not (histories := [history for history in histories if column in history]):
            continue
        epochs = min((history["epoch"] for history in histories), key=len)
        values = np.stack([history[column][: len(epochs)] for history in histories])
        _add_line(axes, epochs, values.mean(0), name, color=f"C{index}")
        is_finite = np.isfinite(values).all(0)
        lower, upper = values.min(0)[is_finite], values.max(0)[is_finite]
        axes.fill_between(epochs[is_finite], lower, upper, color=f"C{index}", alpha=0.15, lw=0)
    _add_legend(axes)
    return figure


def plot_model_pr_curves(matches_by_model: Mapping[str, Sequence[Matches]]) -> Figure:
    """Plot precision by recall for each model: the mean over its classes and seeds."""
    figure, axes = _create_axes("recall", "precision")
    for name, runs in matches_by_model.items():
        curves = [
            compute_pr_curve(matches, class_id)
            for matches in runs
            for class_id in np.unique(matches.gt_instances.class_ids)
        ]
        _add_line(axes, RECALL_GRID, np.mean(curves, 0), name)
    axes.set_xlim(0, 1)
    _add_legend(axes)
    return figure


def plot_gains(gain_by_model: Mapping[str, Gain], metric_title: str) -> Figure:
    """Plot each model's difference from the baseline with its interval, in percentage points."""
    figure, axes = _create_axes(f"{metric_title} points over the baseline", "", unit_range=False)
    values, lower, upper = (
        100 * np.array([(gain.value, gain.low, gain.high) for gain in gain_by_model.values()]).T
    )
    positions = np.arange(len(values))
    axes.axvline(0, color="black", linewidth=1)
    axes.hlines(positions, lower, upper, linewidth=2)
    axes.plot(values, positions, "o")
    axes.set_yticks(positions, [escape_plot_text(name, 30) for name in gain_by_model], fontsize=8)
    axes.set_ylim(len(values) - 0.5, -0.5)
    return figure
