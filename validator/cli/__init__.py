"""The `quantvet` command. Each command's module is imported when it is called, so that a commit hook starts quickly."""

from __future__ import annotations

import atexit
import errno
import gc
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

import click

from validator.cli.streams import abandon, say
from validator.formats.onnx.file.native import skip_onnx_package
from validator.system.errors import UsageError
from validator.version import __version__

COMMANDS = {
    "check": "check",
    "list": "pairs",
    "init": "pairs",
    "report": "report",
    "explain": "explain",
    "fuzzy": "single",
    "auxiliary": "single",
    "metadata": "single",
    "md5": "single",
    "self-test": "selftest",
}
WRONG_CALL, BUG, INTERRUPTED = 2, 3, 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_module(f"validator.cli.{COMMANDS[cmd_name]}")).values()
        return next(member for member in members if isinstance(member, click.Command) and member.name == cmd_name)

    def main(self, args: Sequence[str] | None = None, *rest: Any, **extra: Any) -> NoReturn:
        """The one place where exceptions become exit codes. A command returns its code, or exits with it."""
        _prepare_process()
        try:
            # Globs are ours to expand: on Windows click would also expand those of --ignore.
            code = super().main(args, *rest, **{**extra, "standalone_mode": False, "windows_expand_args": False})
        except click.exceptions.NoArgsIsHelpError as error:
            click.echo(error.format_message(), err=True)
            code = WRONG_CALL
        except click.ClickException as error:
            say(f"quantvet: {' '.join(error.format_message().split())}")
            code = WRONG_CALL
        except UsageError as error:
            say(f"quantvet: {error}")
            code = WRONG_CALL
        except (click.Abort, KeyboardInterrupt):
            say("quantvet: Interrupted.")
            code = INTERRUPTED
        except Exception as error:
            code = _unexpected(error)
        sys.exit(code or 0)


def _unexpected(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        abandon(sys.stdout)
        say(f"quantvet: A file cannot be written: {error.strerror}.")
        return WRONG_CALL
    import traceback

    for line in "".join(traceback.format_exception(error)).splitlines():
        say(line)
    say(f"quantvet: This is a bug in quantvet {__version__}, not a verdict on the model; please report it.")
    return BUG


def _prepare_process() -> None:
    if "numpy" not in sys.modules:  # otherwise the process is some other program's
        # Looking for garbage among modules, as they are imported and again at exit, is a fifth of a small check.
        # The engine collects each model when it is done with it.
        gc.disable()
        atexit.register(gc.freeze)
        # A pool of BLAS threads takes longer to start than a small check, and the work is spread over threads already.
        for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
            os.environ.setdefault(name, "1")
        skip_onnx_package()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError, ValueError):
                stream.reconfigure(errors="backslashreplace")


@click.group(
    "quantvet",
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, message="quantvet %(version)s")
@click.pass_context
def main(ctx: click.Context) -> int:
    """Stop a broken quantized ONNX or GGUF model from being merged.

    Exits with 0 if nothing failed, 1 if a model did, 2 if the call is wrong, and 3 on a bug in quantvet.
    """
    if ctx.invoked_subcommand is not None:
        return 0
    if os.environ.get("GITHUB_ACTIONS") != "true":
        raise click.exceptions.NoArgsIsHelpError(ctx)
    from validator.github.action import run_action

    return run_action(os.environ)
