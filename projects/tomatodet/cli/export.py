"""`tomatodet export`"""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.cli import options


def command(
    weights: Annotated[
        str, typer.Argument(help="A zoo name, or a tomatodet, mmengine or Ultralytics checkpoint.")
    ],
    out: Annotated[Path, typer.Option(help="The .onnx file to write.")],
    imgsz: options.Imgsz = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantize, and print the accuracy before and after.")
    ] = False,
    data: Annotated[
        Path | None, typer.Option(help="For --int8: a dataset to calibrate and score on.")
    ] = None,
    config: options.Config = None,
) -> None:
    """Write one ONNX file that carries its classes and preprocessing."""
    from tomatodet.apis.export import export

    result = export(weights, out, imgsz=imgsz, int8=int8, data=data, config=config)
    print(f"In float32, the graph differs from torch in {result.difference}.")
    if result.int8:
        print(result.int8.format_table())
    print(f"Wrote {result.path} ({result.path.stat().st_size / 1e6:.1f} MB).")
