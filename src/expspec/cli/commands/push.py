from typing import Annotated

import typer

from expspec.cli.output import Json, finish
from expspec.cli.publishing import BaseCopy, RunDir


def command(
    run_dir: RunDir,
    repo: Annotated[
        str | None,
        typer.Option(metavar="OWNER/NAME", help="Default: the spec's `trl.hub_model_id`, or the run folder's name."),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Allow a public repository.")] = False,
    base: BaseCopy = None,
    as_json: Json = False,
) -> None:
    """Verify a run and, if it passes, upload its model and card to a private Hub repository.

    \b
    Example:
      expspec push runs/first --repo my-team/first
    """
    from expspec.report.run_summary import RunSummary
    from expspec.report.upload import push

    finish(push(RunSummary.of(run_dir, base=base, progress=True), repo, public=public), as_json)
