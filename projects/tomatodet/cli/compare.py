"""`tomatodet compare`."""

from pathlib import Path
from typing import Annotated

import typer

from tomatodet.apis.studies import STUDIES
from tomatodet.cli import options
from tomatodet.cli.test import ClassMap, Split
from tomatodet.cli.tools import limit_openmp_spinning
from tomatodet.structures.class_names import parse_class_roles
from tomatodet.utils.errors import TomatodetError

_MAX_SEED_COUNT = 20


def _parse_seeds(text: str) -> list[int]:
    """Parse a count, such as `3`, or a comma-separated list, such as `0,1,2` or `42,`."""
    tokens = [token.strip() for token in text.split(",") if token.strip()]
    if not tokens or not all(token.isdecimal() and len(token) < 10 for token in tokens):
        raise TomatodetError(f"--seeds is a count, such as 3, or a list, such as 0,1,2; not {text!r}")
    if "," in text or int(tokens[0]) == 0:
        return list(map(int, tokens))
    if int(tokens[0]) > _MAX_SEED_COUNT:
        raise TomatodetError(
            f"--seeds {text} would train each model {text} times: for that one seed, write {text},"
        )
    return list(range(int(tokens[0])))


def command(
    sources: Annotated[
        list[str],
        typer.Argument(
            help="Finished runs, result files, configs to train, or a study; the first is the baseline. "
            "NAME=PATH names a row, and runs with one name are its seeds. "
            f"Studies: {', '.join(STUDIES)}."
        ),
    ],
    data: Annotated[
        Path | None, typer.Option(help="The dataset's directory.", show_default="the one the runs used")
    ] = None,
    seeds: Annotated[
        str | None,
        typer.Option(help="The training seeds: a count, or a list such as 0,1,2.", show_default="1"),
    ] = None,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="paper, or recommended for short runs.", show_default="paper for a study; a config's own"
        ),
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="Training epochs.", show_default="the recipe's")] = None,
    imgsz: Annotated[
        int | None, typer.Option(help="The training input size.", show_default="the recipe's")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(help="The training batch size.", show_default="the recipe's")
    ] = None,
    work_dir: Annotated[
        Path | None,
        typer.Option(
            help="The directory of the training runs.", show_default="in --out, or else in runs/studies/"
        ),
    ] = None,
    split: Split = "val",
    class_map: ClassMap = None,
    class_roles: options.ClassRoles = None,
    cost: Annotated[bool, typer.Option(help="Measure parameters, GFLOPs and latency.")] = True,
    configs: Annotated[
        list[Path] | None,
        typer.Option("--config", help="For the cost of a model with third-party modules. Repeatable."),
    ] = None,
    out: options.Out = None,
) -> None:
    """Compare runs, configs or a study in one table, and test which gains exceed noise."""
    limit_openmp_spinning()
    from tomatodet.apis.compare import compare
    from tomatodet.evaluation.class_mapping import parse_class_overrides

    output_directory = compare(
        sources,
        data,
        seeds=None if seeds is None else _parse_seeds(seeds),
        recipe=recipe,
        epochs=epochs,
        imgsz=imgsz,
        batch=batch,
        work_dir=work_dir,
        split=split,
        class_map=parse_class_overrides(class_map or []),
        class_roles=parse_class_roles(class_roles),
        cost=cost,
        configs=configs or (),
        out=out,
    )
    print((output_directory / "table.md").read_text("utf-8"), end="")
