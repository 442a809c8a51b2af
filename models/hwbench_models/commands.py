"""The commands that this package adds. Imports are late, so that `--help` does not load torch."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hwbench
from hwbench.plugins import registry

app = typer.Typer()


@app.command()
def parity(
    folder: Annotated[Path, Argument(metavar="DIR", help="The dump.")],
    backend: Annotated[
        str | None, Option(metavar="NAME", help="Also judge its kernels on the same weights.")
    ] = None,
    mode: Annotated[str | None, Option(metavar="device|sim", help="As for run.")] = None,
    target: Annotated[str | None, Option(metavar="CHIP", help="As for run.")] = None,
    device: Annotated[int | None, Option(metavar="N", help="As for run.")] = None,
    unfused: Annotated[
        bool, Option("--unfused", help="Build the backend's attention from matmul and softmax.")
    ] = False,
    write: Annotated[bool, Option("--write", help="Write a dump to DIR instead.")] = False,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="With --write: changes to the tiny model.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="With --write.")] = None,
) -> None:
    """Judge a transformer's logits, loss and gradients against float64."""
    if not write and (config or seed is not None):
        raise hwbench.UsageError("--config and --seed go with --write")
    if backend is None and (mode or target or unfused or device is not None):
        raise hwbench.UsageError("--mode, --target, --device and --unfused go with --backend")
    if write and backend is not None:
        raise hwbench.UsageError("--write uses the float64 references: leave out --backend")
    registry().import_torch()
    from hwbench_models.parity import command

    if write:
        return command.write(folder, config, seed or 0)
    opened = None
    if backend is not None:
        opened = hwbench.open_backend(backend, mode=mode, target=target, device=device)
    raise typer.Exit(command.judge(folder, opened, fused=not unfused))
