"""Strip a checkpoint, make its ONNX file, score it, and list both in a zoo."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.cli import options
from tomatodet.cli.main import exit_on_error


def main(
    checkpoint: Path,
    name: Annotated[str, typer.Option(help="What --weights will call it.")],
    data: Annotated[
        list[Path],
        typer.Option(help="A dataset to calibrate and score on, or one of only negatives. Repeatable."),
    ],
    zoo: Annotated[Path, typer.Option(help="The zoo's directory, which TOMATODET_ZOO then names.")],
    licence: Annotated[
        str, typer.Option(help="The weights' license. It may not contradict their ancestors'.")
    ],
    training_data: Annotated[str | None, typer.Option(help="The datasets' names and credits.")] = None,
    config: Annotated[str | None, typer.Option(help="The training config, for the record.")] = None,
    notes: Annotated[str | None, typer.Option(help="What users of the model should know.")] = None,
    imgsz: options.Imgsz = None,
    int8: Annotated[
        bool, typer.Option(help="Make the ONNX file INT8 if that costs at most 0.5 points.")
    ] = True,
    max_negative_fraction: Annotated[
        float | None,
        typer.Option(
            help="Raise the threshold until at most this fraction of negative images have a detection."
        ),
    ] = None,
) -> None:
    """Publish a checkpoint. A model of the same name in that zoo is replaced."""
    from tomatodet.apis.publish_model import publish_model

    model = publish_model(
        checkpoint,
        name,
        data,
        zoo,
        licence=licence,
        training_data=training_data,
        config=config,
        notes=notes,
        imgsz=imgsz,
        int8=int8,
        max_negative_fraction=max_negative_fraction,
    )
    print(f"Published {name}: {model.checkpoint} and {model.runnable}")


if __name__ == "__main__":
    with exit_on_error({name: f"--{name.replace('_', '-')}" for name in main.__annotations__}):
        typer.run(main)
