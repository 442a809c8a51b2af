"""The shapes of any case, found as cheaply as the user's code allows, and kept."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from hwbench.core.lists import flattened, substituted
from hwbench.core.op import MADE, Output
from hwbench.plan.user_ops.calling import tensors_in
from hwbench.plan.user_ops.function import Parameters, Refused, Sample, UserFunction
from hwbench.plan.user_ops.scaling import Sizes, scaled_down
from hwbench.plan.user_ops.values import jittered, with_pattern
from hwbench.plan.user_ops.work import NeedsValues, Work

_Found = TypeVar("_Found")
_SMALL = 1 << 13
# Up to this many elements a case is tried on real values too, which shows more refusals.
_TRIED = 1 << 17
# What torch raises where a tensor on the meta device is asked for its values.
_NO_VALUES = (NeedsValues, NotImplementedError, TypeError)


class Samples:
    def __init__(self, function: UserFunction) -> None:
        self.function = function
        options = {n: o[0] if isinstance(o, tuple) else o for n, o in function.options.items()}
        self.defaults = {**function.sizes, **options}
        self.always_changed: Collection[str] = ()
        """Inputs that the reference changes in a way that only their values show."""
        self.steady = False
        """Whether the outputs had the same shapes under each seed that was tried."""
        self._known: dict[tuple[Any, ...], Any] = {}

    def own(self, parameters: Parameters) -> dict[str, Any]:
        """Those that the user's code sees."""
        return {name: parameters.get(name, default) for name, default in self.defaults.items()}

    def small(self) -> dict[str, Any]:
        """The default case, scaled down until a run of it costs next to nothing."""
        sizes = self._kept("small", {}, lambda: self.scaled({}, _SMALL))
        return self.own(sizes)

    def scaled(self, parameters: Parameters, most: int, pinned: Collection[str] = ()) -> Sizes:
        own = self.own(parameters)
        stated = {name: own[name] for name in self.function.sizes}
        return scaled_down(stated, lambda sizes: self.elements({**own, **sizes}), most, pinned)

    def elements(self, parameters: Parameters) -> int | None:
        """Of the inputs, the weights and the largest intermediate. None if the case is refused."""
        own = self.own(parameters)
        try:
            sample = self._without_values(own)
            if sample is None and (held := self._input_elements(own)) > _TRIED:
                return held
            sample = sample or self.of(own)
        except Refused:
            return None
        outputs = elements_in(sample.outputs)
        largest = max(sample.work.largest_tensor, outputs)
        return outputs and elements_in(sample.arguments) + elements_in(sample.weights) + largest

    def of(self, parameters: Parameters) -> Sample:
        own = self.own(parameters)
        return self._kept("sample", own, lambda: self._sample(own))

    def require_taken(self, parameters: Parameters, values: str) -> None:
        """Raises `Refused` if the reference raises on such values, or makes NaN of them."""
        own = self.own(parameters)
        self.of(own)
        if values != MADE:
            tried = own if self._is_cheap(own) else {**own, **self._small_sizes()}
            if self._is_cheap(tried):
                self._kept(values, tried, lambda: self._try(tried, values))

    def work(self, parameters: Parameters, differentiated: Collection[str] = ()) -> Work:
        own = self.own(parameters)
        if not differentiated and self.function.declared(own) is None:
            return self.of(own).work

        def count() -> Work:
            with suppress(Refused):
                return self.function.run(own, "meta", differentiated=differentiated).sample.work
            return self.function.run(own, "cpu", differentiated=differentiated).sample.work

        return self._kept(f"work for {sorted(differentiated)}", own, count)

    def draw(
        self, parameters: Parameters, values: str, seed: int, device: str, repeats: bool
    ) -> dict[str, Tensor]:
        """`repeats` says that the input maker gives the same values whatever the seed."""
        own, function = self.own(parameters), self.function
        made = None if repeats else self._drawn(own, seed, device)
        if made is None:
            first = tensors_in(function.made(own, "cpu", 0)[0])
            made = {name: jittered(tensor, seed) for name, tensor in first.items()}
        return {name: with_pattern(t, values, seed).detach() for name, t in made.items()}

    def _drawn(self, own: Parameters, seed: int, device: str) -> dict[str, Tensor] | None:
        """None if this seed gives other shapes or scalars than the case has."""
        sample = self.of(own)
        arguments = self.function.made(own, device, seed)[0]
        tensors = tensors_in(arguments)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        usual = {n: a.shape for n, a in flattened(sample.arguments).items() if n in shapes}
        if repr(substituted(arguments, shapes)) != repr(substituted(sample.arguments, usual)):
            return None
        if self._without_values(own) is None and (self._is_cheap(own) or not self.steady):
            run = self.function.run(own, "cpu", seed)
            return run.inputs if run.sample.outputs == sample.outputs else None
        return tensors

    def _sample(self, own: Parameters) -> Sample:
        sample = self._without_values(own)
        if sample is None:
            sample = self.function.run(own, "cpu").sample
        elif self.function.declared(own) is None and self._is_cheap(own):
            sample = self._try(own, MADE) or sample
        if not elements_in(sample.outputs) and all(own[name] for name in self.function.sizes):
            raise Refused("its reference gives empty outputs")
        changed = {name: sample.arguments[name] for name in self.always_changed}
        return replace(sample, outputs={**changed, **sample.outputs})

    def _try(self, own: Parameters, values: str) -> Sample | None:
        try:
            run = self.function.run(own, "cpu", values=values)
        except Refused as refusal:
            # torch lacks some operations in half precision on a host. float64 has them.
            if isinstance(refusal.__cause__, NotImplementedError) and self._without_values(own):
                return None
            raise
        if values not in (MADE, "nan") and any(
            t.float().isnan().any() for t in run.results.values()
        ):
            raise Refused(f"its reference gives NaN for {values} values")
        return run.sample

    def _without_values(self, own: Parameters) -> Sample | None:
        """None if the code needs values to run."""

        def on_meta() -> Sample | None:
            if declared := self.function.declared(own):
                return declared
            try:
                self.function.made(own, "meta", 0)
            except Refused:
                return None
            try:
                return self.function.run(own, "meta").sample
            except Refused as refusal:
                # At a small size, a real run has the last word. At a large one it costs too much.
                if isinstance(refusal.__cause__, _NO_VALUES) or self._input_elements(own) <= _TRIED:
                    return None
                raise

        return self._kept("meta", own, on_meta)

    def _input_elements(self, own: Parameters) -> int:
        def count() -> int:
            try:
                arguments = self.function.made(own, "meta", 0)[0]
            except Refused:
                arguments = self.function.made(own, "cpu", 0)[0]
            return sum(tensor.numel() for tensor in tensors_in(arguments).values())

        return self._kept("inputs", own, count)

    def _small_sizes(self) -> Sizes:
        return {name: self.small()[name] for name in self.function.sizes}

    def _is_cheap(self, own: Parameters) -> bool:
        sample = self._without_values(own)
        held = self._input_elements(own) if sample is None else self.elements(own)
        return held is not None and held <= _TRIED

    def _kept(self, what: str, own: Parameters, find: Callable[[], _Found]) -> _Found:
        """Refusals are kept too."""
        key = (what, *own.values())
        if key not in self._known:
            try:
                self._known[key] = find()
            except Refused as refusal:
                # Without its frames, which hold the tensors.
                self._known[key] = Refused(*refusal.args)
        if isinstance(found := self._known[key], Refused):
            raise Refused(*found.args)
        return found


def elements_in(specs: Parameters) -> int:
    return sum(spec.numel for spec in flattened(specs).values() if isinstance(spec, Output))
