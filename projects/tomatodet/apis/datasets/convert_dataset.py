"""`tomatodet data convert`."""

from pathlib import Path

from tomatodet.data.export import open_dataset_directory, parse_format, write_dataset
from tomatodet.data.load import load_dataset
from tomatodet.data.split import describe_splits
from tomatodet.utils.logging import logger


def convert_dataset(data: Path | str, to: str, out: Path | str | None = None) -> Path:
    """Copy a dataset's images and annotations in another format.

    Args:
        data: The dataset's directory, or its `data.yaml`.
        to: `coco`, `voc`, `labelme`, `yolo`, `yolo-obb`, `yolo-seg` or `dota`.
        out: A new or empty directory; by default a new one in `runs/`.

    Returns:
        The output directory.
    """
    format = parse_format(to)
    dataset = load_dataset(data)
    with open_dataset_directory(out, "convert", dataset) as (directory, staging):
        write_dataset(dataset, format, staging)
    logger.info(f"{dataset.format} to {format}: {describe_splits(dataset.splits)}")
    return directory
