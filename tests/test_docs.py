"""The docs' commands work, their links lead somewhere, and the generated pages are current."""

import re
import runpy
from itertools import pairwise

import pytest

from environments import ROOT
from support import write

DOCS = ROOT / "docs"
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
RUNNERS = {"sh": "bash -eo pipefail", "python": "python-fork"}
# Its program uses the main functions, which must also work in a Python that has imported nothing.
COLD_PAGE = "kernels.md"


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def file_named_by(block):
    found = re.match(r"# (\S+\.\w+)\n", block)
    return found and found[1]


WITH_COMMANDS = [p for p in sorted(DOCS.glob("*.md")) if RUNNERS.keys() & dict(blocks(p)).keys()]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_every_command_succeeds(page, request, tmp_path):
    installs = any(kind in RUNNERS and "pip " in block for kind, block in blocks(page))
    user, printed = request.getfixturevalue("user" if installs else "quick_user"), ""
    runners = RUNNERS | ({"python": "python"} if page.name == COLD_PAGE else {})
    for (language, block), (_, following) in pairwise([*blocks(page), ("", "")]):
        if name := file_named_by(block):
            write(tmp_path / name, block)
        elif language in RUNNERS:
            # Compiling takes seconds, so only a command whose output shows registers does.
            checks = "HWBENCH_COMPILER_CHECKS=1 " * ("  regs  " in following)
            printed += user(f"{checks}{runners[language]} {write(tmp_path / 'block', block)}")
        elif language == "console":
            assert block in printed
    assert "Traceback" not in printed


@pytest.mark.slow
def test_the_readme_shows_real_output(quick_user):
    (command,) = (block for _, block in blocks(README) if block.startswith("hwbench run"))
    assert dict(blocks(README))["console"] in quick_user(command, status=1)


def test_generated_pages_are_current():
    for name, text in runpy.run_path(str(DOCS / "generate.py"))["pages"]().items():
        assert (DOCS / name).read_text() == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
