"""The `amcbench` command. Each subcommand imports its implementation only when it runs."""

import errno
import io
import sys
from typing import Any

import click

from amcbench.cli import plugins, results, review, trained, training
from amcbench.plugin.registry import get_command_registry
from amcbench.utils.errors import ContractError, InputError
from amcbench.utils.logging import configure_logging


class _UsageError(click.ClickException):
    exit_code = 2


class _PluginGroup(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # Redirected output on Windows is otherwise in a code page that lacks π and ≈.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *get_command_registry().list_names()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands and cmd_name in get_command_registry().list_names():
            return get_command_registry().get(cmd_name).cli
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List the commands with wrapped summaries, which click would truncate."""
        subcommands = {name: self.get_command(ctx, name) for name in self.list_commands(ctx)}
        with formatter.section("Commands"):
            formatter.write_dl(
                [
                    (name, command.get_short_help_str(200))
                    for name, command in subcommands.items()
                    if command and not command.hidden
                ]
            )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            hint = " The same command resumes it." if ctx.invoked_subcommand == "run" else ""
            click.echo(f"\nInterrupted.{hint}", err=True)
            raise SystemExit(130) from None
        except (InputError, ContractError) as error:
            raise _UsageError(str(error)) from error
        except OSError as error:
            if error.errno == errno.EPIPE:
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                hint = "Free some space, or move --out or AMCBENCH_CACHE, and run it again."
                raise click.ClickException(f"{error}. {hint}") from error
            raise _UsageError(f"{error}. Check the path and its permissions.") from error


@click.group(
    cls=_PluginGroup,
    commands=[
        value
        for module in (plugins, results, review, trained, training)
        for value in vars(module).values()
        if isinstance(value, click.Command)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="amcbench")
def main() -> None:
    """Train, measure and rank modulation classifiers under one protocol."""
    configure_logging()
