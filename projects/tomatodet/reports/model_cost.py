"""The parameter count, GFLOPs and latency of a run's model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tomatodet.inference.profile import profile
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

# By key in table.csv: the column title, and the number format.
COSTS = {"parameters": ("Parameters", ","), "gflops": ("GFLOPs", ".2f"), "latency_ms": ("Latency, ms", ".1f")}


def measure_cost(
    run_directory: Path, run_metrics: Mapping[str, Any], configs: Sequence[str | Path]
) -> dict[str, Any]:
    """Profile a run's weights.

    Args:
        run_directory: The directory that a relative `weights` entry refers to.
        run_metrics: The run's metrics.json.
        configs: Tried in order for a model with third-party modules. A config is executable code, so it
            comes only from the user, never from a run's files.

    Returns:
        Those of `COSTS` that are known, with their `imgsz` and `backend`; empty if the model cannot be run.
    """
    if not (weights := run_metrics.get("weights")):
        return {}
    if (run_directory / weights).is_file():
        weights = run_directory / weights
    errors = []
    for config in (None, *configs):
        try:
            measured = profile(weights, run_metrics.get("imgsz"), config)
        except TomatodetError as error:
            errors.append(error)
        else:
            values = {key: getattr(measured, key) for key in (*COSTS, "imgsz", "backend")}
            return {key: value for key, value in values.items() if value is not None}
    logger.warning(f"No parameters, GFLOPs or latency for {run_directory}: {errors[0]}")
    return {}
