"""A labelled dataset, independent of its annotation format."""

from dataclasses import dataclass, field
from pathlib import Path

from tomatodet.data.validation.issues import ValidationIssue
from tomatodet.structures.sample import Sample
from tomatodet.utils.output_directory import RUNS_DIRECTORY


@dataclass
class Dataset:
    """The classes and samples of one dataset."""

    root: Path  # contains the path of every sample
    format: str  # the most common annotation format
    classes: tuple[str, ...]
    splits: dict[str, list[Sample]]  # among "train", "val" and "test"; only "all" if the data has no splits
    problems: list[ValidationIssue] = field(default_factory=list)  # the issues found while reading
    directories: tuple[Path, ...] = ()  # those that were read: `root`, or the ones that a data.yaml names

    def get_samples(self) -> list[Sample]:
        """Return the samples of every split."""
        return [sample for samples in self.splits.values() for sample in samples]

    def find_conflicting_directory(self, out: Path | str | None) -> Path | None:
        """Return the dataset's directory that contains the output directory `out`, which must be refused."""
        target = Path(out or RUNS_DIRECTORY).expanduser().resolve()
        return next((path for path in self.directories if target.is_relative_to(path.resolve())), None)
