"""`tomatodet explain`."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.checkpoint.zoo import DEFAULT_MODEL
from tomatodet.cli.options import ClassRoles, Conf, Imgsz, Out
from tomatodet.structures.class_names import parse_class_roles


def command(
    sources: Annotated[list[Path], typer.Argument(help="Images and directories of images.")],
    weights: Annotated[
        list[str] | None,
        typer.Option(help="A zoo name or a checkpoint; repeat it to compare.", show_default=DEFAULT_MODEL),
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="Draw only this class; repeatable.")
    ] = None,
    class_roles: ClassRoles = None,
    conf: Conf = None,
    imgsz: Imgsz = None,
    pooled: Annotated[
        bool, typer.Option("--pooled", help="The original Grad-CAM, which averages gradients over the image.")
    ] = False,
    config: Annotated[
        list[Path] | None,
        typer.Option(help="For models with third-party modules: the configs of the first weights, in order."),
    ] = None,
    out: Out = None,
) -> None:
    """Draw Grad-CAM for each class, and CPSCA's spatial attention."""
    from tomatodet.apis.explain import explain_photos

    output_directory = explain_photos(
        sources,
        weights or DEFAULT_MODEL,
        classes=classes or (),
        class_roles=parse_class_roles(class_roles),
        conf=conf,
        imgsz=imgsz,
        pooled=pooled,
        config=config or (),
        out=out,
    )
    typer.echo(f"The heatmaps are in {output_directory}")
