"""The command that this package adds."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def install_ascend(
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Python from 3.9 to 3.11. Default: any.")
    ] = None,
) -> None:
    """Install the Ascend compiler, which simulation then shows each kernel to."""
    from hwbench_npu.install import install

    typer.echo(install(python))
