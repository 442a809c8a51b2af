"""Takes the place of Triton's autotuner, which chooses by times that a simulator does not have.

A device may pick any configuration, so the runner calls the kernel once for each variant:

    0           the first configuration, as in a call that finds its choice cached
    1           the same, as in a first call: each configuration is run on the same tensors before
    2 to n      the other configurations, cached
    n + 1       a first call that picks the last, if the configurations leave different values
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hwbench_portable.compiler import Unfit
from hwbench_portable.simulator.monitor import Monitor

# Further apart than rounding puts two configurations. It only decides on one more call.
_ROUNDING = 0.02


class Tuning:
    """Of one call of the launcher."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._seen = monitor, monitor.observation
        self._tuned: set[tuple[int, str]] = set()

    def run(self, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        launch = _Launch(self._monitor, tuner, args, kwargs)
        if len(tuner.configs) == 1:
            return launch.run(tuner.configs[0])
        configs, variant = launch.distinct_configs(), self._seen.variant
        self._offer(len(configs) + 1)
        is_first = variant in (1, len(configs) + 1) and launch.key() not in self._tuned
        self._tuned.add(launch.key())
        start = min(max(variant - 1, 0), len(configs) - 1)
        *earlier, last = configs[start:] + configs[:start]
        for config in earlier:
            with launch.passing_over(config):
                return self._pick(launch, config, configs if is_first else [])
        return self._pick(launch, last, configs if is_first else [])

    def _pick(self, launch: "_Launch", config: Any, timed: list[Any]) -> Any:
        choice = f"{launch.name} at {_spelled(config.kwargs or config.all_kwargs())}"
        if not timed:
            if launch.has_a_choice:
                self._seen.choices[launch.name] = choice
            return launch.run(config)
        choice = self._seen.choices[launch.name] = f"{choice}, after the autotuner's trial runs"
        left: dict[str, Tensor] = {}
        for other in sorted(timed, key=lambda c: c is config):
            with launch.passing_over(other):
                before, left = left, launch.trial_run(other)
                if _change(before, left, _ROUNDING):
                    self._offer(len(timed) + 2)
        launch.tuner.pre_hook(launch.arguments(config), reset_only=True)
        compiled = launch.run(config)
        if change := _change(left, launch.values(), 0):
            self._seen.choices[launch.name] = f"{choice} ({launch.explain(*change)})"
        return compiled

    def _offer(self, variants: int) -> None:
        self._seen.variants = max(self._seen.variants, variants)


class _Launch:
    """One launch of an autotuned kernel, before its configuration is chosen."""

    def __init__(
        self, monitor: Monitor, tuner: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._monitor, self.tuner, self._args, self._kwargs = monitor, tuner, args, kwargs
        self.name = tuner.base_fn.__name__
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        self._given = {**tuner.nargs, **kwargs}
        self.has_a_choice = False

    def key(self) -> tuple[int, str]:
        """A device tunes once for each."""
        keyed = [self._given.get(name) for name in self.tuner.keys]
        dtypes = [getattr(self._given.get(name), "dtype", None) for name in self.tuner.arg_names]
        return id(self.tuner), str(keyed + dtypes)

    def arguments(self, config: Any) -> dict[str, Any]:
        return {**self._given, **config.all_kwargs()}

    def distinct_configs(self) -> list[Any]:
        """The compiler sees them all. Of those that differ only in launch options, one is run."""
        distinct: dict[str, Any] = {}
        configs = self.tuner.prune_configs(self._kwargs)
        for config in configs:
            with self.passing_over(config, unless=config is configs[-1] and not distinct):
                constants = self._compile(config).constants
                read = {n: v for n, v in config.all_kwargs().items() if n in self.tuner.arg_names}
                key = str((constants, read, config.kwargs, config.pre_hook))
                # A single warp hides the races between warps.
                if distinct.setdefault(key, config).num_warps == 1 < config.num_warps:
                    distinct[key] = config
        self.has_a_choice = len(distinct) > 1
        return list(distinct.values())

    def _compile(self, config: Any) -> Any:
        if config.pre_hook:
            # It may set a descriptor's block. What it clears must not help another configuration.
            with torch._C._DisableTorchDispatch():
                arguments = self.arguments(config).items()
                config.pre_hook({n: v.clone() if torch.is_tensor(v) else v for n, v in arguments})
        keywords = {**self._kwargs, "warmup": True}
        return self.tuner.fn.run(*self._args, **keywords, **config.all_kwargs())

    def run(self, config: Any) -> Any:
        self.tuner.best_config = config
        if config.pre_hook:
            config.pre_hook(self.arguments(config))
        return self.tuner.fn.run(*self._args, **self._kwargs, **config.all_kwargs())

    def trial_run(self, config: Any) -> dict[str, Tensor]:
        """As the autotuner makes it to take a time. It gives what the kernel left."""
        arguments = self.arguments(config)
        if config.pre_hook:
            config.pre_hook(arguments)
        self.tuner.pre_hook(arguments)
        try:
            self.tuner.fn.run(*self._args, **self._kwargs, **config.all_kwargs())
        except Unfit as refusal:
            self.tuner.post_hook(arguments, exception=refusal)
            raise
        left = self.values()
        self.tuner.post_hook(arguments, exception=None)
        return left

    def values(self) -> dict[str, Tensor]:
        with torch._C._DisableTorchDispatch():
            tensors = tensors_in(self._given)
            return {name: t.detach().to(torch.float64, copy=True) for name, t in tensors}

    def explain(self, name: str, index: list[int], before: float, after: float) -> str:
        with torch._C._DisableTorchDispatch():
            address = dict(tensors_in(self._given))[name][*index].data_ptr()
        store = self._monitor.find_store(address) or "running it again"
        return (
            f"{store} changes {name}{index} from {before:g} to {after:g} once more: "
            f"name {name} in reset_to_zero or restore_value"
        )

    @contextmanager
    def passing_over(self, config: Any, unless: bool = False) -> Iterator[None]:
        fault = self._monitor.fault
        try:
            yield
        except Unfit:
            if unless:
                raise
            self._monitor.fault = fault
            shown = {
                **config.kwargs,
                "num_warps": config.num_warps,
                "num_stages": config.num_stages,
            }
            self._monitor.note(f"the compiler refused {_spelled(shown)}, which was passed over")


def tensors_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple):
            yield from tensors_in({f"{name}[{at}]": item for at, item in enumerate(value)})
        elif hasattr(value, "base"):
            # A tensor descriptor, or a tensor reinterpreted as another dtype.
            yield from tensors_in({name: value.base})


def _change(
    before: Mapping[str, Tensor], after: Mapping[str, Tensor], share: float
) -> tuple[str, list[int], float, float] | None:
    """The first element that has moved by more than this share of its tensor's mean size."""
    with torch._C._DisableTorchDispatch():
        for name, old in before.items():
            allowed = share * float(old.abs().nan_to_num(0, 0).mean().nan_to_num())
            moved = ~torch.isclose(after[name], old, share, allowed, equal_nan=True)
            if moved.any():
                index = moved.nonzero()[0].tolist()
                return name, index, float(old[*index]), float(after[name][*index])
    return None


def _spelled(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
