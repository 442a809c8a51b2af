"""Fresh Python environments, away from the checkout, such as a user would make."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
SITE = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


@dataclass(frozen=True)
class Environment:
    prefix: Path

    @classmethod
    def create(cls, prefix, *options):
        subprocess.run([sys.executable, "-m", "venv", *options, prefix], check=True)
        return cls(prefix)

    def layered(self, prefix):
        """Sees this one's packages, but installs into itself. That saves installing torch again."""
        layer = Environment.create(prefix, "--without-pip")
        (prefix / SITE / "base.pth").write_text(f"{self.prefix / SITE}\n")
        for name in ("hwbench", "pip", "pytest"):
            script = Path(shutil.copy(self.prefix / "bin" / name, prefix / "bin"))
            script.write_text(script.read_text().replace(str(self.prefix), str(prefix)))
        return layer

    def shell(self, script, cwd, status=0):
        """Runs bash, checks its exit status, and gives what it printed."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{self.prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
        variables["PIP_CONSTRAINT"] = str(ROOT / "constraints.txt")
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


def copy_of(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return target
