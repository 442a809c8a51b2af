"""The commands that this package adds. Imports are late, so that `--help` does not load torch."""

import typer

app = typer.Typer()
