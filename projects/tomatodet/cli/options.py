"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Weights = Annotated[str, typer.Option(help="A zoo name, a checkpoint or an exported file.")]
Conf = Annotated[
    float | None,
    typer.Option(help="The score threshold.", show_default="the one stored with the weights"),
]
Imgsz = Annotated[
    int | None,
    typer.Option(help="The long side of the network's input.", show_default="as the weights were trained"),
]
Backend = Annotated[
    str | None,
    typer.Option(help="openvino, onnxruntime or torch.", show_default="the fastest on this machine"),
]
Tile = Annotated[
    int | None,
    typer.Option(
        help="Also run tiles of this many pixels at full resolution; 0 never tiles.",
        show_default="only where a large image's fruit would be missed",
    ),
]
Config = Annotated[Path | None, typer.Option(help="The config of a model that has third-party modules.")]
Out = Annotated[Path | None, typer.Option(help="The output directory.", show_default="a new one in runs/")]
ClassRoles = Annotated[
    list[str] | None,
    typer.Option(
        "--class-role",
        metavar="NAME=ROLE",
        help="Treat a class as a fruit, a cluster or other. Repeatable.",
        show_default="as stored with the weights, or inferred from the name",
    ),
]
Video = Annotated[bool, typer.Option(help="Write the annotated video.")]
