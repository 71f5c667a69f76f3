"""The options that `report`, `card` and `attest` share."""

from pathlib import Path
from typing import Annotated

import typer

RunDir = Annotated[Path, typer.Argument(help="The run's folder.")]
HeldTo = Annotated[
    Path | None, typer.Option("--spec", metavar="FILE", help="Hold the run to this spec. Default: the one it ran.")
]
BaseCopy = Annotated[
    Path | None, typer.Option("--base", metavar="DIR", help="A copy of the starting model, if it is not where it was.")
]
