from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, TargetFile, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: generated/NAME.")] = None,
    offline: Offline = False,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; fail if the bundle is out of date.")] = False,
    wheel: Annotated[
        bool, typer.Option("--wheel", help="Include a wheel of the installed expspec, for install.sh.")
    ] = False,
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Validate a spec, then write the bundle that launches it.

    \b
    Example:
      expspec compile spec.yaml --out bundle
      bash bundle/launch.sh runs/first
    """
    from expspec import api

    finish(
        api.compile(spec, out, offline=offline, check=check, wheel=wheel, target=target, overrides=overrides or ()),
        as_json,
        verbose,
    )
