"""Memory, launches, the clock, the arithmetic and the peaks of one OpenCL device."""

from functools import partial
from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl

import hwbench

GROUP = 64
# What one work-item of each probe in kernels.cl reads, and does.
_LINE_BYTES, _PROBE_FLOPS = 64, 256 * 4 * 16 * 2
_LEAST_READ_BYTES = 1 << 26


def _arithmetic(device: Any) -> hwbench.Arithmetic:
    """What the OpenCL specification allows a device of this profile, and what the device adds."""
    is_full, features = device.profile == "FULL_PROFILE", device.single_fp_config
    ulps, rounds = 3 if is_full else 4, features & cl.device_fp_config.ROUND_TO_NEAREST
    return hwbench.Arithmetic(
        # The kernels compute in float32, whose range bfloat16 shares.
        flushed_subnormals=[] if features & cl.device_fp_config.DENORM else ["float32", "bfloat16"],
        exp_ulps=ulps,
        log_ulps=ulps,
        sqrt_ulps=ulps,
        division_ulps=2.5 if is_full else 3,
        matmul_accumulator="nearest" if rounds else "toward_zero",
        sum_accumulator="nearest" if rounds else "toward_zero",
    )


class OpenClDevice(hwbench.ExternalDevice):
    clock_name = "OpenCL events"

    def __init__(self, index: int) -> None:
        try:
            found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        except cl.Error as error:
            raise hwbench.Unavailable(f"{error}: install an OpenCL driver, such as PoCL") from None
        if not 0 <= index < len(found):
            raise hwbench.Unavailable(f"there is no device {index}: found {len(found)}")
        device = found[index]
        self.index, self.name = index, device.name
        self.details = {"driver": device.driver_version}
        self.cache_bytes = device.global_mem_cache_size
        self.arithmetic = _arithmetic(device)
        self._compute_units: int = device.max_compute_units
        self._context = cl.Context([device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, properties=profiling)
        self._kernels: dict[str, dict[str, Any]] = {}
        self._events: list[Any] = []
        self._ones = self.upload(np.ones(max(self.cache_bytes, _LEAST_READ_BYTES // 4), "f4").data)

    def upload(self, data: memoryview) -> Any:
        return cl.Buffer(self._context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

    def allocate(self, size: int) -> Any:
        # OpenCL has no empty buffers.
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1))

    def download(self, memory: Any) -> bytes:
        data = np.empty(memory.size, np.uint8)
        cl.enqueue_copy(self._queue, data, memory)
        return data.tobytes()

    def synchronize(self) -> None:
        self._queue.finish()

    def busy_us(self) -> float:
        events, self._events = self._events, []
        return sum(event.profile.end - event.profile.start for event in events) / 1000

    def flush_cache(self) -> None:
        self._read(4 * self.cache_bytes)

    def peaks(self) -> hwbench.Peaks:
        """OpenCL tells of neither, so they are measured. A vendor could state `gb_per_s=900`."""
        size, groups = self._ones.size, 64 * self._compute_units
        multiplying = partial(self.launch, "multiply_add", "float32", groups, self._ones)
        flops = hwbench.Probe(multiplying, work=groups * GROUP * _PROBE_FLOPS)
        return hwbench.Peaks(
            gb_per_s=hwbench.Probe(partial(self._read, size), work=size),
            tflop_per_s=dict.fromkeys(("float16", "bfloat16", "float32"), flops),
        )

    def _read(self, size: int) -> None:
        self.launch("read_all", "float32", size // (_LINE_BYTES * GROUP), self._ones)

    def launch(self, name: str, dtype: str, groups: int, *arguments: Any) -> None:
        if dtype not in self._kernels:
            source = files(__package__).joinpath("kernels.cl").read_text("utf-8")
            options = [f"-D{dtype.upper()}", f"-DGROUP={GROUP}"]
            built = cl.Program(self._context, source).build(options).all_kernels()
            self._kernels[dtype] = {kernel.function_name: kernel for kernel in built}
        kernel = self._kernels[dtype][name]
        if groups:
            self._events.append(kernel(self._queue, (groups * GROUP,), (GROUP,), *arguments))
