"""The options that `report`, `card` and `attest` share."""

from pathlib import Path
from typing import Annotated

import typer

RunDir = Annotated[Path, typer.Argument(help="The run's folder.")]
SpecToVerify = Annotated[
    Path | None, typer.Option("--spec", metavar="FILE", help="Verify against this spec. Default: the run's own.")
]
BaseCopy = Annotated[
    Path | None, typer.Option("--base", metavar="DIR", help="A copy of the starting model, if the original has moved.")
]
