"""JUnit XML for a CI server: a suite for each device, and a test for each result."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from hwbench.core.text import visible
from hwbench.report.known import outdated
from hwbench.report.overview import Overview, grouped
from hwbench.report.text import compiler_remarks, coverage, peaks, remarks, visible_lines
from hwbench.report.traffic import TRAFFIC_FIGURES, traffic_figures
from hwbench.results.records import Result

_TAGS = {
    "failed": "failure",
    "crashed": "error",
    "timeout": "error",
    "unsupported": "skipped",
    "skipped": "skipped",
}
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render(overview: Overview) -> str:
    root = Element("testsuites", name="hwbench")
    for label, results in grouped(overview.results, lambda result: result.device).items():
        device = overview.devices[label]
        name = f"{label} {device.device}{' (simulated)' * device.simulated}"
        suite = _child(root, "testsuite", name=name)
        properties = _child(suite, "properties")
        declared = {"arithmetic": device.arithmetic} if device.arithmetic else {}
        for key, value in {"mode": device.mode, **declared, **device.versions}.items():
            _child(properties, "property", name=key, value=value)
        for result in results:
            _add_test(suite, result, device.device)
        said = [*coverage(results), *outdated(overview.known_entries)]
        _child(suite, "system-out").text = visible_lines(said)
    # A CI server would show any of these as green.
    faults = [f"{name} is unfinished" for name in overview.unfinished]
    faults += ["nothing was checked"] * overview.checked_nothing
    return _document(root, [*faults, *overview.shortfalls()])


def render_stop(cause: str) -> str:
    """For a run that stopped before any case."""
    return _document(Element("testsuites", name="hwbench"), [f"the run stopped: {cause}"])


def _document(root: Element, faults: list[str]) -> str:
    if faults:
        suite = _child(root, "testsuite", name="hwbench")
        for fault in faults:
            test = _child(suite, "testcase", classname="hwbench", name=fault)
            _child(test, "error", message=fault)
    for parent in (root, *root):
        for attribute, tag in _COUNTED.items():
            parent.set(attribute, str(sum(1 for _ in parent.iter(tag))))
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"


def _add_test(suite: Element, result: Result, device: str) -> None:
    bound = "" if result.bound == "derived" else f" ({result.bound})"
    name = f"{result.kernel} on {result.case}{bound}{' (not compiled)' * result.passed_uncompiled}"
    test = _child(suite, "testcase", classname=f"{result.device}.{result.op}", name=name)
    facts: dict[str, object] = {"device": device, "error_ratio": result.error_ratio}
    if result.is_checked and result.compiler_checked is not None:
        facts["compiler_checked"] = str(result.compiler_checked).lower()
    facts |= {key: getattr(result.timing, key, None) for key in ("median_us", "timer", "cache")}
    facts["peaks"] = result.timing and peaks(result.timing)
    facts |= zip(TRAFFIC_FIGURES, traffic_figures(result), strict=True)
    properties = _child(test, "properties")
    for key, value in facts.items():
        if value is not None:
            _child(properties, "property", name=key, value=str(value))
    if reason := result.known_failure:
        outcome = _child(test, "skipped", type="known failure", message=f"known failure: {reason}")
        outcome.text = visible_lines(result.explain())
    elif tag := _TAGS.get(result.status):
        outcome = _child(test, tag, type=result.status, message=result.reason)
        outcome.text = visible_lines(result.explain())
    elif said := remarks(result) + compiler_remarks(result):
        _child(test, "system-out").text = visible_lines(said)


def _child(parent: Element, tag: str, **attributes: str) -> Element:
    # XML cannot hold control characters, even escaped.
    return SubElement(parent, tag, {name: visible(text) for name, text in attributes.items()})
