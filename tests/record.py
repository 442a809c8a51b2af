"""With which code each long check last passed in full. `make record` writes it.

Until that code changes, CI makes a short form of the check: fewer seeds, or fewer builds.
"""

import ast
import hashlib
import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

FILE = Path(__file__).with_name("data") / "record.json"


def meaning(source):
    """The source without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(getattr(node, "body", None), list):
            node.body = [
                statement
                for statement in node.body
                if not (isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant)
            ]
    return ast.unparse(tree)


def digest(files, *facts):
    meanings = sorted(meaning(file.read_bytes()) for file in files)
    return hashlib.sha256(repr((meanings, facts)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Record:
    test_file: Path
    lock: Path
    writes: bool
    always_in_full: bool
    file: Path = FILE

    @contextmanager
    def in_full(self, check, entry):
        """Whether the block has to make the whole check. If that passes, it is recorded."""
        has_changed = self._read().get(check) != entry
        yield has_changed or self.always_in_full
        if has_changed and self.writes:
            with FileLock(self.lock):
                entries, draft = {**self._read(), check: entry}, self.file.with_suffix(".draft")
                draft.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n")
                draft.replace(self.file)

    @contextmanager
    def builds(self, check, builds, content):
        """Those of `builds` to compile: all, or one if they have all passed this test before.

        `content` is everything that the compilers are given, with their versions.
        """
        assert builds
        entry = digest([self.test_file], content)
        with self.in_full(check, entry) as whole:
            yield builds if whole else [builds[int(entry, 16) % len(builds)]]

    def launches(self, check, builds):
        """As `builds`, for Triton. Each is a chip, a case's id and a launch."""
        keys = [(case, chip.compiler.key(launch)) for chip, case, launch in builds]
        return self.builds(check, builds, keys)

    def _read(self):
        return json.loads(self.file.read_bytes())
