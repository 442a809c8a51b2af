"""`Op.from_function` and `Op.from_problem`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from hwbench.core.op import Op
from hwbench.plan.user_ops.derivation import derive_op
from hwbench.plan.user_ops.op import UserOp
from hwbench.plan.user_ops.origins import DefinitionOrigin, ModelOrigin
from hwbench.plan.user_ops.pair import FunctionPair
from hwbench.plugins.user_files import UserFiles


def op_from_function(
    reference: Callable[..., Any],
    inputs: Callable[..., Any],
    name: str | None,
    mutants: Sequence[Callable[..., Any]],
    variants: Sequence[Callable[..., Any]],
) -> Op:
    op = derive_op(FunctionPair(reference, inputs, name))
    return replace(
        op,
        mutants=[op.adapted(mutant, "cpu") for mutant in mutants],
        variants=[op.adapted(variant, "cpu") for variant in variants],
    )


def op_from_problem(given: str | os.PathLike[str], max_elements: int | None) -> Op:
    path = Path(given).expanduser()
    origin = DefinitionOrigin(path) if path.suffix == ".json" else ModelOrigin(path)
    op = cast(UserOp, origin.load(UserFiles("cpu")))
    if max_elements is None or not op.samples.function.is_built:
        return op
    return replace(op, sizes=op.samples.scaled({}, max_elements))
