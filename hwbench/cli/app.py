"""The command line. Imports are late, so that `--help` is quick and does not load torch."""

import os
import signal
import sys
from importlib.metadata import distribution
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from hwbench.api import functions
from hwbench.core.errors import UsageError
from hwbench.core.settings import DEFAULT_TIMEOUT_S, Settings, Tolerance
from hwbench.plugins.registry import DISABLED_VARIABLE, DISTRIBUTION

INTERRUPTED = 130
DEFAULT_THRESHOLD_PERCENT = 5.0

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

BackendName = Annotated[
    str | None, Option(metavar="NAME", help="Default: the accelerator present, else cpu.")
]
Mode = Annotated[str, Option(metavar="device|sim", help="sim needs no hardware.")]
Target = Annotated[str | None, Option(metavar="CHIP", help="The chip to simulate.")]
Test = Annotated[
    str, Option(metavar="precision|performance|all", help="What is timed is always checked.")
]
Cache = Annotated[str, Option(metavar="cold|warm", help="The cache before a call.")]
Timeout = Annotated[float, Option(metavar="SECONDS", help="For one kernel on one case.")]
Ops = Annotated[list[str] | None, Option("--op", metavar="OP", help="Only this op. Repeatable.")]
Suites = Annotated[
    list[str] | None,
    Option(
        "--suite",
        metavar="SUITE",
        help="smoke, edge, typical, models, sweep or FILE.yaml. Repeatable.",
    ),
]
Html = Annotated[Path | None, Option(metavar="FILE", help="Write a page that needs no network.")]
Markdown = Annotated[Path | None, Option(metavar="FILE", help="Write Markdown for a pull request.")]
Csv = Annotated[Path | None, Option(metavar="FILE", help="Write a row for each result.")]
Junit = Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML for a CI server.")]
Trace = Annotated[Path | None, Option(metavar="FILE", help="Write the timed calls for Perfetto.")]
KnownFailureFiles = Annotated[
    list[str] | None,
    Option("--known-failures", metavar="FILE", help="Cases that are expected to fail. Repeatable."),
]
Reference = Annotated[
    str | None, Option(metavar="FILE.py:FUNCTION", help="A PyTorch function that defines the op.")
]
Inputs = Annotated[
    str | None,
    Option(metavar="FILE.py:FUNCTION", help="Makes its arguments. Default: `inputs` in its file."),
]
Problems = Annotated[
    list[str] | None,
    Option(
        "--problem",
        metavar="FILE|FOLDER",
        help="KernelBench problems, or FlashInfer Trace or SOL-ExecBench definitions. Repeatable.",
    ),
]


def _disable(names: list[str] | None) -> None:
    # Through the environment, which the worker process inherits.
    if names:
        os.environ[DISABLED_VARIABLE] = ",".join([os.environ.get(DISABLED_VARIABLE, ""), *names])


Disabled = Annotated[
    list[str] | None,
    Option(metavar="NAME", callback=_disable, help="Do not load this plugin. Repeatable."),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"hwbench {distribution(DISTRIBUTION).version}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
    disable_plugin: Disabled = None,
) -> None:
    """Is a kernel right, and how fast is it?"""


