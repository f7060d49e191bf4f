"""`tomatodet test`."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.cli import options
from tomatodet.structures.class_names import parse_class_roles

ClassMap = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="NAME=OTHER", help="Score a class as another, or exclude it with NAME=. Repeatable."
    ),
]
Split = Annotated[str, typer.Option(help="val, test, train or all.")]


def command(
    weights: Annotated[
        str,
        typer.Argument(help="A zoo name, checkpoint, exported file, predictions.jsonl or COCO result file."),
    ],
    data: Annotated[Path, typer.Option(help="The dataset's directory.")],
    split: Split = "val",
    imgsz: options.Imgsz = None,
    out: options.Out = None,
    class_map: ClassMap = None,
    class_roles: options.ClassRoles = None,
    corruptions: Annotated[
        bool,
        typer.Option(
            "--corruptions",
            help="Also test close-ups, distance, magenta LEDs, dimming, glare, shadow, color cast and blur.",
        ),
    ] = False,
    backend: options.Backend = None,
    tile: options.Tile = None,
    config: options.Config = None,
) -> None:
    """Score a model, or any tool's result file, on annotated images."""
    from tomatodet.apis.evaluate import evaluate
    from tomatodet.evaluation.class_mapping import parse_class_overrides
    from tomatodet.reports.evaluation_report import format_metrics

    metrics = evaluate(
        weights,
        data,
        split=split,
        imgsz=imgsz,
        out=out,
        backend=backend,
        config=config,
        tile=tile,
        class_map=parse_class_overrides(class_map or []),
        class_roles=parse_class_roles(class_roles),
        corruptions=corruptions,
    )
    print(format_metrics(metrics))
