"""The command line: arguments in, report out."""

from expspec.cli.app import main

__all__ = ["main"]
