"""The page's charts, as SVG. Each point links to its result's row."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, pairwise
from statistics import geometric_mean

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from hwbench.core.text import visible
from hwbench.report.overview import grouped
from hwbench.report.sweeps import Sweep
from hwbench.report.text import figure
from hwbench.results.records import Result, Roof

# Told apart with the common kinds of colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#882255")
_GREY, _INK = "#8b949e", "#1f2328"
_MARKERS = "os^DvP<X>*hp"
_MOST_ENTRIES, _MOST_ROWS = 24, 60
# More than this are drawn as one picture, so that the page stays light.
_MOST_LINKED_POINTS = 1500
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hwbench",
    "text.parse_math": False,
    "font.size": 9,
    "axes.edgecolor": "#d0d7de",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#eaeef2",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}

Point = tuple[float, float, Result]


@contextmanager
def drawing() -> Iterator[None]:
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        # The browser draws the text, with fonts of its own.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class Charts:
    """Use it inside `drawing`. A kernel has one colour in all of them."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._rows = {id(result): at for at, result in enumerate(results)}
        baselines = {result.kernel for result in results if result.is_baseline}
        others = dict.fromkeys(r.kernel for r in results if r.timing and r.kernel not in baselines)
        self._colours = dict(zip(others, cycle(_COLOURS))) | dict.fromkeys(baselines, _GREY)

    def roofline(self, results: Sequence[Result]) -> Markup | None:
        points = [
            (1e3 * timing.tflop_per_s / timing.gb_per_s, timing.tflop_per_s, result)
            for result in results
            if (timing := result.timing) and timing.tflop_per_s and timing.gb_per_s
        ]
        if not points:
            return None
        axes = _axes(6, 4.6, "FLOPs for each byte that must move", "TFLOP/s")
        markers = dict(zip(dict.fromkeys(result.op for *_, result in points), cycle(_MARKERS)))
        for op, marker in markers.items():
            self._scatter(axes, [p for p in points if p[2].op == op], marker, len(points))
        roofs = [r.timing.roof for r in results if r.timing and r.timing.roof]
        if roofs:
            _draw_roofs(axes, roofs, [intensity for intensity, *_ in points])
        _log_ticks(axes)
        shapes = {
            op: Line2D([], [], color=_INK, marker=m, ls="", mfc="none") for op, m in markers.items()
        }
        self._legend(axes, points, shapes)
        return _svg(axes)

    def speedups(self, results: Sequence[Result]) -> tuple[Markup | None, int]:
        """Also the number of kernels that did not fit."""
        rated = (r for r in results if r.timing and r.timing.speedup and not r.is_baseline)
        groups = list(grouped(rated, lambda result: (result.op, result.kernel)).items())
        groups, left_out = groups[:_MOST_ROWS], len(groups[_MOST_ROWS:])
        if not groups:
            return None, 0
        axes = _axes(
            6, max(2.4, 0.9 + 0.24 * len(groups)), "Eager torch's time over the kernel's", ""
        )
        axes.set_yscale("linear")
        points, means = [], []
        for row, (_, own) in enumerate(groups):
            ratios = [r.timing.speedup for r in own if r.timing and r.timing.speedup]
            points += [(ratio, float(row), r) for ratio, r in zip(ratios, own, strict=True)]
            means.append(geometric_mean(ratios))
        self._scatter(axes, points, "o", len(points))
        rows = range(len(groups))
        axes.plot(means, rows, "|", color=_INK, markersize=12, markeredgewidth=1.6)
        axes.axvline(1, color=_GREY, linewidth=1)
        low, high = axes.get_xlim()
        axes.set(xlim=(min(low, 0.45), max(high, 2.2)), ylim=(len(groups) - 0.5, -0.5))
        _log_ticks(axes, "×")
        axes.set_yticks(rows, [f"{_label(op)} · {_label(kernel)}" for (op, kernel), _ in groups])
        right = axes.secondary_yaxis("right")
        right.set_yticks(rows, [f"{mean:.2f}×" for mean in means], fontweight="bold")
        right.spines["right"].set_visible(False)
        return _svg(axes), left_out

    def sweep(self, sweep: Sweep) -> Markup:
        axes = _axes(4, 3, _label(sweep.parameter), "µs")
        points = [(float(size), r.timing.median_us, r) for size, r in sweep.points if r.timing]
        for kernel in dict.fromkeys(result.kernel for *_, result in points):
            sizes, times, _ = zip(*(p for p in points if p[2].kernel == kernel), strict=True)
            axes.plot(sizes, times, color=self._colours[kernel], linewidth=1.2)
        self._scatter(axes, points, "o", len(points), area=14)
        floors = {
            size: r.timing.floor_us for size, r in sweep.points if r.timing and r.timing.floor_us
        }
        floor = axes.plot(list(floors), list(floors.values()), ":", color=_INK, linewidth=1)
        _log_ticks(axes)
        if len(sweep.sizes) <= 7 and _evenly_spread(sorted(sweep.sizes)):
            axes.set_xticks(sorted(sweep.sizes))
        self._legend(axes, points, {"floor": floor[0]} if floors else {})
        return _svg(axes)

    def _scatter(
        self, axes: Axes, points: Sequence[Point], marker: str, total: int, area: int = 30
    ) -> None:
        across, up, results = zip(*points, strict=True)
        colours = [self._colours[result.kernel] for result in results]
        drawn = axes.scatter(
            across, up, area, colours, marker=marker, alpha=0.75, linewidths=0, zorder=2
        )
        if total > _MOST_LINKED_POINTS:
            drawn.set(rasterized=True, sizes=[area / 4])
        else:
            drawn.set_urls([f"#result-{self._rows[id(result)]}" for result in results])

    def _legend(self, axes: Axes, points: Sequence[Point], more: dict[str, Line2D]) -> None:
        kernels = dict.fromkeys(result.kernel for *_, result in points)
        entries = [(k, Line2D([], [], color=self._colours[k], linewidth=5)) for k in kernels]
        names, handles = zip(*[*entries, *more.items()][:_MOST_ENTRIES], strict=True)
        labels = [_label(name) for name in names]
        columns = int(axes.figure.bbox.width / axes.figure.dpi * 13 / (7 + max(map(len, labels))))
        axes.figure.legend(
            handles, labels, loc="outside lower center", ncols=max(1, columns), handlelength=1.2
        )


