from pathlib import Path
from typing import Annotated, Literal

import typer

from expspec.cli.output import Json, finish


def command(
    recipe: Annotated[Path, typer.Argument(help="A YAML or JSON recipe, or a shell script that launches one.")],
    out: Annotated[Path, typer.Option("--out", metavar="SPEC", help="The spec to write. It must not exist.")],
    accelerate: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The accelerate config that the recipe was launched with.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=4096, help="The recipe's world size. Default: the fewest that work.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="NAME", help="A GPU's name, or cpu. Default: H100.")] = None,
    method: Annotated[
        Literal["sft", "grpo"] | None, typer.Option(help="Default: inferred from the recipe's keys.")
    ] = None,
    trl_version: Annotated[
        str | None, typer.Option(metavar="X.Y", help="The TRL release that the recipe was written for.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Convert a recipe for TRL, LLaMA-Factory, Axolotl or ms-swift to a spec, offline, and report on every key.

    \b
    Examples:
      expspec import recipe.yaml --out spec.yaml
      expspec import train.sh --out spec.yaml
      expspec import recipe.yaml --out spec.yaml --accelerate zero3.yaml --gpus 7 --device A100-80GB
    """
    from expspec.recipes.importing import import_recipe

    report = import_recipe(
        recipe, out, accelerate=accelerate, gpus=gpus, device=device, method=method, trl_version=trl_version
    )
    finish(report, as_json)
