"""`tomatodet data check`."""

from dataclasses import dataclass
from pathlib import Path

from tomatodet.data.dataset import Dataset
from tomatodet.data.load import read_dataset
from tomatodet.data.validation.checks import find_issues
from tomatodet.data.validation.issues import ValidationIssue
from tomatodet.reports.dataset_report import write_dataset_report
from tomatodet.utils.output_directory import open_output_directory

PAGE_NAME = "check.html"


@dataclass
class CheckResult:
    """The result of `check_dataset`."""

    dataset: Dataset
    problems: list[ValidationIssue]  # errors and warnings
    page: Path

    @property
    def errors(self) -> list[ValidationIssue]:
        """The problems that are errors."""
        return [issue for issue in self.problems if issue.is_error]


def check_dataset(data: Path | str, out: Path | str | None = None) -> CheckResult:
    """Validate a dataset and write an HTML report.

    Args:
        data: The dataset's directory, or its `data.yaml`.
        out: The directory for `check.html`, or the page's own path if it ends in `.html`. By default a new
            directory in `runs/`.
    """
    dataset = read_dataset(data)
    page_name, command = PAGE_NAME, "check"
    if out and Path(out).suffix.lower() == ".html":
        out, page_name = Path(out).parent, Path(out).name
        command = f"check {page_name}"  # a rerun replaces only the page of the same name
    data_root = dataset.find_conflicting_directory(out)
    with open_output_directory(out, command, [page_name], data_root=data_root) as directory:
        issues = dataset.problems + find_issues(dataset)
        return CheckResult(dataset, issues, write_dataset_report(directory / page_name, dataset, issues))
