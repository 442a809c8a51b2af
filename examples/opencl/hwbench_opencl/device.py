"""Memory, launches and the clock of one OpenCL device."""

from importlib.resources import files
from typing import Any

import numpy as np
import pyopencl as cl

import hwbench

GROUP = 64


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
        self._context = cl.Context([device])
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        self._queue = cl.CommandQueue(self._context, properties=profiling)
        self._kernels: dict[str, dict[str, Any]] = {}
        self._events: list[Any] = []
        self._filler = self.upload(np.ones(max(self.cache_bytes, 1), np.float32).data)

    def upload(self, data: memoryview) -> Any:
        return cl.Buffer(self._context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)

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
        if groups := self.cache_bytes // (16 * GROUP):
            self.launch("read_all", "float32", groups, self._filler)

    def launch(self, name: str, dtype: str, groups: int, *arguments: Any) -> None:
        if dtype not in self._kernels:
            source = files(__package__).joinpath("kernels.cl").read_text("utf-8")
            options = [f"-D{dtype.upper()}", f"-DGROUP={GROUP}"]
            built = cl.Program(self._context, source).build(options).all_kernels()
            self._kernels[dtype] = {kernel.function_name: kernel for kernel in built}
        kernel = self._kernels[dtype][name]
        if groups:
            self._events.append(kernel(self._queue, (groups * GROUP,), (GROUP,), *arguments))
