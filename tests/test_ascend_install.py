"""`hwbench install-ascend`, with a script that stands in for Python, venv and pip."""

import fcntl
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import hwbench
from environments import ROOT
from hwbench_npu import toolchain
from hwbench_npu.commands import app
from support import write

# A file beside it makes it misbehave.
PYTHON = """\
    #!/bin/sh
    here={folder}
    case "$2 $3" in
    "-c "*) cat "$here/version" ;;
    "-m venv") mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
    "-m pip")
        echo "$@" >> "$here/pip.log"
        for pin in triton_ascend:3.2.0 ascendnpu_ir:1.0.0; do
            info="$(dirname "$0")/../lib/python3.11/site-packages/${{pin%:*}}-0.dist-info"
            mkdir -p "$info"
            printf 'Name: %s\\nVersion: %s\\n' "${{pin%:*}}" "${{pin#*:}}" > "$info/METADATA"
        done
        test ! -e "$here/offline" ;;
    *) while read -r request; do echo '{{"accepted": {{}}}}'; done ;;
    esac
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv(toolchain.VARIABLE, raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my data"))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / ".venv"))
    write(tmp_path / "python", PYTHON.format(folder=tmp_path)).chmod(0o755)
    write(tmp_path / "version", "3.11")
    return tmp_path / "my data/hwbench/ascend"


@pytest.fixture
def install(tmp_path):
    arguments = ["--python", str(tmp_path / "python")]
    return lambda: CliRunner().invoke(app, arguments, catch_exceptions=False).output


def test_it_installs_pinned_releases_once_where_simulation_looks(home, install, tmp_path):
    assert install() == f"Installed the Ascend compiler in {home}\n"
    assert toolchain.find().python == home / "bin/python"
    assert "already installed" in install()
    (pip,) = (tmp_path / "pip.log").read_text().splitlines()
    assert "triton-ascend==3.2.0 ascendnpu-ir==1.0.0 pybind11==" in pip


def test_an_unfinished_installation_is_not_used_and_can_be_repeated(home, install, tmp_path):
    (tmp_path / "offline").touch()
    with pytest.raises(hwbench.UsageError, match="pip failed with status 1"):
        install()
    with pytest.raises(hwbench.Unavailable, match="run hwbench install-ascend"):
        toolchain.find()
    (tmp_path / "offline").unlink()
    with (home / toolchain.MARKER).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(hwbench.UsageError, match="another process is installing"):
            install()
    assert install().startswith("Installed")


def test_a_toolchain_that_lost_its_python_or_changed_release_is_replaced(home, install):
    install()
    (home / "bin/python").unlink()
    assert install().startswith("Installed")
    (metadata,) = home.glob("lib/*/*/ascendnpu*/METADATA")
    metadata.write_text("Name: ascendnpu-ir\nVersion: 1.2.0\n")
    with pytest.raises(hwbench.Unavailable, match=r"holds ascendnpu-ir 1\.2\.0"):
        toolchain.find()
    assert install().startswith("Installed")


def test_a_folder_with_other_files_is_left_alone(home, install, monkeypatch, tmp_path):
    mine = write(tmp_path / "project/lib/mine.txt", "mine")
    for named, cause in ((mine.parents[1], "holds other files"), (mine, "Not a directory")):
        monkeypatch.setenv(toolchain.VARIABLE, str(named))
        with pytest.raises(hwbench.UsageError, match=cause):
            install()
    assert mine.read_text() == "mine"


def test_a_python_that_is_too_new_is_refused_before_anything_is_made(home, install, tmp_path):
    write(tmp_path / "version", "3.12")
    with pytest.raises(hwbench.UsageError, match=r"needs a Python from 3\.9 to 3\.11.*--python"):
        install()
    assert not home.exists()


def test_a_finished_installation_in_the_virtual_environment_is_found(home, tmp_path):
    marker = write(tmp_path / ".venv/ascend" / toolchain.MARKER, "")
    assert toolchain.folder() == home
    marker.write_text("triton-ascend==3.2.0")
    assert toolchain.folder() == marker.parent


@pytest.mark.parametrize("status", [0, 2])
def test_make_run_installs_it_or_goes_on_without(home, tmp_path, status):
    script = f"""\
        #!/bin/sh
        echo "did $1 [${toolchain.VARIABLE}]"
        [ "$1" = run ] || exit {status}
    """
    write(tmp_path / ".venv/bin/hwbench", script).chmod(0o755)
    make = ["make", "-s", "-f", ROOT / "Makefile", "--old-file=.venv/installed", "run"]
    said = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "did install-ascend [.venv/ascend]" in said and "did run []" in said
    assert ("Going on without the Ascend compiler" in said) == bool(status)
