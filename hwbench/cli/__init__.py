"""The command line."""

from hwbench.cli.app import main

__all__ = ["main"]
