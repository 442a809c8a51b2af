"""One launch, from its arguments to its checks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import triton.language as tl

from hwbench_portable.simulator.engine import language, windows
from hwbench_portable.simulator.engine.accesses import Access, Role
from hwbench_portable.simulator.engine.addressing import pointer_from_integer
from hwbench_portable.simulator.engine.batch import Batch, LaunchState, running
from hwbench_portable.simulator.engine.blocks import Array, Block, kind_of, plain
from hwbench_portable.simulator.engine.floats import constant
from hwbench_portable.simulator.engine.races import VERBS, require_no_race, written_regions
from hwbench_portable.simulator.engine.scheduling import run_programs
from hwbench_portable.simulator.engine.sites import spelt
from hwbench_portable.simulator.monitor import Monitor
from hwbench_portable.simulator.stream_races import Touch, whole

_TRITON_NAMES = {
    "bool": "int1",
    "float8_e4m3fn": "float8e4nv",
    "float8_e5m2": "float8e5",
    "float8_e4m3fnuz": "float8e4b8",
    "float8_e5m2fnuz": "float8e5b16",
}
_COUNTS = (
    "bytes_loaded",
    "bytes_stored",
    "accesses",
    "uncoalesced_accesses",
    "lanes",
    "idle_lanes",
)


def execute(
    monitor: Monitor, kernel: Any, arguments: Mapping[str, Any], grid: tuple[int, ...]
) -> None:
    function = language.function(kernel)
    launch = LaunchState(monitor, function.__code__, grid)
    annotations = kernel.fn.__annotations__
    running.batch = Batch(launch, np.zeros(1, np.int64), lambda _: None)
    try:
        with torch._C._DisableTorchDispatch(), np.errstate(all="ignore"):
            values = {
                name: _argument(launch, name, value, annotations.get(name))
                for name, value in arguments.items()
            }
            batches = _run(launch, partial(function, **values))
            if _turn_round(launch):
                batches = _run(launch, partial(function, **values))
            written = {extent for region in written_regions(launch.extents) for extent in region}
            if written & launch.unlogged:
                launch.undo(0)
                launch.always_logged = written
                batches = _run(launch, partial(function, **values))
            if launch.size > 1:
                require_no_race(launch)
    except BaseException:
        # What the batch that failed has printed may show why.
        _print(running.batch)
        raise
    finally:
        del running.batch
    for batch in batches:
        _print(batch)
    for name in _COUNTS:
        total = sum(getattr(batch, name) for batch in batches)
        setattr(monitor.observation, name, getattr(monitor.observation, name) + total)
    stores = [access for access in launch.log if access.role >= Role.WRITE]
    for extent in {access.extent for access in stores}:
        monitor.provenance.stored(extent.tensor)
    monitor.find_store = partial(_last_access, launch, stores)
    if spoilt := [access for access in stores if access.stores_undefined]:
        monitor.undefined.stores.append(partial(_last_access, launch, spoilt))
    monitor.stream_races.work(partial(_touches, launch))
    launch.log = []
    # What names an access outlives the launch, and must not keep its tensors from being freed.
    for extent in launch.extents:
        del extent.tensor


def _run(launch: LaunchState, kernel: Callable[[], object]) -> list[Batch]:
    """A store that may overtake a load shows only after it. That is no fault unless those lanes
    are used, which a second run finds out."""
    launch.overtaken, launch.is_repeated = {}, False
    batches = run_programs(launch, kernel)
    if not launch.overtaken:
        return batches
    launch.undo(0)
    launch.is_repeated = True
    return run_programs(launch, kernel)


def _touches(launch: LaunchState) -> Iterator[tuple[torch.Tensor, Touch]]:
    groups = defaultdict(list)
    for access in launch.log:
        groups[access.extent, VERBS[access.role], access.size].append(access)

    def addresses(accesses: list[Access]) -> Array:
        return np.concatenate([access.words() * access.size for access in accesses])

    def who(accesses: list[Access], address: int) -> str:
        return f"{launch.code.co_name} at {_last_access(launch, accesses, address)}"

    for (extent, verb, size), own in groups.items():
        touch = Touch(verb, partial(who, own), size, partial(addresses, own), extent.element_at)
        yield extent.tensor, touch
    yield from (whole(extent.tensor, "loads", launch.code.co_name) for extent in launch.unlogged)


def _turn_round(launch: LaunchState) -> bool:
    """Programs that see each other's atomics may be right only in the order of their ids. So the
    runner makes the call once more, and there the launch is taken back, to be run backwards."""
    if launch.size < 2 or not any(access.observes for access in launch.log):
        return False
    if launch.is_second_way(f"the programs of {launch.code.co_name} in reverse order"):
        launch.undo(0)
        launch.is_backwards = True
    return launch.is_backwards


def _print(batch: Batch) -> None:
    for line in batch.printed:
        print(line)


def _last_access(launch: LaunchState, accesses: list[Access], address: int) -> str | None:
    for access in reversed(accesses):
        is_near = access.extent.start <= address < access.extent.end
        if is_near and len(lanes := np.flatnonzero(access.words() == address // access.size)):
            return f"{spelt(access.site)} in {launch.program(access.owners()[lanes[-1]])}"
    return None


def _argument(launch: LaunchState, name: str, value: Any, annotation: Any = None) -> Any:
    """As Triton's JIT passes it."""
    if "constexpr" in str(annotation) or isinstance(value, tl.constexpr):
        return plain(value)
    if isinstance(value, int | float):
        return constant(value, _declared(annotation) or _scalar_dtype(value))
    if isinstance(value, tuple):
        items = [_argument(launch, f"{name}[{at}]", item) for at, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if hasattr(value, "block_shape"):
        parts = (value.shape, value.strides, value.block_shape, getattr(value, "padding", "zero"))
        descriptor = windows.make_tensor_descriptor(_argument(launch, name, value.base), *parts)
        return replace(descriptor, rounds_to_tf32=getattr(value, "round_f32_to_tf32", False))
    if not hasattr(value, "data_ptr"):
        return value
    dtype = value.dtype
    if not isinstance(dtype, tl.dtype):
        spelling = str(dtype).removeprefix("torch.")
        dtype = getattr(tl, _TRITON_NAMES.get(spelling, spelling))
    kind, address = kind_of(tl.pointer_type(dtype)), np.array([value.data_ptr()], np.int64)
    # A tensor that is reinterpreted as another dtype has a base.
    base = getattr(value, "base", value)
    if isinstance(base, torch.Tensor):
        return Block(kind, address, origin=launch.extents.add(name, base))
    for at, tensor in enumerate(base if isinstance(base, tuple) else ()):
        launch.extents.add(f"{name}[{at}]", tensor)
    return pointer_from_integer(kind, Block(kind, address))


def _declared(annotation: Any) -> Any:
    """The dtype that an annotation names, even as a string."""
    if isinstance(annotation, str):
        annotation = getattr(tl, annotation.rpartition(".")[2], None)
    return annotation if type(annotation) is tl.dtype else None


def _scalar_dtype(value: int | float) -> Any:
    if isinstance(value, bool | float):
        return tl.int1 if isinstance(value, bool) else tl.float32
    return tl.int32 if -(2**31) <= value < 2**31 else tl.int64 if value < 2**63 else tl.uint64
