import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Set, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(help="The spec file, with a `serve` section.")],
    run_dir: Annotated[Path, typer.Argument(help="The run's folder.")],
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port. Default: `serve.port`, or a free one.")
    ] = None,
    base: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A copy of the adapter's base model, if it has moved.")
    ] = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Serve a run's model on localhost, test it with `serve.gates`, and stop it. `verify` reports the result.

    \b
    Example:
      expspec serve spec.yaml runs/first
    """
    from expspec import api
    from expspec.features.serving.gates.run import check_gates

    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the server is stopped
    try:
        report = check_gates(api.load(spec, overrides=overrides or ()), run_dir, base=base, port=port, progress=True)
    finally:
        signal.signal(signal.SIGTERM, before)
    finish(report, as_json, verbose)
