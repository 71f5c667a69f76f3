"""The `expspec` program. Only the module of the command that is called gets imported."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from expspec.cli import commands
from expspec.cli.output import print_error
from expspec.core.errors import ExpspecError, as_own_error
from expspec.core.version import __version__

_FIRST = (
    "init",
    "import",
    "pin",
    "validate",
    "preview",
    "smoke",
    "probe",
    "compile",
    "run",
    "ls",
    "verify",
    "audit",
    "diff",
)
_HELP = """Describe a fine-tuning experiment in one YAML file, launch it with TRL, and verify that it trained.

\b
Examples:
  expspec init my-experiment
  expspec run my-experiment/spec.yaml
  expspec audit outputs/checkpoint-500 --base models/base

\b
Exit codes: 0 pass, 1 fail, 2 could not start, 3 not enough evidence.
"""


def command_modules() -> dict[str, str]:
    """Map each command to its module, the most used first. The module `import_` is the command `import`."""
    found = {module.name.rstrip("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    return {name: found[name] for name in (*_FIRST, *sorted(found)) if name in found}


def build(only: str | None = None) -> typer.Typer:
    app = typer.Typer(
        help=_HELP,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_options)
    modules = command_modules()
    for name in [only] if only in modules else modules:
        app.command(name)(importlib.import_module(f"{commands.__name__}.{modules[name]}").command)
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        build(arguments[0] if arguments else None)(arguments, prog_name="expspec")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ExpspecError, OSError) as error:
        print_error(as_own_error(error), as_json="--json" in arguments)
        sys.exit(2)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"expspec {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass
