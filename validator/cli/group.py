"""The click group, and the one place where exceptions become exit codes."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from validator.cli.commands import COMMANDS
from validator.cli.process import Terminated, prepare_process, raising_on_sigterm
from validator.cli.streams import abandon, say
from validator.system.errors import UsageError
from validator.version import __version__

WRONG_CALL = 2
BUG = 3
# As a shell reports them: 128 plus the number of the signal.
INTERRUPTED = 130
TERMINATED = 143


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return COMMANDS[cmd_name]()

    def main(self, args: Sequence[str] | None = None, *rest: Any, **extra: Any) -> NoReturn:
        """Run a command and exit with the code that it returns, or with the one that its exception stands for."""
        extra["standalone_mode"] = False
        extra["windows_expand_args"] = False  # globs are ours to expand: click would also expand those of --ignore
        try:
            prepare_process()
            with raising_on_sigterm():
                code = super().main(args, *rest, **extra)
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
        except Terminated:
            say("quantvet: Terminated.")
            code = TERMINATED
        except Exception as error:
            code = _report_unexpected(error)
        sys.exit(code or 0)


def _report_unexpected(error: Exception) -> int:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        abandon(sys.stdout)
        say(f"quantvet: A file cannot be written: {error.strerror}.")
        return WRONG_CALL
    import traceback

    for line in "".join(traceback.format_exception(error)).splitlines():
        say(line)
    say(f"quantvet: This is a bug in quantvet {__version__}, not a verdict on the model; please report it.")
    return BUG


def _show_version(ctx: click.Context, option: click.Parameter, is_asked: bool) -> None:
    if is_asked and not ctx.resilient_parsing:
        from validator.kernels.library import describe

        click.echo(f"quantvet {__version__} ({describe()})")
        ctx.exit()


@click.group(
    "quantvet",
    cls=_Group,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, and whether the kernels are compiled.",
)
@click.pass_context
def main(ctx: click.Context) -> int:
    """Stop a broken quantized ONNX, GGUF or safetensors model from being merged.

    Exits with 0 if nothing failed, 1 if a model did, 2 if the call is wrong, and 3 on a bug in quantvet.
    """
    if ctx.invoked_subcommand is not None:
        return 0
    if os.environ.get("GITHUB_ACTIONS") != "true":
        raise click.exceptions.NoArgsIsHelpError(ctx)
    from validator.github.action import run_action

    return run_action(os.environ)
