"""`tomatodet count`."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.checkpoint.zoo import DEFAULT_MODEL
from tomatodet.cli import options


def command(
    video: Annotated[Path, typer.Argument(help="A video taken while moving along a row.")],
    weights: options.Weights = DEFAULT_MODEL,
    conf: options.Conf = None,
    imgsz: options.Imgsz = None,
    tile: options.Tile = None,
    backend: options.Backend = None,
    config: options.Config = None,
    class_roles: options.ClassRoles = None,
    save_video: Annotated[bool, typer.Option("--video/--no-video", help="Write the annotated video.")] = True,
    out: options.Out = None,
) -> None:
    """Count each fruit and truss of a video once, by stage."""
    # Deferred, so that --help does not import PyAV and the runtimes.
    from tomatodet.apis.count import count, format_counts
    from tomatodet.inference.detector import Detector
    from tomatodet.structures.class_names import parse_class_roles

    detector = Detector(
        weights, conf, imgsz, backend, tile, config, class_roles=parse_class_roles(class_roles)
    )
    typer.echo(format_counts(count(video, detector, out, save_video=save_video)))
