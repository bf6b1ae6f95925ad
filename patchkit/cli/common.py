"""What every command shares: `--json`, progress on stderr and exit statuses."""

import errno
import io
import json
import logging
import os
import shlex
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from patchkit.errors import PatchkitError
from patchkit.progress import log, log_stage_times, record_stage_times

PATH = click.Path(path_type=Path)


def _store_json_flag(context: click.Context, _: click.Parameter, value: bool) -> None:
    context.meta["json"] = value


json_option = click.option(
    "--json", is_flag=True, expose_value=False, callback=_store_json_flag, help="Print one JSON object on stdout."
)


def emit_result(result: Mapping[str, Any], text: str, *, ok: bool = True) -> None:
    """Print a command's result, as JSON or as text, and exit with status 1 unless it is `ok`."""
    context = click.get_current_context()
    log_stage_times()
    if is_main_process():
        click.echo(json.dumps(result, default=str) if context.meta.get("json") else _replace_control_characters(text))
    context.exit(0 if ok else 1)


def format_command_line(*words: object) -> str:
    """Return a shell-quoted patchkit command."""
    return shlex.join(["patchkit", *map(str, words)])


def base_option(base: object) -> list[object]:
    return ["--base", base] if base else []


def is_main_process() -> bool:
    """Of several processes that a launcher started, only the first reports progress and results."""
    return os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1"


def _replace_control_characters(text: str) -> str:
    """Prevent text from input files from sending escape sequences to the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else " " for char in text)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(_replace_control_characters(record.getMessage()), file=sys.stderr)


class Commands(click.Group):
    """Shows progress and stage times, and converts a `PatchkitError` or `OSError` to a message and status 2."""

    def invoke(self, ctx: click.Context) -> Any:
        handler = _StderrHandler()
        previous_level = log.level
        # A terminated run cleans up after itself as an interrupted one does.
        previous_signal_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # As stderr is, for a terminal that lacks Unicode.
        log.addHandler(handler)
        log.setLevel(logging.INFO if is_main_process() else logging.WARNING)
        try:
            with record_stage_times():
                return super().invoke(ctx)
        except (PatchkitError, OSError, MemoryError) as error:
            _exit_with_error(ctx, "Error: ", _describe_error(error), 2)
        except KeyboardInterrupt:
            _exit_with_error(ctx, "", "Interrupted. It is safe to repeat the command.", 130)
        finally:
            signal.signal(signal.SIGTERM, previous_signal_handler)
            log.removeHandler(handler)
            log.setLevel(previous_level)


def _describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "The machine is out of memory. Give less data, or a smaller model."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}. Free some space, and repeat the command."
    return str(error)


def _exit_with_error(context: click.Context, prefix: str, message: str, status: int) -> None:
    click.echo(_replace_control_characters(prefix + message), err=True)
    if context.meta.get("json"):
        click.echo(json.dumps({"error": message}))
    context.exit(status)
