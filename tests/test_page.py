"""The HTML report in headless Chromium. `.ci/install` installs what it needs."""

import shutil

import pytest

from hwbench.results.records import Diagnosis, ErrorMap
from made_up import HOSTILE, hostile_results, invoke, result, saved, timing

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "Chromium is not on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the report of some results. The page may fetch nothing, and log no error."""
    page, complaints, requests = browser.new_page(offline=True), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: requests.append(request.url))
    file = tmp_path / "report.html"

    def open_report(results, **options):
        invoke("report", saved(tmp_path / "in.json", results, **options), "--html", file)
        page.goto(file.as_uri())
        return page

    yield open_report
    page.close()
    assert (complaints, requests) == ([], [file.as_uri()])


def column(page, number):
    return page.locator(f"#results td:nth-child({number})").all_inner_texts()


def wrong(rows, **fields):
    error_map = ErrorMap(output="y", shape=[2, 3], cells=["000", "009"])
    diagnosis = Diagnosis(where=["last row"], error_map=error_map, rerun="hwbench run --case 'a b'")
    return result(rows, status="failed", diagnosis=diagnosis, **fields)


def test_every_part_of_the_page(opened):
    timed = [result(rows, timing(rows, noise=0, speedup=2)) for rows in (10, 200, 30)]
    other = result(10, timing(7, noise=0), device="cuda:1")
    page = opened([*timed, other, wrong(4), result(5, mode="sim", backend="npu", device="npu:sim")])
    assert page.inner_text(".verdict") == "Failed"
    assert page.locator("#matrix td").all_inner_texts() == [
        "4 passed, 1 failed triton 2.00×",
        "1 passed (not compiled)",
    ]
    assert [
        page.locator(part).count() for part in (".roofline svg", ".speedups svg", "#sweeps svg")
    ] == [2, 1, 1]
    assert "memory 3,000 GB/s" in page.text_content(".roofline svg")
    assert page.locator("#matrix th .tag").all_inner_texts() == ["simulated"]
    assert column(page, 4)[-2:] == ["failed", "passed (not compiled)simulated"]
    assert page.inner_text(".failure .command") == "hwbench run --case 'a b'"
    reds = page.eval_on_selector(
        ".failure img",
        """image => {
            const canvas = new OffscreenCanvas(3, 2).getContext("2d");
            canvas.drawImage(image, 0, 0);
            const bytes = canvas.getImageData(0, 0, 3, 2).data;
            return [0, 1, 2, 3, 4, 5].map(at => bytes[4 * at] > 2 * bytes[4 * at + 1]);
        }""",
    )
    assert reds == [False] * 5 + [True]

    page.click("text=Time µs")
    assert column(page, 6) == ["7.00", "10.0", "30.0", "200", "", ""]
    page.click("text=Time µs")
    assert column(page, 6) == ["200", "30.0", "10.0", "7.00", "", ""]
    point = page.locator("#sweeps svg a").nth(1)
    point.hover()
    assert "triton on softmax[rows=30," in page.inner_text("#tip")
    point.click()
    assert column(page, 6) == ["30.0"]


def test_text_stays_text(opened):
    page = opened(hostile_results(), model=HOSTILE[0])
    assert page.title() == "hwbench: Failed"
    assert (page.locator("script").count(), page.locator("img, a[href^=http]").count()) == (2, 0)
    assert set(HOSTILE[:4]) <= set(column(page, 2))
    assert page.locator(".failure p").first.inner_text() == HOSTILE[0]
    assert "<b>evil</b>" in page.text_content(".speedups svg")


def test_ten_thousand_results(opened):
    sizes = [(rows, cols) for rows in range(1, 101) for cols in range(1, 101)]
    page = opened(
        [
            wrong(rows, cols=cols)
            if cols > 95
            else result(rows, timing(rows * cols, 0, 5, speedup=2), cols=cols)
            for rows, cols in sizes
        ]
    )
    assert (page.inner_text("#shown"), len(column(page, 1))) == ("1 to 100 of 10000", 100)
    assert page.locator("*").count() < 50_000
    page.click("#next")
    assert column(page, 1)[0] == "softmax[rows=2,cols=1,dtype=float16]"
    page.dblclick("text=Time µs")
    assert column(page, 6)[0] == "9500"
    page.fill("#filter", "ROWS=77, triton")
    page.select_option("#status", "failed")
    assert page.inner_text("#shown") == "1 to 5 of 5"
    page.locator("#results td a").last.click()
    assert page.locator(".failure:target img").is_visible()
    assert "rows=77,cols=100" in page.inner_text(".failure:target summary")
