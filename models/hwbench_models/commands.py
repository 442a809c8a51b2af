"""The commands that this package adds. Imports are late, so that `--help` does not load torch."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import hwbench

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
    hwbench.import_torch()
    from hwbench_models.parity import command

    if write:
        return command.write(folder, config, seed or 0)
    opened = None
    if backend is not None:
        opened = hwbench.open_backend(backend, mode=mode, target=target, device=device)
    raise typer.Exit(command.judge(folder, opened, fused=not unfused))


@app.command()
def train(
    backend: Annotated[str | None, Option(metavar="NAME", help="As for run.")] = None,
    mode: Annotated[str | None, Option(metavar="device|sim", help="As for run.")] = None,
    target: Annotated[str | None, Option(metavar="CHIP", help="As for run.")] = None,
    device: Annotated[int | None, Option(metavar="N", help="As for run.")] = None,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Learn its characters, not seeded tokens.")
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="Changes to the tiny model, as for parity.")
    ] = None,
    steps: Annotated[
        int | None, Option(metavar="N", min=2, max=100_000, help="20, or 3 in simulation.")
    ] = None,
    reference_steps: Annotated[
        int, Option(metavar="N", min=2, help="Compare at most this many with the reference.")
    ] = 20,
    lr: Annotated[float, Option(metavar="X", help="The learning rate.")] = 3e-3,
    seed: Annotated[int, Option(metavar="N", help="For weights, batches and generation.")] = 0,
    tokens: Annotated[
        int | None,
        Option(metavar="N", min=0, max=100_000, help="To generate: 32, or 4 in simulation."),
    ] = None,
    temperature: Annotated[float, Option(metavar="X", help="0 is greedy.")] = 1.0,
    top_k: Annotated[int, Option(metavar="N", help="0 keeps all.")] = 0,
    top_p: Annotated[float, Option(metavar="X", help="1 keeps all.")] = 1.0,
) -> None:
    """Train a transformer on a backend's kernels, and judge its loss curve against float64."""
    hwbench.import_torch()
    from hwbench_models.training import Decoding, command

    usual_steps, usual_tokens = (3, 4) if mode == "sim" else (20, 32)
    decoding = Decoding(temperature=temperature, top_k=top_k, top_p=top_p)
    job = command.prepare(text, config, steps or usual_steps, seed, lr)
    opened = hwbench.open_backend(backend, mode=mode, target=target, device=device)
    count = usual_tokens if tokens is None else tokens
    raise typer.Exit(command.train(job, opened, reference_steps, decoding, count))
