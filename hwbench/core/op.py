"""What a plugin states about an op. The host derives inputs, bounds and edge cases from it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

from hwbench.core.case import Case
from hwbench.core.dtypes import FLOAT_DTYPES
from hwbench.core.lists import flattened, whole_name
from hwbench.core.specials import SPECIALS, SPECIALS_OF, Domain

if TYPE_CHECKING:
    from torch import Tensor

# A tuple lists the choices, default first. Anything else is the default, and sets the type.
Option = bool | int | float | str | tuple[str, ...]

LAYOUTS = ("contiguous", "transposed", "sliced", "strided", "misaligned", "far")
VALUES = ("normal", "large", "tiny", "offset", "constant", "tied", "nan")
MADE = "made"
"""The `values` of an op that is made from a function: those that its input maker gives."""
INCOMING = ("normal", "expanded", "same_rows", "scaled")
HISTORIES = ("none", "varied", "interleaved")


@dataclass(frozen=True)
class Output:
    """A tensor that the op produces. One that is named like an input is changed in place."""

    shape: tuple[int, ...]
    dtype: str
    unspecified: tuple[int, ...] = field(default=(), kw_only=True)
    """Positions along the last axis that may hold anything, and are never compared."""
    elements_written: int | None = field(default=None, kw_only=True)
    """How many of its elements a kernel has to write, if not all. It sets the floor."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Input(Output):
    """A tensor that the op reads."""

    values: str | Callable[[Tensor, Tensor], Tensor] = "normal"
    """A choice of the `values` parameter, or a function of normal draws and their flat indices."""
    slack: float = 0.0
    """The relative error with which a kernel may read it."""
    elements_read: int | None = None
    """How many of its elements a kernel has to read, if not all. It sets the floor."""
    made_by: Callable[[Callable[[Input], Tensor]], Tensor] | None = field(
        default=None, kw_only=True
    )
    """Replaces `values` where elements depend on one another, as in a permutation or a packed
    record. It makes the whole tensor, and is given a function that draws any other `Input`."""
    strides: tuple[int, ...] | None = field(default=None, kw_only=True)
    """Its usual layout, if that is not row-major."""
    differentiated: bool = field(default=True, kw_only=True)
    """Whether a case with `grad=true` asks for its gradient, if it is a float."""
    domain: Domain | None = field(default=None, kw_only=True)
    """What it may hold, which settles the `special` values that the edge suite puts into it.

    - "real": any finite number. The default for floats whose `values` is a name.
    - "moderate": zeros, and its usual values scaled by 2^-10 to 2^8, with their signs kept. The
      default for such floats in an op that has an `answer`.
    - "logits": as "real", and whole rows of −∞.
    - "holed": zeros here and there, as in weights whose scale matters.
    - "indices": integers, of which each may equal any other.
    - "fixed": only what `values` or `made_by` gives. The default for all else."""


def gradient_of(name: str) -> str:
    return f"grad_{name}"


