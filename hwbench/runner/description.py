"""Describes a run, so that it can be repeated, and so that only the same run resumes it."""

import hashlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from hwbench.core.command import command_line, option_words
from hwbench.core.errors import UsageError
from hwbench.core.settings import Settings
from hwbench.core.sources import digest
from hwbench.plan.selection import Selection
from hwbench.plugins.registry import registry
from hwbench.results.records import Environment
from hwbench.runner.executor import Pool
from hwbench.runner.placement import Placement


def describe_run(
    settings: Settings,
    placement: Placement,
    selection: Selection,
    pools: Sequence[Pool],
    notes: Sequence[str],
) -> Environment:
    environment = pools[0].environment.model_copy(deep=True)
    what = command_line(
        settings,
        {"backend": environment.backend} if placement.ray is None else {},
        **selection.own.options(),
        op=selection.named_ops,
        case=[named.id for named in selection.cases],
        suite=selection.suites,
        kernel=selection.kernels,
        gguf=selection.gguf,
    )
    what += " --tf32" * selection.tf32
    environment.problem_set = selection.problem_set
    origins = selection.catalogue.origins.values()
    read = (path for origin in origins for path in origin.data())
    environment.add_loaded({os.path.relpath(path): digest(path) or "" for path in read}, {})
    known = option_words({"known-failures": selection.known.files})
    environment.command = f"{what} {shlex.join([*known, *placement.options()])}".rstrip()
    environment.notes = [*notes, *selection.notes]
    environment.models = selection.models
    environment.packages = {str(path): digest(path) or "" for path in registry().code_paths()}
    # Too large to hash, so a file of weights is known by its size and time.
    stamps = "".join(f" {stamp}" for stamp in weight_files(pools).values())
    try:
        # Without the placement and the known failures: a run may carry on with others.
        environment.fingerprint = hashlib.sha256(
            f"{what} {placement.replicate}{stamps}".encode()
        ).hexdigest()
    except UnicodeEncodeError:
        raise UsageError(
            f"a file's name is not UTF-8, so no result could name it: {what}"
        ) from None
    for pool in pools:
        environment.problems.update(pool.environment.problems)
        if lacking := _ops_without_a_kernel(selection, pool):
            environment.without_kernel[pool.environment.backend] = lacking
    return environment


def _ops_without_a_kernel(selection: Selection, pool: Pool) -> list[str]:
    """Those that a run of all the backend's kernels leaves out."""
    if selection.kernels or selection.problem_set:
        return []
    offered = registry().kernels(registry().backend(pool.environment.backend))
    served = {kernel.op for kernel in offered} | {s.case.op for s in pool.steps if s.kernels}
    return [op for op in selection.ops if op not in served]


def weight_files(pools: Sequence[Pool]) -> dict[Path, tuple[int, int]]:
    cases = (step.case.parameters for pool in pools for step in pool.steps)
    if not (naming := [parameters for parameters in cases if parameters.get("gguf")]):
        return {}
    # The gguf package is slow to load.
    from hwbench.formats.gguf_file import stamp
    from hwbench.plan.gguf_cases import file_of

    return {path: stamp(path) for path in sorted(set(map(file_of, naming)))}
