"""Result files with chosen contents, for the tests of what reads them."""

import random
from statistics import median

from typer.testing import CliRunner

from hwbench.cli.app import app
from hwbench.results.file import write_report
from hwbench.results.records import (
    BAD_STATUSES,
    Diagnosis,
    Environment,
    Report,
    Result,
    Roof,
    Timing,
)
from hwbench.timing.stopping import median_interval


def timing(time_us, noise=0.005, count=20, **fields):
    samples = [time_us * random.lognormvariate(0, noise) for _ in range(count)]
    usual = {"timer": "profiler", "cache": "cold", "roof": Roof(gb_per_s=3000)}
    return Timing(
        median_us=median(samples),
        interval_us=median_interval(samples),
        samples_us=samples,
        host_us=10,
        gb_per_s=1e4 / time_us,
        tflop_per_s=10 / time_us,
        **{**usual, **fields},
    )


def result(rows, timing=None, status="passed", cols=8, **fields):
    usual = {"op": "softmax", "kernel": "triton", "backend": "cuda", "mode": "device"}
    usual |= {"case": f"softmax[rows={rows},cols={cols},dtype=float16]", "device": "cuda:0"}
    if status in BAD_STATUSES:
        usual |= {"reason": "y[0] is 1, expected 2", "diagnosis": Diagnosis(rerun="hwbench run")}
    return Result(status=status, timing=timing, **{**usual, **fields})


def report(results, model="H100", interrupted=False):
    environments = {
        found.device: Environment(
            backend=found.backend,
            mode=found.mode,
            device=model,
            device_index=int(found.device[-1]) if found.mode == "device" else 0,
            seed=0,
            started="2026-01-01T00:00:00+00:00",
            versions={"torch": "2.11"},
        )
        for found in results
    }
    first = next(iter(environments.values()))
    first.devices = {label: found.first_device() for label, found in environments.items()}
    return Report(environment=first, results=results, interrupted=interrupted)


def saved(path, results, **options):
    write_report(path, report(results, **options))
    return path


def invoke(*arguments):
    """The exit status and output of a command, run in this process."""
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.output


HOSTILE = [
    "</script><img src=evil onerror=\"document.title='evil'\">]]>&amp;",
    "[evil](http://evil.invalid) @evil **evil** $\\evil{$ {{ 7 * 7 }}",
    "a|evil `` b",
    "a\\|<b>evil</b>",
    "\n```\n# evil\r\n\x1b[2J\x00\u202e\uffff[red]evil",
    "=1+1",
    " @SUM(1);-2+3",
]


def hostile_results():
    """Each string in every field that a kernel's author or a result file controls."""
    results = []
    for text in HOSTILE:
        names = {"kernel": text, "op": text, "notes": [text]}
        for rows in (1, 2, 3):
            time = timing(rows, warnings=[text], speedup=2, timer=text)
            time.roof = Roof(gb_per_s=1, tflop_per_s=1, matrix_dtype=text)
            results.append(result(rows, time, case=f"{text}[rows={rows}]", **names))
        diagnosis = Diagnosis(where=[text], traceback=text, smallest_case=text, rerun=text)
        results.append(result(4, status="failed", reason=text, diagnosis=diagnosis, **names))
    return results


def softmax_cases(*rows):
    return [word for count in rows for word in ("--case", f"softmax[rows={count},cols=8]")]
