"""The `tomatodet` entry point, and the error handling that `tools/` shares."""

import errno
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import typer

from tomatodet.stack.dependencies import explain_import_errors
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger

COMMANDS = ("predict", "count", "train", "test", "export", "data", "compare", "explain", "zoo", "demo")

_PARAMETER = re.compile(r"`(\w+)(?:=([^`]*))?`")


def format_flags(message: str, flags: Mapping[str, str]) -> str:
    """Replace each backticked `parameter` or `parameter=value` in `flags` with its command-line flag."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in flags:
            return match[0]
        if value == "False":
            return flags[name].replace("--", "--no-", 1)
        if value in (None, "True"):
            return flags[name]
        return flags[name] + " " + value.strip("'\"")

    return _PARAMETER.sub(format_flag, message)


@contextmanager
def exit_on_error(flags: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turn user errors into a message and a non-zero exit code, and treat SIGTERM as Ctrl-C.

    Args:
        flags: Command-line flags by Python parameter name, for `format_flags` to apply to errors and logs.
    """
    flags = {} if flags is None else flags

    def format_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = format_flags(record.getMessage(), flags), ()
        return True

    logger.addFilter(format_record)
    try:
        with _interrupt_on_sigterm(), explain_import_errors():
            yield
    except TomatodetError as error:
        sys.exit(f"error: {format_flags(str(error), flags)}")
    except OSError as error:
        sys.exit(f"error: {_describe_os_error(error)}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        logger.removeFilter(format_record)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM, so that cleanup runs, and then exit with SIGTERM's code."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    main_pid, received = os.getpid(), False

    def handle_sigterm(*_: object) -> None:
        nonlocal received
        if os.getpid() != main_pid:  # a forked worker, which its pool is terminating
            os._exit(128 + signal.SIGTERM)
        if not received:  # a repeated signal must not interrupt the cleanup
            received = True
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if received:
            sys.exit(128 + signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _describe_os_error(error: OSError) -> str:
    location = f" while writing {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full{location}: free some space, or write to another disk"
    return str(error)


def _get_flags(command: Any, args: list[str]) -> dict[str, str]:
    """Return the flags, by parameter name, of the subcommand of the Click `command` that `args` selects."""
    for name in args:
        if name not in getattr(command, "commands", ()):
            break
        command = command.commands[name]
    return {
        parameter.name: parameter.opts[0] if parameter.param_type_name == "option" else parameter.name.upper()
        for parameter in command.params
    }


def main(args: list[str] | None = None) -> None:
    """Run the command line `args`; by default `sys.argv[1:]`."""
    args = sys.argv[1:] if args is None else args
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Detect, grade and count greenhouse tomatoes.")(lambda: None)
    flags: dict[str, str] = {}
    with exit_on_error(flags):
        # Importing only the requested command keeps start-up short.
        for name in args[:1] if args and args[0] in COMMANDS else COMMANDS:
            command = import_module(f"tomatodet.cli.{name}").command
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                app.command(name)(command)
        root_command = typer.main.get_command(app)
        flags.update(_get_flags(root_command, args))
        root_command(args, prog_name="tomatodet")