def _draw_roofs(axes: Axes, roofs: Sequence[Roof], intensities: Sequence[float]) -> None:
    slope = max(roof.gb_per_s for roof in roofs) / 1e3
    rates = {roof.matrix_dtype: roof.tflop_per_s for roof in roofs if roof.tflop_per_s}
    first = min(*intensities, *(rate / slope for rate in rates.values()), 1) / 2
    last = max(*intensities, *(rate / slope for rate in rates.values()), 1) * 3
    ridge = max(rates.values()) / slope if rates else last
    axes.plot([first, ridge], [first * slope, ridge * slope], color=_INK, linewidth=1.2)
    for rate in rates.values():
        axes.plot([rate / slope, last], [rate, rate], color=_INK, linewidth=1.2)
    # Together, because the flat roofs of two dtypes often lie on one another.
    stated = {"memory" if kind == "memory" else r.matrix_dtype for r in roofs for kind in r.stated}
    lines = {"memory": f"memory {slope * 1e3:,.{0 if slope >= 0.01 else 2}f} GB/s"} | {
        str(dtype): f"{_label(str(dtype))} {figure(rate)} TFLOP/s" for dtype, rate in rates.items()
    }
    measured = [line for name, line in lines.items() if name not in stated]
    given = [line for name, line in lines.items() if name in stated]
    key = "\n".join(
        ["Measured roofs", *measured] * bool(measured) + ["Stated roofs", *given] * bool(given)
    )
    axes.text(
        0.98, 0.03, key, transform=axes.transAxes, ha="right", color="#57606a", linespacing=1.4
    )
    axes.set_xlim(first, last)


def _axes(width: float, height: float, across: str, up: str) -> Axes:
    return Figure((width, height)).add_subplot(xlabel=across, ylabel=up, xscale="log", yscale="log")


def _log_ticks(axes: Axes, unit: str = "") -> None:
    for axis in (axes.xaxis, axes.yaxis):
        if axis.get_scale() == "log":
            low, high = axis.get_view_interval()
            steps = (1,) if high / low > 200 else (1, 2, 5) if high / low > 5 else range(1, 10)
            axis.set_major_locator(LogLocator(subs=list(steps), numticks=12))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}{unit}"))
            axis.set_minor_locator(NullLocator())


def _evenly_spread(sizes: Sequence[int]) -> bool:
    """Whether each has room for a label of its own on a logarithmic axis."""
    return min(b / a for a, b in pairwise(sizes)) >= (sizes[-1] / sizes[0]) ** (1 / 8)


def _label(text: str) -> str:
    text = visible(text)
    return text if len(text) <= 22 else f"…{text[-21:]}"


def _svg(axes: Axes) -> Markup:
    file, whole = io.StringIO(), axes.get_figure(root=True)
    assert whole is not None
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    whole.savefig(file, format="svg", dpi=144, metadata=no_metadata)
    # Matplotlib has escaped the text. Without a size of its own, the chart fits its place.
    opening = r'.*?<svg [^>]*(viewBox="[^"]*")[^>]*>'
    return Markup(re.sub(opening, r"<svg \1>", file.getvalue(), count=1, flags=re.DOTALL))
