"""Choosing and locking a run's work directory."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mmengine.dist import broadcast_object_list, is_main_process

from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.fileio import TEMPORARY_PREFIX, create_unique_directory
from tomatodet.utils.output_directory import lock_directory

WORK_DIRS = Path("work_dirs")


def _choose_default_work_dir(run_name: str, resume: bool) -> Path:
    pattern = re.compile(rf"{re.escape(run_name)}(-\d+)?")
    runs = [path for path in WORK_DIRS.glob("*") if resume and pattern.fullmatch(path.name)]
    if runs:
        return max(runs, key=lambda path: path.stat().st_mtime_ns)
    return create_unique_directory(WORK_DIRS / run_name)


@contextmanager
def open_work_dir(requested: Path | str | None, run_name: str, resume: bool) -> Iterator[Path]:
    """Yield the work directory to every process, while the first holds its lock.

    Args:
        requested: The directory. By default a new `work_dirs/<run_name>`, or the latest when resuming.
        run_name: The name of the model or config.
        resume: Whether the run resumes.
    """
    chosen = [Path(requested or "").expanduser()]
    with ExitStack() as stack:
        if is_main_process():
            work_dir = chosen[0] = chosen[0] if requested else _choose_default_work_dir(run_name, resume)
            work_dir.mkdir(parents=True, exist_ok=True)
            is_empty = not any(work_dir.iterdir())
            stack.enter_context(lock_directory(work_dir))
            for temporary_path in work_dir.glob(f"{TEMPORARY_PREFIX}*.pth"):
                temporary_path.unlink()
        broadcast_object_list(chosen)
        try:
            yield chosen[0]
        except TomatodetError:
            # The directory of a refused run would count as the latest run.
            if is_main_process() and is_empty and not requested and not any(work_dir.glob("*.pth")):
                shutil.rmtree(work_dir)
            raise
