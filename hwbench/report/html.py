"""One web page that holds everything it needs. Its template, style and script are in page/."""

import base64
import hashlib
import io
import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files
from statistics import geometric_mean
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.image import imsave

from hwbench.core.text import visible
from hwbench.report import known, text
from hwbench.report.charts import Charts, drawing
from hwbench.report.failures import failure_groups
from hwbench.report.overview import SIMULATED, Overview, grouped
from hwbench.report.scores import SCORE_HEADERS, fast_p, problem_scores
from hwbench.report.support import support, support_tables
from hwbench.report.sweeps import sweeps
from hwbench.report.traffic import TRAFFIC_LEGEND, traffic_figures
from hwbench.results.records import BAD_STATUSES, ErrorMap, Result

MOST_SWEEPS = 24
# Even the faintest wrong cell must stand out from the right ones.
_WRONG = LinearSegmentedColormap.from_list("wrong", ["#f7a08f", "#a40e26"]).with_extremes(
    under="#e6edf3"
)


def render(overview: Overview) -> str:
    template, style, script = (
        (files("hwbench.report") / "page" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "page.js")
    )
    engine = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    engine.filters.update(
        tally=text.tally,
        coverage=text.coverage,
        mood=_mood,
        support=support,
        state=known.state,
        is_current=known.is_current,
        fast_p=fast_p,
        status_class=_status_class,
        best=_best_speedup,
        picture=_picture,
        axes=_map_axes,
    )
    engine.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return engine.from_string(template).render(
        overview=overview,
        simulated_note=SIMULATED,
        traffic_legend=TRAFFIC_LEGEND,
        counts=Counter(map(text.status, overview.results)),
        support_tables=support_tables(overview),
        score_headers=SCORE_HEADERS,
        scores={
            name: problem_scores(run)
            for name, run in overview.runs.items()
            if len(run.environment.problem_set) > 1
        },
        timed=sum(result.timing is not None for result in overview.results),
        failures=failure_groups(overview.results),
        by_device=grouped(overview.results, lambda result: result.device),
        row_of={id(result): at for at, result in enumerate(overview.results)},
        id=id,
        rows=[_row(result) for result in overview.results],
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        **_charts(overview),
    )


def _charts(overview: Overview) -> dict[str, Any]:
    charts, found = Charts(overview.results), sweeps(overview.results)
    timed = grouped((r for r in overview.results if r.timing), lambda result: result.device)
    with drawing():
        return {
            "speeds": {
                label: (
                    _how_timed(own),
                    charts.roofline(own),
                    _whose_roofs(own),
                    *charts.speedups(own),
                )
                for label, own in timed.items()
            },
            "sweeps": [(sweep, charts.sweep(sweep)) for sweep in found[:MOST_SWEEPS]],
            "sweeps_left_out": len(found[MOST_SWEEPS:]),
        }


def _whose_roofs(results: Sequence[Result]) -> str:
    roofs = [result.timing.roof for result in results if result.timing and result.timing.roof]
    if not roofs:
        return "There are no roofs: this backend gives no peaks."
    whose = "measured"
    if any(roof.stated for roof in roofs):
        some_measured = any(len(roof.stated) < 1 + bool(roof.tflop_per_s) for roof in roofs)
        whose = "measured or " * some_measured + "stated by the backend"
    return f"Roofs are {whose}, not proved: a kernel whose data stays in the cache can pass them."


def _how_timed(results: Sequence[Result]) -> str:
    timings = (result.timing for result in results if result.timing)
    ways = dict.fromkeys(f"{t.timer}, {t.cache} cache" for t in timings)
    return "; ".join([*ways, f"peaks {text.all_peaks(results)}"])


def _row(result: Result) -> list[object]:
    """In the order of the table's columns. Then its remarks, whether simulated, its launches."""
    names = (result.case, result.kernel, result.device, text.status(result))
    figures = [result.error_ratio] + [
        getattr(result.timing, name, None)
        for name in ("median_us", "gb_per_s", "tflop_per_s", "percent_of_floor", "speedup")
    ]
    said = [result.reason] if result.status in BAD_STATUSES else []
    said += text.remarks(result) + [f"bound {result.bound}"] * (result.bound != "derived")
    said += [f"catches {caught}"] if (caught := text.caught(result)) else []
    return [
        *map(visible, names),
        *map(_number, figures + traffic_figures(result)),
        visible("; ".join(said)),
        result.mode == "sim",
        list(map(visible, text.compiler_remarks(result))) if result.builds else [],
    ]


def _number(value: float | None) -> float | str | None:
    if value is None or math.isnan(value):
        return None
    # JSON has no infinity, and JavaScript reads this word as it.
    return float(f"{value:.7g}") if math.isfinite(value) else "Infinity"


def _mood(results: Sequence[Result]) -> str:
    if any(result.fails_the_run for result in results):
        return "bad"
    qualified = any(result.known_failure or result.passed_uncompiled for result in results)
    return "good" if not qualified and any(r.status == "passed" for r in results) else "idle"


def _status_class(status: str) -> str:
    """As in page.js. A status with a qualifier has neither a pass's colour nor a failure's."""
    return status if status.isalpha() else "qualified"


def _best_speedup(results: Sequence[Result]) -> str:
    ratios = {
        kernel: [
            r.timing.speedup for r in own if r.timing and r.timing.speedup and not r.is_baseline
        ]
        for kernel, own in grouped(results, lambda result: result.kernel).items()
    }
    means = [(geometric_mean(own), kernel) for kernel, own in ratios.items() if own]
    return "{1} {0:.2f}×".format(*max(means)) if means else ""


def _map_axes(error_map: ErrorMap) -> tuple[str, str]:
    """What runs down the map, and what runs across."""
    *leading, last = error_map.shape or [1]
    return " × ".join(f"{size:,}" for size in leading or [1]), f"{last:,}"


def _picture(error_map: ErrorMap) -> str:
    return _png(tuple(error_map.cells))


@lru_cache(maxsize=1024)
def _png(cells: tuple[str, ...]) -> str:
    file = io.BytesIO()
    shares = [list(map(int, row)) for row in cells]
    imsave(
        file,
        shares,
        vmin=0.5,
        vmax=9,
        cmap=_WRONG,
        format="png",
        origin="upper",
    )
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
