"""Shared by the benchmarks: interleaved timing, process cost, the peer's worker process, and tables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

PEER_HOME = Path(__file__).resolve().parents[1] / ".venv-peer"
PEER_PYTHON = PEER_HOME / "bin" / "python"
# Keeps the peer and its runtimes off the network and out of the user's settings.
PEER_ENV = {
    **os.environ,
    "CI": "true",
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_CONFIG_DIR": str(PEER_HOME),
}
PeerCall = Callable[..., Any]  # takes and returns JSON values

# On Linux a child's peak memory starts at its parent's size, so a small process launches the command.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


@dataclass(frozen=True)
class Comparison:
    """The seconds of each side, for each round."""

    seconds: list[float]
    peer_seconds: list[float]

    @property
    def ratios(self) -> list[float]:
        """The speed-up of each round: above 1 where tomatodet was faster."""
        return [baseline / actual for actual, baseline in zip(self.seconds, self.peer_seconds, strict=True)]

    def format_cells(self) -> list[str]:
        """Return table cells: tomatodet's median time, the peer's, and the median ratio with its range."""
        ratios = self.ratios
        speed_up = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        return [format_duration(median(self.seconds)), format_duration(median(self.peer_seconds)), speed_up]


@dataclass(frozen=True)
class ProcessCost:
    """The wall-clock time and the peak resident memory of a process."""

    seconds: float
    peak_megabytes: float


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds or milliseconds."""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.2f} ms"


def create_timer(function: Callable[[], object], repeats: int = 1) -> Callable[[], float]:
    """Return a timer for `compare`, which gives the median wall-clock seconds of `repeats` calls."""

    def time_call() -> float:
        start = time.perf_counter()
        function()
        return time.perf_counter() - start

    return lambda: median(time_call() for _ in range(repeats))


def compare_timers(
    timer: Callable[[], float], peer_timer: Callable[[], float], rounds: int = 5, warm_up: bool = True
) -> Comparison:
    """Alternate two timers, each returning seconds, so that drift in the machine's speed affects both."""
    if warm_up:
        timer()
        peer_timer()
    pairs = [(timer(), peer_timer()) for _ in range(rounds)]
    return Comparison([pair[0] for pair in pairs], [pair[1] for pair in pairs])


def run_process(command: Sequence[object], env: dict[str, str] | None = None) -> ProcessCost:
    """Run `command` to completion and return its cost. Its output is shown only if it fails."""
    launcher_command = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)]
    result = subprocess.run(launcher_command, env=env, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    seconds, kilobytes = map(float, result.stdout.split())
    return ProcessCost(seconds, kilobytes / 1024)


@contextmanager
def open_peer_worker(script: Path, *args: object) -> Iterator[PeerCall]:
    """Run `script`, which calls `serve`, in the peer's environment, and yield a proxy of its handler."""
    command = [str(PEER_PYTHON), str(script), *map(str, args)]
    read_fd, write_fd = os.pipe()  # not stdout, to which the peer prints
    env = {**PEER_ENV, "REPLY_FD": str(write_fd)}
    with (
        open(read_fd) as replies,
        subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[write_fd], text=True
        ) as worker,
    ):
        os.close(write_fd)

        def call_peer(*arguments: object) -> Any:
            print(json.dumps(arguments, default=str), file=worker.stdin, flush=True)
            return json.loads(replies.readline() or sys.exit(f"{script} failed"))

        yield call_peer


def serve_requests(handler: Callable[..., object]) -> None:
    """In a peer's script: answer each call from `peer_worker` with the JSON value that `handler` returns."""
    with open(int(os.environ["REPLY_FD"]), "w") as replies:
        for line in sys.stdin:
            print(json.dumps(handler(*json.loads(line))), file=replies, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
