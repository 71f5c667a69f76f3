from typing import Annotated

import typer

from expspec.cli.publishing import BaseCopy, RunDir, SpecToVerify


def command(
    run_dir: RunDir,
    license: Annotated[
        str | None,
        typer.Option("--license", "--licence", metavar="ID", help="The model's licence, as a Hub license id."),
    ] = None,
    language: Annotated[list[str] | None, typer.Option(metavar="CODE", help="A language; may be repeated.")] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="An extra tag; may be repeated.")] = None,
    base_model: Annotated[
        str | None, typer.Option(metavar="REPO", help="The base model's Hub name, if the spec uses a local copy.")
    ] = None,
    spec: SpecToVerify = None,
    base: BaseCopy = None,
) -> None:
    """Print a Hub model card, which says first whether the model was updated and whether it improved.

    \b
    Example:
      expspec card runs/first --license apache-2.0 --language en > runs/first/model/README.md
    """
    from expspec.report.card import model_card
    from expspec.report.run_summary import RunSummary

    run = RunSummary.of(run_dir, spec, base=base, progress=True)
    print(model_card(run, license=license, language=language or (), tags=tag or (), base_model=base_model), end="")
