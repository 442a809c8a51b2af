"""`Op.from_function` and `Op.from_problem`. Imports are late, so that `import hwbench` is quick."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hwbench.core.op import Op


def from_function(
    reference: Callable[..., Any],
    inputs: Callable[..., Any],
    *,
    name: str | None = None,
    mutants: Sequence[Callable[..., Any]] = (),
    variants: Sequence[Callable[..., Any]] = (),
) -> Op:
    """The op that a PyTorch function defines. `inputs` makes its arguments.

    Raises `UsageError` if the reference raises, is random, returns nothing or ignores them.
    """
    from hwbench.plan.user_ops.derivation import derive_op
    from hwbench.plan.user_ops.pair import FunctionPair

    op = derive_op(FunctionPair(reference, inputs, name))
    return replace(
        op,
        mutants=[op.adapted(mutant, "cpu") for mutant in mutants],
        variants=[op.adapted(variant, "cpu") for variant in variants],
    )


def from_problem(path: str | os.PathLike[str], *, max_elements: int | None = None) -> Op:
    """The op of a problem file, which is code and is run. `max_elements` scales it down."""
    from hwbench.plan.user_ops.op import UserOp
    from hwbench.plan.user_ops.origins import DefinitionOrigin, ModelOrigin
    from hwbench.plugins.user_files import UserFiles

    file = Path(path).expanduser()
    op = (DefinitionOrigin(file) if file.suffix == ".json" else ModelOrigin(file)).load(
        UserFiles("cpu")
    )
    assert isinstance(op, UserOp)
    if max_elements is None or not op.samples.function.is_built:
        return op
    return replace(op, sizes=op.samples.scaled({}, max_elements))