@app.command()
def run(
    backend: BackendName = None,
    mode: Mode = "device",
    target: Target = None,
    device: Annotated[
        str | None, Option(metavar="N|N,M|all", help="The device, or several that share the cases.")
    ] = None,
    op: Ops = None,
    case: Annotated[
        list[str] | None, Option(metavar="ID", help="Such as 'softmax[cols=17]'. Repeatable.")
    ] = None,
    suite: Suites = None,
    gguf: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="Each distinct shape and format in this model. Repeatable."),
    ] = None,
    reference: Reference = None,
    inputs: Inputs = None,
    problem: Problems = None,
    size: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="Set a problem's size or axis. Repeatable.")
    ] = None,
    kernel: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A name, FILE.py:FUNCTION or MODULE:FUNCTION; for --problem, a file or a folder. "
            "Repeatable.",
        ),
    ] = None,
    known_failures: KnownFailureFiles = None,
    tf32: Annotated[
        bool, Option("--tf32", help="Let float32 products and convolutions use TF32.")
    ] = False,
    test: Test = "all",
    cache: Cache = "cold",
    bitwise: Annotated[
        bool, Option("--bitwise", help="Require identical bytes from two kernels.")
    ] = False,
    rtol: Annotated[float | None, Option(help="Replace the derived bound: relative part.")] = None,
    atol: Annotated[float | None, Option(help="Replace the derived bound: absolute part.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Chooses the input values.")] = 0,
    timeout: Timeout = DEFAULT_TIMEOUT_S,
    replicate: Annotated[
        bool, Option("--replicate", help="Run every case on each of the devices.")
    ] = False,
    jobs: Annotated[
        int | None, Option(metavar="N", help="Workers at once, when nothing is timed.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    accelerator_type: Annotated[
        list[str] | None, Option(metavar="TYPE", help="Only Ray nodes of this type. Repeatable.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Carry on the run that was writing the --json file.")
    ] = False,
    capture: Annotated[
        Path | None, Option(metavar="DIR", help="Save each failing case here, for `replay`.")
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write the results here.")] = None,
    html: Html = None,
    markdown: Markdown = None,
    csv: Csv = None,
    junit: Junit = None,
    trace: Trace = None,
    disable_plugin: Disabled = None,
) -> None:
    """Check kernels against float64 references, and time those that pass."""
    from hwbench.cli.progress import progress_display
    from hwbench.report.terminal.results import show
    from hwbench.runner.protocol import Interrupted, Unfinished

    # A job scheduler's SIGTERM deserves the finished results as much as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with progress_display() as progress:
            report = functions.run(
                backend=backend,
                mode=mode,
                target=target,
                device=device,
                op=op or (),
                case=case or (),
                suite=suite or (),
                gguf=gguf or (),
                reference=reference,
                inputs=inputs,
                problem=problem or (),
                size=size or (),
                kernel=kernel or (),
                known_failures=known_failures or (),
                tf32=tf32,
                test=test,
                cache=cache,
                bitwise=bitwise,
                rtol=rtol,
                atol=atol,
                seed=seed,
                timeout=timeout,
                replicate=replicate,
                jobs=jobs,
                ray=ray,
                accelerator_type=accelerator_type or (),
                resume=resume,
                capture=capture,
                json=json,
                html=html,
                markdown=markdown,
                csv=csv,
                junit=junit,
                trace=trace,
                progress=progress,
            )
    except Interrupted as interruption:
        show(interruption.report)
        print("interrupted", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except Unfinished as failure:
        show(failure.report)
        raise
    show(report)
    if report.exit_status == 2:
        raise UsageError(report.shortfall())
    raise typer.Exit(report.exit_status)


@app.command()
def replay(
    folder: Annotated[Path, Argument(metavar="DIR")],
    kernel: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A name, FILE.py:FUNCTION, MODULE:FUNCTION, FILE.cu:ENTRY or FILE.hip:ENTRY. "
            "Repeatable.",
        ),
    ] = None,
    reference: Reference = None,
    inputs: Inputs = None,
    problem: Problems = None,
    backend: BackendName = None,
    mode: Mode = "device",
    target: Target = None,
    device: Annotated[int | None, Option(metavar="N", help="The device.")] = None,
    test: Test = "all",
    cache: Cache = "cold",
    rtol: Annotated[float | None, Option(help="Replace the tolerance: relative part.")] = None,
    atol: Annotated[float | None, Option(help="Replace the tolerance: absolute part.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT_S,
    disable_plugin: Disabled = None,
) -> None:
    """Run a kernel on saved buffers, and compare what it writes. Exits 1 if that is different."""
    from hwbench.plan.catalogue import OwnOps
    from hwbench.runner.replay import replay_folder

    tolerance = Tolerance.given(rtol, atol)
    settings = Settings(backend, mode, target, device, test, cache, 0, timeout, tolerance)
    own = OwnOps(reference, inputs, problem or ())
    raise typer.Exit(replay_folder(folder, kernel or (), settings, own))


@app.command()
def compare(
    files: Annotated[list[Path], Argument(metavar="OLD.json [NEW.json]")],
    threshold: Annotated[
        float, Option(metavar="PERCENT", help="The least change in time that counts.")
    ] = DEFAULT_THRESHOLD_PERCENT,
    kernel: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this kernel. Twice: old, then new.")
    ] = None,
    device: Annotated[
        list[str] | None, Option(metavar="LABEL", help="Only this device. Twice: old, then new.")
    ] = None,
) -> None:
    """Say what is slower, faster or newly failing. Exits 1 on a slowdown or a new failure."""
    from hwbench.compare.outcome import Comparison
    from hwbench.compare.sides import match_files
    from hwbench.report.terminal.comparison import show_comparison

    comparison = Comparison(match_files(files, kernel or (), device or ()), threshold)
    show_comparison(comparison)
    raise typer.Exit(comparison.exit_status)


@app.command()
def report(
    files: Annotated[list[Path], Argument(metavar="RESULTS.json...")],
    known_failures: KnownFailureFiles = None,
    html: Html = None,
    markdown: Markdown = None,
    csv: Csv = None,
    junit: Junit = None,
    trace: Trace = None,
) -> None:
    """Turn result files into a report. With no option, print their tables."""
    from hwbench.report.outputs import Outputs
    from hwbench.report.overview import Overview
    from hwbench.report.terminal.results import show
    from hwbench.results.file import read_reports

    outputs = Outputs.given(html=html, markdown=markdown, csv=csv, junit=junit, trace=trace)
    outputs.check(inputs=files)
    runs = read_reports(files)
    if known_failures:
        from hwbench.plan.known_failures import KnownFailures

        known = KnownFailures(known_failures)
        for found in runs.values():
            known.require_valid((result.case, result.kernel) for result in found.results)
            known.apply(found)
    if outputs.views:
        outputs.write_views(Overview(runs))
    else:
        for found in runs.values():
            show(found)


@app.command("list")
def list_(
    kind: Annotated[str, Argument(metavar="ops|backends|kernels|cases")],
    backend: Annotated[str | None, Option(metavar="NAME", help="Only this backend.")] = None,
    op: Ops = None,
    suite: Suites = None,
    reference: Reference = None,
    inputs: Inputs = None,
    problem: Problems = None,
    disable_plugin: Disabled = None,
) -> None:
    """List what the installed plugins offer, or what your own files define."""
    from hwbench.cli.listing import show_list
    from hwbench.plan.catalogue import OwnOps

    show_list(kind, backend, op or (), suite or (), OwnOps(reference, inputs, problem or ()))


@app.command()
def doctor(disable_plugin: Disabled = None) -> None:
    """Say what each backend finds here, or why not and what to install."""
    from hwbench.cli.listing import show_doctor

    show_doctor()


@app.command()
def selftest(
    op: Ops = None,
    seeds: Annotated[int, Option(metavar="N", min=1, help="How many seeds to try.")] = 1,
    backend: Annotated[str, Option(metavar="NAME", help="Where they run.")] = "cpu",
    disable_plugin: Disabled = None,
) -> None:
    """Show that each op's wrong kernels fail and its honest variants pass."""
    from hwbench.cli.listing import show_selftest

    raise typer.Exit(
        0 if show_selftest(Settings(backend, test="precision"), op or (), seeds) else 1
    )


@app.command()
def new_plugin(name: Annotated[str, Argument(metavar="NAME")]) -> None:
    """Write a backend package to start from, in a new folder called NAME."""
    from hwbench.cli.scaffold import new_plugin

    folder = new_plugin(name)
    print(f"Wrote {folder}/. Next:\n  cd {folder}\n  pip install pytest --editable .\n  pytest")


# Commands that name ops live outside the host.
for _entry in distribution(DISTRIBUTION).entry_points.select(group="hwbench.commands"):
    app.add_typer(_entry.load())


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except UsageError as error:
        from hwbench.report.terminal.output import line

        line(f"error: {error}", stderr=True)
        sys.exit(2)
