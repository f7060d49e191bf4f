"""CSV, Markdown and LaTeX tables, with users' text escaped."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tomatodet.utils.fileio import atomic_path

Rows = Iterable[Sequence[object]]

_FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@]")
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = str.maketrans(
    {char: "\\" + char for char in "&%$#_{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after a row's \\ these would be read as its arguments
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
)


def escape_csv_cell(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would run as a formula; return other values as is."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_START.match(value) else value


def write_csv(path: Path, header: Sequence[str], rows: Rows) -> None:
    """Write a CSV file atomically, as UTF-8; with a byte-order mark if it is not ASCII, as Excel needs."""
    table = [[escape_csv_cell(value) for value in row] for row in (header, *rows)]
    encoding = "utf-8" if all(str(value).isascii() for row in table for value in row) else "utf-8-sig"
    with atomic_path(path) as temporary_path, temporary_path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file).writerows(table)


def _collapse_whitespace(value: object) -> str:
    return " ".join(str(value).split())


def escape_markdown(value: object) -> str:
    """Return `value` as one line of Markdown that renders literally."""
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", _collapse_whitespace(value))


def format_markdown_table(header: Sequence[str], rows: Rows) -> str:
    """Return a Markdown table of escaped cells, padded so that it also aligns in a terminal."""
    table = [[escape_markdown(value) for value in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in table)


def format_latex_table(header: Sequence[str], rows: Rows) -> str:
    """Return a `tabular` of escaped cells, for the booktabs package."""
    head, *body = (
        " & ".join(_collapse_whitespace(value).translate(_LATEX_ESCAPES) for value in row) + r" \\"
        for row in (header, *rows)
    )
    opening = r"\begin{tabular}{l" + "r" * (len(header) - 1) + "}"
    return "\n".join([opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"])
