"""Mistakes that a chip may hide: each fails in the HIP simulator, and its near twin passes."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from hwbench import KernelFault
from hwbench_rocm.programs import HipProgram
from hwbench_rocm.simulator import host
from hwbench_rocm.simulator.code_objects import compile_for_chip
from hwbench_rocm.simulator.compilers import candidates
from hwbench_rocm.simulator.device import SimulatedRocm
from hwbench_rocm.targets import Target
from support import write
from toolchains import need, need_cross_compiler

SOURCE = Path(__file__).with_name("planted_faults.hip")
NAMES = re.findall(r"each\((\w+)\)", SOURCE.read_text())
LINES = {
    found[1]: rf"planted_faults\.hip:{number}\b"
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    if (found := re.search(r"  // (\w+)$", line))
}
# The sum of y that the twin leaves, from an x of ones, and what is said of the mistake.
EXPECTED = {
    "overlapping_blocks": (
        384,
        "race: thread (0, 0, 0) of block (1, 0, 0) stores element 63 of argument 2 at {overlap}…"
        "thread (63, 0, 0) of block (0, 0, 0) stores another value at {overlap}",
    ),
    "one_value_from_all": (7, "race…element 3 of argument 2 at {everyone}…another value"),
    "neighbour_in_place": (256, "race…stores element 33 of argument 1 at {shifted}…{neighbour}"),
    "global_scratch": (8064, "race…argument 2 at {scratch}…loads it at {mirror}…no __syncthreads"),
    "total": (
        4,
        "race…block (1, 0, 0) loads element 0 of argument 2 at {lost}…stores it",
    ),
    "zeroed_by_one_block": (256, "race…updates element 0 of argument 2 at {counting}…{zeroing}"),
    "lock": (8, "race…block (1, 0, 0) loads element 0 of argument 2 at {guarded}"),
    "split_k_fence": (640, "race…block (3, 0, 0) loads…at {gather}…at {part}…__threadfence()"),
    "split_k_acquire": (640, "race…block (3, 0, 0) loads…at {gather}…after the flag's atomic too"),
    "acquire_scope": (5, "race…element 0 of argument 1 at {stale}…may get an old value"),
    "split_k_order": (640, "race…block (2, 0, 0) stores…at {part}…block (3, 0, 0)…{gather}"),
    "grid_barrier": (384, "waits for ever at {waiting}"),
    "relay": (5, "race…element 0 of argument 1 at {news}…{heard}"),
    "waves_in_turn": (35, "race…element 0 of argument 2 at {turn}…no __syncthreads"),
    "lds_flag": (256, "race…stores 4-byte element 1 of found in LDS at {flagged}…another value"),
    "undefined_value": (
        256,
        "uninitialised LDS: thread (32, 0, 0) of block (0, 0, 0) loads 4-byte element 40 of tile "
        "in LDS at {maximum}…reaches element 32 of argument 2, stored at {result}",
    ),
    "undefined_address": (
        256,
        "uninitialised…thread (63, 0, 0)…element 63 of rows in LDS at {row}…address at {lookup}",
    ),
    "local_index": (256, "bounds at {index}…thread (32, 0, 0) of block (0, 0, 0): "),
    "local_pointer": (1280, "loads out of bounds at {pointer}…local"),
    "far_from_a_local": (512, "out of bounds at {element}…outside the local array"),
    "constant_offset": (256, "out of bounds at {dropped}…outside the local array"),
    "next_constant": (2304, "loads out of bounds at {table}…element 4 of low, which has 16 bytes"),
    "previous_variable": (3, "stores out of bounds at {tally}…element -1 of totals"),
    "next_lds_array": (512, "bounds at {next}…thread (32, 0, 0)…element 32 of an array of type"),
    "lds_pointer": (512, "bounds at {onwards}…thread (63, 0, 0)…element 64 of middle in LDS"),
    "wrapped_offset": (256, "bounds at {wrapped}…offset -4294967296 from argument 1"),
    "next_tensor": (
        256,
        "loads out of bounds at {beyond}…thread (32, 0, 0) of block (0, 0, 0): "
        "offset 288 from argument 1, whose offsets run from 0 to 255",
    ),
}


@pytest.fixture(scope="module", params=["clang", "g++"])
def launcher(request):
    """The two watch memory in different ways."""
    named = (compiler for compiler in candidates("g++") if compiler.name.startswith(request.param))
    need(compiler := next(named, None), request.param)
    found, device = host.Host(compiler), SimulatedRocm(Target("gfx1201"))

    def launch(path, blocks, threads, *arguments):
        with device.observe():
            device.load_source(path, "kernel")([blocks], [threads], arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "host", lambda: found)
        yield launch


def planted(launcher, name, wrong, blocks=4):
    x, y = torch.zeros(2, 64 * blocks)
    flags, choice = torch.zeros(8, dtype=torch.int32), map(np.int32, (NAMES.index(name), wrong))
    launcher(SOURCE, blocks, 64, x.fill_(1), y, flags, *choice)
    return y


@pytest.mark.parametrize("name", NAMES)
def test_the_mistake_is_named_and_its_twin_passes(launcher, name):
    total, said = EXPECTED[name]
    pattern = said.replace("(", r"\(").replace(")", r"\)").replace("…", ".*").format_map(LINES)
    with pytest.raises(KernelFault, match=pattern):
        planted(launcher, name, wrong=True)
    assert planted(launcher, name, wrong=False).sum() == total


@pytest.mark.parametrize("launcher", ["clang"], indirect=True)
def test_clang_names_the_element_of_a_local_array(launcher):
    with pytest.raises(KernelFault, match=r"element 4 of an array of type 'float ?\[4\]'"):
        planted(launcher, "local_index", wrong=True)
    with pytest.raises(KernelFault, match="4-byte element 4 of the local four, which has 16 bytes"):
        planted(launcher, "local_pointer", wrong=True)


@pytest.mark.parametrize("launcher", ["clang"], indirect=True)
def test_a_launch_is_in_the_current_stream(launcher):
    device, (x, y) = SimulatedRocm(Target("gfx1201")), torch.ones(2, 64)
    arguments = x, y, torch.zeros(8).int(), np.int32(NAMES.index("next_tensor")), np.int32(0)

    def launch(joins):
        with device.observe():
            caller, side = torch.cuda.current_stream(), torch.cuda.Stream()
            side.wait_stream(caller)
            with torch.cuda.stream(side):
                device.load_source(SOURCE, "kernel")([1], [64], arguments)
            if joins:
                caller.wait_stream(side)
            return y.sum()

    with pytest.raises(KernelFault, match=r"race between streams.*kernel stores it on side stream"):
        launch(joins=False)
    assert launch(joins=True) == 64


def test_many_blocks_hand_over_and_wait(launcher):
    assert planted(launcher, "split_k_fence", False, blocks=130)[0] == 130 * 131 / 2
    assert planted(launcher, "grid_barrier", False, blocks=70)[::64].tolist() == [*range(1, 70), 0]


def test_overlapping_tensors_share_their_memory_and_keep_their_own_bounds(launcher):
    memory, flags = torch.arange(512.0), torch.zeros(8, dtype=torch.int32)
    x, y = memory[:256], memory[128:384]
    with pytest.raises(KernelFault, match="has a race"):
        launcher(SOURCE, 4, 64, x, y, flags, np.int32(NAMES.index("next_tensor")), np.int32(0))
    with pytest.raises(KernelFault, match="offset 288 from argument 1"):
        launcher(SOURCE, 1, 64, x, y, flags, np.int32(NAMES.index("next_tensor")), np.int32(1))
    launcher(SOURCE, 2, 64, x, y, flags, np.int32(NAMES.index("next_tensor")), np.int32(0))
    assert memory.tolist() == [*range(128), *range(128), *range(256, 512)]


def test_a_tensor_of_gigabytes_costs_only_what_is_reached(launcher):
    memory, flags = torch.empty(1 << 29), torch.zeros(8, dtype=torch.int32)
    far = memory.as_strided((2, 256), (len(memory) - 256, 1)).fill_(2)
    launcher(SOURCE, 4, 64, far, far, flags, np.int32(NAMES.index("undefined_value")), np.int32(0))
    assert far.tolist() == [[1] * 256, [2] * 256]


def test_a_volatile_flag_needs_its_fences(launcher, tmp_path):
    source = """
        __global__ void kernel(float* y, volatile int* ready, int releases, int receiver) {
          if (blockIdx.x == 1) {
            y[0] = 3;
            if (releases) __threadfence();
            *ready = 1;
          } else {
            while (!*ready) {}
            if (receiver == 1) __threadfence();
            if (receiver == 2) y[1] = *(volatile float*)y;
            else y[1] = y[0];
          }
        }
    """
    path = write(tmp_path / "k.hip", source)

    def handed_over(*choices):
        launcher(path, 2, 1, y := torch.zeros(2), torch.zeros(1).int(), *map(np.int32, choices))
        return y.tolist()

    with pytest.raises(KernelFault, match=r"has a race: .* at k\.hip:6, .* at k\.hip:8"):
        handed_over(0, 1)
    with pytest.raises(KernelFault, match=r"has a race: .* at k\.hip:11, .* old value"):
        handed_over(1, 0)
    # A volatile load goes past the cache.
    assert handed_over(1, 1) == handed_over(1, 2) == [3, 3]


def test_the_chips_compiler_takes_the_same_atomics_and_fences(compiler_checks):
    need_cross_compiler()
    assert compile_for_chip(HipProgram(SOURCE, "kernel"), Target("gfx942"))["registers"] > 0
