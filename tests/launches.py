"""The launches that a portable kernel would make on a chip. Nothing is run or allocated."""

import inspect
import json
from itertools import chain
from unittest.mock import patch

import torch
from triton import JITFunction

import hwbench
from hwbench.core.dtypes import torch_dtype
from hwbench.core.lists import substituted
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench.verify.problem import Problem
from hwbench.verify.tensors import as_tuple
from hwbench_portable.compiler.description import describe


def chip_of(backend, target=None):
    found = registry().backend(backend)
    return found.simulate(target or found.targets[0]).chip


def launches(chip, case):
    """Their descriptions, forward and backward. Raises NotImplementedError if it declines."""
    device, described = hwbench.Device(), []
    device.name, device.limits, device.torch_device = chip.name, chip.limits, "meta"

    def record(kernel, *args, grid, warmup, **kwargs):
        signature = inspect.signature(kernel.fn)
        options = {name: kwargs.pop(name) for name in kwargs.keys() - signature.parameters.keys()}
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        described.append(describe(kernel, bound.arguments, options))

    problem = Problem(registry().op(case.op), case, 0, device)
    tensors = {name: _shaped(problem, name) for name in problem.inputs}
    arguments = substituted(problem.arguments, tensors)
    kernels = registry().kernels(registry().backend("npu"))
    function = next(k for k in kernels if (k.op, k.name) == (case.op, "triton")).load(device)
    with patch.object(JITFunction, "run", record), torch.enable_grad():
        outputs = as_tuple(function(**arguments))
        if problem.differentiated:
            incoming = [tensors[f"grad_{name}"] for name in problem.outputs]
            torch.autograd.grad(outputs, [tensors[n] for n in problem.differentiated], incoming)
    return described


def distinct_launches(chip, op, *suites):
    """Each launch of the suites once, with the first case that makes it; and the declined cases."""
    found, declined = {}, {}
    for case in chain(*(suite_cases(registry().op(op), suite) for suite in suites)):
        try:
            for launch in launches(chip, case):
                found.setdefault(json.dumps(launch), (case.id, launch))
        except NotImplementedError as reason:
            declined[case.id] = str(reason)
    return list(found.values()), declined


def _shaped(problem, name):
    spec, place = problem.inputs[name], problem.placement(name)
    memory = torch.empty(place.length, dtype=torch_dtype(spec.dtype), device="meta")
    tensor = memory.as_strided(spec.shape, place.strides, place.offset)
    return tensor.requires_grad_(name in problem.differentiated)
