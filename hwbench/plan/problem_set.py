"""The problems that --problem names, each with the solutions that --kernel gives for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hwbench.core.backend import is_user_kernel
from hwbench.core.case import as_op_name
from hwbench.core.errors import UsageError, unknown
from hwbench.formats import flashinfer, kernelbench
from hwbench.plan.catalogue import Catalogue
from hwbench.plan.user_ops.op import BASELINE
from hwbench.plan.user_ops.origins import DefinitionOrigin, ModelOrigin

_MOST_NAMED = 3


class ProblemSet:
    """Creating it runs no code. A bad file in a folder costs only itself, as a gap."""

    def __init__(
        self, problems: Sequence[str], kernels: Sequence[str], only: Sequence[str]
    ) -> None:
        """`only` holds the names of the ops that are wanted, if not all are."""
        self.origins: dict[str, ModelOrigin | DefinitionOrigin] = {}
        self.solutions: dict[str, list[str]] = {}
        self.notes: list[str] = []
        self.gaps: list[str] = []
        for given in problems:
            self._add_problems(Path(given).expanduser())
        for name in set(only) - self.origins.keys():
            raise unknown("problem", name, list(self.origins)[:20])
        self.origins = {n: origin for n, origin in self.origins.items() if n in (only or [n])}
        for kernel in kernels:
            if not self._add_solutions(kernel):
                raise UsageError("; ".join([f"{kernel} solves none of the problems", *self.notes]))
        if kernels and (unsolved := [name for name in self.origins if name not in self.solutions]):
            rest = f" and {len(unsolved) - _MOST_NAMED} more" * (len(unsolved) > _MOST_NAMED)
            self.notes.append(f"no solution for {', '.join(unsolved[:_MOST_NAMED])}{rest}")

    def add_to(self, catalogue: Catalogue) -> list[str]:
        """Loads those that are to run, and gives their names."""
        loaded = []
        for name, origin in self.origins.items():
            if name in self.solutions or not self.solutions:
                with self._as_gap(len(self.origins) > 1):
                    loaded.append(catalogue.load(origin).name)
        if not loaded:
            raise UsageError(self.gaps[0])
        return loaded

    def _add_problems(self, given: Path) -> None:
        if not given.is_dir():
            if not given.is_file():
                raise unknown("problem file", str(given), map(str, _files_in(given.parent)[:20]))
            self._add_problem(given)
            return
        before = len(self.origins)
        for path in _files_in(given, "**/*"):
            with self._as_gap():
                is_python = path.suffix == ".py"
                if kernelbench.is_problem(path) if is_python else flashinfer.is_definition(path):
                    self._add_problem(path)
        if len(self.origins) == before:
            kinds = "a .py file with `class Model`, or a .json file with `axes`"
            raise UsageError("; ".join([f"{given} holds no problem: {kinds}", *self.gaps[:1]]))

    def _add_problem(self, path: Path) -> None:
        origin: ModelOrigin | DefinitionOrigin
        if path.suffix == ".py":
            name, origin = as_op_name(path.stem), ModelOrigin(path)
        elif path.suffix == ".json":
            name, origin = as_op_name(flashinfer.read_definition(path).name), DefinitionOrigin(path)
        else:
            raise UsageError(f"{path} is no problem: give a .py file, a .json file or a folder")
        if not (first := self.origins.setdefault(name, origin).path).samefile(path):
            raise UsageError(f"{path} and {first} are both called {name}: run them apart")

    def _add_solutions(self, kernel: str) -> bool:
        """Whether it gave any."""
        given, pairs = Path(kernel).expanduser(), []
        if kernel == BASELINE or ":" in kernel:
            pairs = [(name, kernel) for name in self.origins]
        elif given.is_dir():
            for path in _files_in(given, "**/*"):
                with self._as_gap():
                    if path.suffix == ".py" or flashinfer.is_solution(path):
                        pairs += self._solved_by(path, by_name=True)
        elif is_user_kernel(kernel) and given.is_file():
            pairs = self._solved_by(given, by_name=len(self.origins) > 1)
        else:
            raise UsageError(f"--kernel {kernel} is no solution's file, and no folder")
        for name, solution in pairs:
            self.solutions[name] = list(dict.fromkeys([*self.solutions.get(name, []), solution]))
        return bool(pairs)

    def _solved_by(self, path: Path, by_name: bool) -> list[tuple[str, str]]:
        if path.suffix == ".json":
            solution = flashinfer.read_solution(path)
            name = as_op_name(solution.definition)
            if not isinstance(self.origins.get(name), DefinitionOrigin):
                self.notes += [f"{path} is for {solution.definition}"] * (not by_name)
                return []
            if languages := solution.other_languages:
                self.notes.append(f"{path} is in {languages[0]}: only Python and Triton are run")
                return []
            return [(name, str(path))]
        pairs = []
        for name, origin in self.origins.items():
            if isinstance(origin, DefinitionOrigin):
                pairs += [(name, f"{path}:run")] * (not by_name)
            elif not by_name or (kernelbench.solves(path, origin.path) and path != origin.path):
                pairs.append((name, f"{path}:{kernelbench.SOLUTION_CLASS}"))
        return pairs

    @contextmanager
    def _as_gap(self, among_others: bool = True) -> Iterator[None]:
        try:
            yield
        except (UsageError, OSError) as error:
            if not among_others:
                raise
            self.gaps.append(f"not checked: {error}")


def _files_in(folder: Path, pattern: str = "*") -> list[Path]:
    """Python and JSON, in the order of the numbers that their names begin with. None hidden."""

    def order(path: Path) -> tuple[Path, int, str]:
        number = path.name.partition("_")[0]
        return path.parent, int(number) if number.isdecimal() else 0, path.name

    found = (path for path in folder.glob(pattern) if path.suffix in (".py", ".json"))
    shown = (p for p in found if not any(n.startswith(".") for n in p.relative_to(folder).parts))
    return sorted(filter(Path.is_file, shown), key=order)
