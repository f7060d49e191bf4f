"""`tomatodet train`."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.cli import options
from tomatodet.cli.tools import limit_openmp_spinning
from tomatodet.structures.class_names import parse_class_roles
from tomatodet.utils.allocator import retain_freed_memory


def command(
    model: Annotated[
        str,
        typer.Argument(help="afbf-yolo, sn-yolo, either with -edge, yolo11n, yolov8n-obb or a config file."),
    ],
    data: Annotated[
        list[Path] | None, typer.Option(help="A directory of labelled images. Repeatable.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(show_default="100, or the config's")] = None,
    imgsz: Annotated[
        int | None, typer.Option(help="The images' long side.", show_default="640, or the config's")
    ] = None,
    batch: Annotated[int | None, typer.Option(show_default="8, or the config's")] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            help="A zoo name or checkpoint to start from, or none.", show_default="the model's zoo weights"
        ),
    ] = None,
    work_dir: Annotated[Path | None, typer.Option(show_default="a new directory in work_dirs/")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the run in --work-dir, or the latest.")
    ] = False,
    keep_classes: Annotated[
        bool, typer.Option("--keep-classes", help="Keep the data's classes in an oriented model.")
    ] = False,
    class_roles: options.ClassRoles = None,
    seed: Annotated[int | None, typer.Option(show_default="0")] = None,
) -> None:
    """Train a detector on your own images."""
    limit_openmp_spinning()
    retain_freed_memory()
    from tomatodet.apis.train import train

    work_dir = train(
        model,
        data,
        epochs=epochs,
        imgsz=imgsz,
        batch=batch,
        weights=weights,
        work_dir=work_dir,
        resume=resume,
        keep_classes=keep_classes,
        class_roles=parse_class_roles(class_roles),
        seed=seed,
    )
    print(f"Weights: {work_dir / 'best.pth'}\nReport: {work_dir / 'report.html'}")
