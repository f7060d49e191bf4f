"""Reading the history.csv that training writes."""

import csv
from pathlib import Path

import numpy as np

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.text import read_text

History = dict[str, np.ndarray]


def read_history(directory: Path) -> History:
    """Return each column of history.csv by epoch, with NaN for empty cells; empty without the file."""
    path = directory / "history.csv"
    if not path.is_file():
        return {}
    try:
        reader = csv.DictReader(read_text(path).splitlines())
        rows = list(reader)
        history = {
            column: np.array([float(row[column] or "nan") for row in rows])
            for column in reader.fieldnames or ()
        }
    except (ValueError, csv.Error) as error:
        raise TomatodetError(f"{path} is not a table of numbers: {error}") from error
    return history if rows and "epoch" in history else {}
