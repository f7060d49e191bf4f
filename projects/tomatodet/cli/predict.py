"""`tomatodet predict`."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.checkpoint.zoo import DEFAULT_MODEL
from tomatodet.cli import options
from tomatodet.structures.class_names import parse_class_roles
from tomatodet.utils.logging import logger


def command(
    sources: Annotated[list[Path], typer.Argument(help="Images, videos, and directories of them.")],
    weights: options.Weights = DEFAULT_MODEL,
    conf: options.Conf = None,
    imgsz: options.Imgsz = None,
    tile: options.Tile = None,
    out: options.Out = None,
    pictures: Annotated[bool, typer.Option(help="Write annotated images and videos.")] = True,
    video: options.Video = True,
    save_labels: Annotated[
        str | None, typer.Option(help="Also write label files to correct: labelme, rolabelimg, voc or yolo.")
    ] = None,
    depth: Annotated[
        Path | None, typer.Option(help="An aligned depth map, or a directory of maps named as the images.")
    ] = None,
    intrinsics: Annotated[
        Path | None, typer.Option(help="A calibration file: JSON, ROS YAML, or OpenCV YAML or XML.")
    ] = None,
    rectified: Annotated[
        bool,
        typer.Option(
            "--rectified",
            help="The images are rectified: use the calibration's projection matrix P, without distortion.",
        ),
    ] = False,
    depth_scale: Annotated[
        float | None,
        typer.Option(
            help="Meters per stored depth unit.",
            show_default="the intrinsics file's depth_scale, else 0.001 for integers and 1 for floats",
        ),
    ] = None,
    diameter_range: Annotated[
        tuple[float, float] | None,
        typer.Option(
            metavar="MIN MAX",
            help="The smallest and largest fruit diameter in meters, used to check the depth scale.",
            show_default="0.015 0.12",
        ),
    ] = None,
    max_distance: Annotated[
        float | None, typer.Option(help="Drop fruit farther than this many meters.")
    ] = None,
    ready: Annotated[
        str | None,
        typer.Option(
            help="The fraction of a truss's fruit at a stage or riper that makes it ready.",
            show_default="ripe=80%",
        ),
    ] = None,
    class_roles: options.ClassRoles = None,
    backend: options.Backend = None,
    config: options.Config = None,
) -> None:
    """Detect fruit in images and videos."""
    from tomatodet.apis.predict import predict

    summary = predict(
        sources,
        weights,
        out=out,
        conf=conf,
        imgsz=imgsz,
        tile=tile,
        backend=backend,
        config=config,
        class_roles=parse_class_roles(class_roles),
        pictures=pictures,
        video=video,
        save_labels=save_labels,
        depth=depth,
        intrinsics=intrinsics,
        depth_scale=depth_scale,
        max_distance=max_distance,
        ready=ready,
        rectified=rectified,
        diameter_range=diameter_range,
    )
    if summary.images:
        failures = f"; inputs with errors: {len(summary.failures)}" if summary.failures else ""
        logger.info(
            f"Images: {summary.images}; detections: {summary.detections}{failures}. Results: {summary.out}"
        )
    if summary.failures:
        raise typer.Exit(1)
