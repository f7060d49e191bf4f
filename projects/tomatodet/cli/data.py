"""`tomatodet data`. Each command imports its implementation, so that `--help` starts quickly."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.cli import options
from tomatodet.utils.errors import TomatodetError

command = typer.Typer(help="Check, convert, split, augment or generate a dataset.", no_args_is_help=True)

FORMATS = "coco, voc, labelme, yolo, yolo-obb, yolo-seg or dota."
Data = Annotated[
    Path, typer.Argument(metavar="DIR", help="A labelled directory in any format, or its data.yaml.")
]
Format = Annotated[str | None, typer.Option(help=FORMATS, show_default="the dataset's own")]
Seed = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]


@command.command()
def check(data: Data, out: options.Out = None) -> None:
    """Count the annotations, look for faults, and write a page that shows them."""
    from tomatodet.apis.datasets.check_dataset import check_dataset
    from tomatodet.data.validation.issues import log_issues
    from tomatodet.reports.dataset_report import build_count_table
    from tomatodet.utils.tables import format_markdown_table

    result = check_dataset(data, out)
    table = format_markdown_table(*build_count_table(result.dataset))
    print(f"Format: {result.dataset.format}\n\n{table}\n", flush=True)
    log_issues(result.problems, example_count=5)
    print(f"Page: {result.page}")
    if result.errors:
        raise TomatodetError(
            f"{data} has {sum(error.count for error in result.errors)} error(s), listed above"
        )


@command.command()
def convert(data: Data, to: Annotated[str, typer.Option(help=FORMATS)], out: options.Out = None) -> None:
    """Copy the images and annotations in another format."""
    from tomatodet.apis.datasets.convert_dataset import convert_dataset

    print(f"Wrote {convert_dataset(data, to, out)}")


@command.command()
def split(
    data: Data,
    ratio: Annotated[str, typer.Option(help="train:val or train:val:test, such as 7:2:1.")] = "8:2",
    seed: Seed = 0,
    to: Format = None,
    out: options.Out = None,
) -> None:
    """Copy the dataset in splits balanced by class, keeping bursts and copies of an image together."""
    from tomatodet.apis.datasets.split_dataset import split_dataset

    print(f"Wrote {split_dataset(data, out, ratio=ratio, seed=seed, to=to)}")


@command.command()
def augment(data: Data, seed: Seed = 0, to: Format = None, out: options.Out = None) -> None:
    """Copy the dataset, adding a flipped, blurred, noisy, rotated and scaled copy of each training image."""
    from tomatodet.apis.datasets.augment_dataset import augment_dataset

    print(f"Wrote {augment_dataset(data, out, seed=seed, to=to)}")


@command.command()
def generate(
    out: options.Out = None,
    count: Annotated[
        int | None,
        typer.Option(min=2, help="Images, or frames of the video.", show_default="40, or 300 frames"),
    ] = None,
    seed: Seed = 0,
    width: Annotated[int, typer.Option(min=32, max=8192)] = 640,
    height: Annotated[int, typer.Option(min=32, max=8192)] = 480,
    depth: Annotated[bool, typer.Option("--depth", help="Also write depth images and intrinsics.")] = False,
    video: Annotated[
        bool, typer.Option("--video", help="Write a pan along a row, with its true counts.")
    ] = False,
) -> None:
    """Render greenhouse scenes with exact annotations, for trying things out."""
    from tomatodet.apis.datasets.generate_dataset import generate_scenes

    print(f"Wrote {generate_scenes(out, count, seed, width, height, depth, video)}")
