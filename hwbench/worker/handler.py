"""Answers each kind of request."""

from typing import Any

from hwbench.capture.replay import Replay
from hwbench.plugins.opening import count_devices
from hwbench.worker import requests
from hwbench.worker.bench import Bench
from hwbench.worker.captures import capture, load_replay, run_replay
from hwbench.worker.loading import ops_implemented


class Handler:
    _bench: Bench

    def __init__(self) -> None:
        self._replays: list[Replay] = []

    def answer(self, request: requests.Request[Any]) -> object:
        if isinstance(request, requests.Open):
            self._bench = Bench(request.settings, request.backend, request.index)
            return self._bench.environment()
        bench = self._bench
        bench.define(request.ops)
        match request:
            case requests.Prepare(step, kernels, timed):
                bench.prepare(step.case, kernels, timed)
            case requests.Evaluate(step, kernels, timed):
                return bench.evaluate_together(step.case, kernels, timed, step.tolerance)
            case requests.Rehearse(step):
                bench.rehearse(step.case)
            case requests.Shrink(step, kernel, seconds):
                return bench.shrink(step.case, kernel, seconds, step.tolerance)
            case requests.FindOps(kernel, candidates, chosen):
                function = bench.user_kernel(kernel).function
                return ops_implemented(kernel, function, list(map(bench.op, candidates)), chosen)
            case requests.Relocate(moved, root):
                bench.moved, bench.files.root = moved, root
            case requests.MeasureRoom():
                return bench.room()
            case requests.CheckHealth():
                return bench.healthy()
            case requests.CountDevices():
                return count_devices(bench.backend, bench.device)
            case requests.Capture(step, result, folder):
                capture(bench, step, result, folder)
            case requests.LoadReplay(manifest, kernel):
                self._replays.append(load_replay(bench, manifest, kernel))
            case requests.RunReplay(kernel):
                return run_replay(bench, self._replays.pop(), kernel)
            case _:
                raise TypeError(f"no such request: {request!r}")
        return None