def in_float32(value: Tensor, *, cancels: bool = False) -> Tensor:
    """For a reference: kernels must not round this to the storage dtype any further.

    Nor may they round what is computed from such values alone. The value itself is unchanged. One
    that `cancels` out of the result, as softmax's shift does, adds no error to the bound.
    """
    marked = value.clone()
    if hasattr(marked, "keep_in_float32"):
        marked.keep_in_float32(cancels)
    return marked


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """A named function, with everything needed to judge an implementation of it."""

    name: str
    summary: str
    sizes: Mapping[str, int]
    """The parameters that set shapes, with their defaults."""
    options: Mapping[str, Option] = field(default_factory=dict)
    """Other parameters. The host adds `dtype`, `values`, `layout` and `tf32` unless they are given.
    Where `tf32` is true, products and convolutions may read float32 as TF32."""
    extra_values: Sequence[str] = ()
    """Further choices of `values`, which `arguments` must turn into functions."""
    arguments: Callable[[Case], Mapping[str, Any]]
    """The kernel's keyword arguments, with an `Input` for each tensor. One may be a list."""
    outputs: Callable[[Case], Mapping[str, Any]]
    """An `Output` for each, or a list of them."""
    reference: Callable[..., Any]
    """The definition, in torch. It sees the case's dtypes, and is computed in float64."""
    answer: Callable[..., Mapping[str, tuple[Tensor, Tensor | float]]] | None = None
    """For an op whose bound cannot be derived from its reference. It takes the kernel's arguments,
    and gives each output's right values and their largest errors. An error of 0 means bit for bit.
    Where several answers are right, it names the outputs as parameters too, and gives the answer
    nearest to the kernel's, or raises `KernelFault`. They are None if there is no kernel. An op
    that writes into an argument takes `got` instead: all the outputs by name, or None. If it names
    `arithmetic`, it gets the device's `Arithmetic`."""
    random_input: str | None = None
    """The input that is a kernel's only source of randomness. The outputs must repeat while it
    stays, and change with it. The second is judged in cases whose other inputs are not random."""
    differentiable: bool = False
    """Whether the op has a `grad` parameter."""
    sampled_bound: bool = False
    """Where the rules leave a bound loose, as after several layers, tighten it by 24 more runs."""
    independent_axes: Sequence[Mapping[str, int]] = ()
    """Where a large case may be cut into chunks: `[{"x": 0, "y": 0}]` says that row i of y needs
    only row i of x. An input that is not named goes whole to each chunk; an output is summed."""
    shared_by_chunks: Callable[..., Mapping[str, Any]] | None = None
    """Further keywords for the reference, worked out from the whole of the arguments."""
    largest_intermediate: Callable[[Case], int] | None = None
    """The elements of the reference's largest tensor, if that is no input or output."""
    flops: Callable[[Case], int]
    matrix_dtype: Callable[[Case], str] | None = None
    """For a matrix product: the dtype (or "tf32") whose matrix rate limits it."""
    suites: Mapping[str, Sequence[Mapping[str, Any]]]
    """The parameters of the cases in `smoke` and `models`, and of the op's own `edge` cases.
    `typical` names the few of `models` that a default run takes, and is otherwise all of them.
    An edge case that gives no size is tried at odd, round and long ones."""
    edge_sizes: Mapping[str, Sequence[int]]
    """Awkward values of each size. The first ones, and the largest, carry layouts and values."""
    empty_sizes: Sequence[str] | None = None
    """The sizes that may be 0. By default, those that are the first axis of every output."""
    long_shapes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The edge suite tries each size at 70,001, or as long as keeps the case small, with the others
    at their least `edge_sizes`. For a size named here, it tries these sizes instead."""
    mutants: Sequence[Callable[..., Any]]
    """Plausible wrong kernels, which the cases and the bound must reject."""
    variants: Sequence[Callable[..., Any]]
    """Right kernels that round in different ways, which they must accept."""
    invalid: Callable[[Case], str | None] | None = None
    """Why these parameters make no sense together, if they do not."""
    recorded_from: Mapping[Any, Callable[..., Any]] = field(default_factory=dict)
    """For `hwbench.record`. Keys are torch functions, or endings of module class names. Values take
    the function's arguments, or the module and its output. They give a case's parameters or a list
    of such, or raise `NotImplementedError`."""
    from_gguf: Callable[[int, int, int], Mapping[str, Any]] | None = None
    """Lets the first input be a matrix from a GGUF file, whose rows the first size counts. From its
    ggml type id, rows and row length, this gives parameters or raises `NotImplementedError`.
    If the op has a second input, its time counts towards a decoding step's."""

    in_float32 = staticmethod(in_float32)
    # These derive an op from a user's code, which is planning. hwbench/__init__.py gives them.
    from_function: ClassVar[Callable[..., Op]]
    from_problem: ClassVar[Callable[..., Op]]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {**self.sizes, **_defaults(self.all_options)}

    @cached_property
    def all_options(self) -> dict[str, Option]:
        only = ("all", *self.tensor_shapes, *self.scalars)
        return {**self._own_options, **self.common_options, "only": only}

    @cached_property
    def common_options(self) -> dict[str, Option]:
        """Those that the host acts on by itself. An op may have taken a name for its own use."""
        options: dict[str, Option] = {"special": SPECIALS, "history": HISTORIES, "tf32": False}
        options |= {"incoming": INCOMING} if self.differentiable else {}
        return {n: o for n, o in options.items() if n not in self.sizes and n not in self.options}

    def common(self, case: Case, name: str) -> str | None:
        """The case's choice of one of the `common_options`, unless that is the default."""
        chosen = name in self.common_options and case[name] != self.defaults[name]
        return case[name] if chosen else None

    def choices(self, name: str) -> tuple[str, ...]:
        choices = self.all_options[name]
        assert isinstance(choices, tuple), f"{self.name}: the option {name} must be a tuple"
        return choices

    def is_empty(self, case: Case) -> bool:
        return any(case[name] == 0 for name in self.sizes)

    def as_called(self, case: Case) -> Case:
        """With the scalar that `special=zeros` names, if it names one, at 0."""
        if self.common(case, "special") != "zeros" or case["only"] not in self.scalars:
            return case
        return Case(case.id, case.op, {**case.parameters, case["only"]: 0.0})

    def made_special(self, case: Case) -> list[str]:
        """The inputs that get the special values. A scalar or a gradient has to be named."""
        special, only = self.common(case, "special"), case["only"]
        if only in self.scalars:
            return [only] * (special == "zeros")
        if only != "all" and only not in self.domains:
            # An incoming gradient.
            return [only] * (special in SPECIALS_OF["real"])
        taking = (name for name, domain in self.domains.items() if special in SPECIALS_OF[domain])
        return [name for name in taking if only in ("all", name)]

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        """The real numbers that a case passes on to the kernel."""
        given = self.arguments(self._plain_case())
        return tuple(
            n for n, option in self.options.items() if type(option) is float and n in given
        )

    @cached_property
    def domains(self) -> dict[str, Domain]:
        """Of each tensor that a kernel is given in the default case."""
        found: dict[str, Domain] = {}
        for name, spec in flattened(self.arguments(self._plain_case())).items():
            if isinstance(spec, Input):
                drawn = spec.dtype in FLOAT_DTYPES and not (spec.made_by or callable(spec.values))
                usual: Domain = "fixed" if not drawn else "moderate" if self.answer else "real"
                found[whole_name(name)] = spec.domain or usual
        return found

    @cached_property
    def emptiable(self) -> tuple[str, ...]:
        if self.empty_sizes is not None:
            return tuple(self.empty_sizes)
        return tuple(name for name in self.sizes if self._leads_the_outputs(name))

    def _leads_the_outputs(self, size: str) -> bool:
        case = self._plain_case(**{size: 0})
        try:
            self.arguments(case)
            return all(spec.shape[:1] == (0,) for spec in flattened(self.outputs(case)).values())
        except Exception:
            # Such as a division by it.
            return False

    def _plain_case(self, **changed: Any) -> Case:
        options = _defaults({**self._own_options, **self.common_options})
        return Case(self.name, self.name, {**self.sizes, **options, **changed})

    @cached_property
    def type_options(self) -> tuple[str, ...]:
        """Those that say how the data is stored. Formats take the place of a fixed dtype."""
        formats = tuple(name for name in self.options if name.rpartition("_")[2] == "format")
        dtypes = self._own_options["dtype"]
        fixed = isinstance(dtypes, tuple) and len(dtypes) == 1
        return formats if formats and fixed else ("dtype", *formats)

    @cached_property
    def _own_options(self) -> dict[str, Option]:
        values = (*VALUES, *self.extra_values)
        common: dict[str, Option] = {"dtype": FLOAT_DTYPES, "values": values, "layout": LAYOUTS}
        gradients = {"grad": False} if self.differentiable else {}
        stored = {"gguf": "", "tensor": ""} if self.from_gguf else {}
        return {**common, **self.options, **gradients, **stored}

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of what a kernel reads in the default case, incoming gradients included."""
        case = self._plain_case()
        given = flattened(self.arguments(case))
        specs = {whole_name(n): spec for n, spec in given.items() if isinstance(spec, Input)}
        incoming = self.outputs(case) if self.differentiable else {}
        return {
            **{name: spec.shape for name, spec in specs.items()},
            **{gradient_of(n): spec.shape for n, spec in incoming.items() if "float" in spec.dtype},
        }

    @cached_property
    def argument_names(self) -> list[str]:
        return list(self.arguments(Case(self.name, self.name, self.defaults)))

    @cached_property
    def output_names(self) -> list[str]:
        return list(self.outputs(Case(self.name, self.name, self.defaults)))


def _defaults(options: Mapping[str, Option]) -> dict[str, Any]:
    return {
        name: given[0] if isinstance(given, tuple) else given for name, given in options.items()
    }
