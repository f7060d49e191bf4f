"""`tomatodet demo`."""

from typing import Annotated

import typer

from tomatodet.cli import options


def command(
    out: options.Out = None, seed: Annotated[int, typer.Option(min=0, help="Selects the scene.")] = 0
) -> None:
    """Generate a greenhouse scene and run both detectors on it."""
    from tomatodet.apis.demo import SCENE, run_demo

    for name, summary in run_demo(out, seed).items():
        typer.echo(f"{name}: {summary.detections} detections, drawn in {summary.out / SCENE}")
