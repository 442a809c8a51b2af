"""Fresh Python environments, away from the checkout, such as a user would make.

Installing torch takes a minute. So an environment borrows what it needs from the one that runs the
tests, and sees nothing else of that: an import that pyproject.toml does not declare still fails.
"""

import os
import shutil
import subprocess
import sys
import tomllib
import venv
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from warm_start import shell_script, warm_python

ROOT = Path(__file__).parents[1]
SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
_SCRIPTS = ("hwbench", "pip", "pytest")


@dataclass(frozen=True)
class Environment:
    prefix: Path

    @classmethod
    def create(cls, prefix):
        venv.create(prefix, symlinks=True)
        created = cls(prefix)
        created.borrow("pip")
        return created

    @property
    def python(self):
        return self.prefix / "bin/python"

    @property
    def _borrowed(self):
        """Outside the prefix, where pip neither upgrades nor removes anything."""
        return self.prefix.with_name(f"{self.prefix.name}-borrowed")

    def borrow(self, *requirements, without=()):
        self._borrowed.mkdir(exist_ok=True)
        for package in installed_for(requirements, without):
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                with suppress(FileExistsError):
                    (self._borrowed / name).symlink_to(package.locate_file(name))
        self._see("borrowed", self._borrowed)

    def layered(self, prefix):
        """Sees this one's packages, but installs into itself."""
        venv.create(prefix, symlinks=True)
        layer = Environment(prefix)
        layer._see("base", self.prefix / SITE, self._borrowed)
        return layer

    def _see(self, name, *folders):
        (self.prefix / SITE / f"{name}.pth").write_text("".join(f"{path}\n" for path in folders))
        for package in distributions(path=list(map(str, folders))):
            for entry in package.entry_points.select(group="console_scripts"):
                if entry.name in _SCRIPTS:
                    call = f"from {entry.module} import {entry.attr} as main\n"
                    script = self.prefix / "bin" / entry.name
                    script.write_text(f"#!{self.python}\n{call}raise SystemExit(main())\n")
                    script.chmod(0o755)

    def variables(self):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables["PIP_CONSTRAINT"] = str(ROOT / "constraints.txt")
        return variables

    @contextmanager
    def forking(self):
        """A folder whose `hwbench`, `pytest` and `python-fork` start as forks of this Python."""
        with warm_python(self.python, self.variables()) as python:
            shell_script(python.with_name("python-fork"), python, "--fork")
            for name in ("hwbench", "pytest"):
                shell_script(python.with_name(name), python, "--fork", self.prefix / "bin" / name)
            yield python.parent

    def shell(self, script, cwd, status=0, first_on_path=None):
        """Runs bash, checks its exit status, and gives what it printed."""
        variables = self.variables()
        if first_on_path:
            variables["PATH"] = f"{first_on_path}{os.pathsep}{variables['PATH']}"
        done = subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script],
            cwd=cwd,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )
        assert done.returncode == status, f"{script}\n{done.stdout[-6000:]}"
        return done.stdout


def declared(*extras):
    """What pyproject.toml requires."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [line for extra in extras for line in project["optional-dependencies"][extra]]
    return project["dependencies"] + optional


def installed_for(requirements, without=()):
    """The packages here that meet them, with all that those need. pip fetches any others."""
    found, pending = {}, [(line, "") for line in requirements]
    while pending:
        line, asked_with = pending.pop()
        needed = Requirement(line)
        name = canonicalize_name(needed.name)
        if name in without or (needed.marker and not needed.marker.evaluate({"extra": asked_with})):
            continue
        for extra in ("", *needed.extras):
            with suppress(PackageNotFoundError):
                if (name, extra) not in found:
                    package = found[name, extra] = distribution(name)
                    pending += [(further, extra) for further in package.requires or ()]
    return found.values()


def copy_of(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return target
