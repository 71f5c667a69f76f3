from pathlib import Path
from typing import Annotated

import typer

from expspec.cli.output import Json, Offline, Set, TargetFile, Verbose, finish


def command(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A spec file.")],
    groups: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many groups to sample, rounded up to whole rollouts.")
    ] = 64,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Sample from this OpenAI-compatible server, and score here.")
    ] = None,
    server_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model to ask the server for, if it has several.")
    ] = None,
    server_key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The environment variable that holds the server's key.")
    ] = None,
    run_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Keep the probe's record here. Default: nowhere, or runs/.probe/NAME on Slurm."
        ),
    ] = None,
    offline: Offline = False,
    target: TargetFile = None,
    overrides: Set = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Sample groups from the starting model and score them, to see whether GRPO will have a signal.

    It uses the spec's sampler, rewards, environment and launcher, and trains nothing. Without signal it exits with 1.

    \b
    Examples:
      expspec probe spec.yaml
      expspec probe spec.yaml --groups 256 --target sites/cluster.yaml
      expspec probe spec.yaml --server http://localhost:8000/v1
    """
    from expspec import api

    report = api.probe(
        spec,
        groups=groups,
        server=server,
        server_model=server_model,
        server_key_env=server_key_env,
        run_dir=run_dir,
        offline=offline,
        target=target,
        overrides=overrides or (),
    )
    finish(report, as_json, verbose)
