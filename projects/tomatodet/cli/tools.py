"""What tools/train.py and tools/test.py share: OpenMMLab's usual arguments, and process settings."""

import argparse
import os
import sys

# For `exit_on_error`: how messages spell the Python parameters.
FLAGS = {
    **{name: "--" + name.replace("_", "-") for name in ("data", "work_dir", "cfg_options", "show_dir")},
    **{name: f"--{name}" for name in ("resume", "split", "out", "tta")},
    "weights": "--cfg-options load_from",
}


def limit_openmp_spinning() -> None:
    """Make idle torch threads sleep sooner. It takes effect only before torch is imported.

    By default they spin for milliseconds after each operator, which stalls a run that shares its cores.
    """
    if "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the shared arguments."""
    from mmengine import DictAction  # slow, and fails in an installation without the training packages

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", help="a tomatodet, mmdet, mmyolo or mmrotate config file")
    parser.add_argument(
        "--data", action="append", help="a labelled directory that replaces the config's datasets; repeatable"
    )
    parser.add_argument("--work-dir", help="the directory for logs and results")
    parser.add_argument(
        "--cfg-options", nargs="+", action=DictAction, default={}, help="overrides, as key.subkey=value"
    )
    parser.add_argument("--launcher", choices=["none", "pytorch", "slurm", "mpi"], default="none")
    parser.add_argument("--local_rank", "--local-rank", default="0", help=argparse.SUPPRESS)
    return parser


def parse_arguments(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the command line, and export the local rank, which mmengine reads from the environment."""
    args = parser.parse_args()
    os.environ.setdefault("LOCAL_RANK", args.local_rank)
    return args
