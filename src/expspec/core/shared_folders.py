"""Seeing what another machine has written to a shared folder."""

import contextlib
import os
from pathlib import Path


def refresh(folder: Path) -> None:
    """Make this machine look up a folder and its entries anew.

    An NFS client remembers for a minute or so that a name did not exist. Opening a folder makes it ask the server, and
    forget those answers if the folder has changed.
    """
    for path in reversed((folder, *folder.absolute().parents)):
        with contextlib.suppress(OSError):
            os.close(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
