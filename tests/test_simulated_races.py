"""Each race beside a near twin that has none, and kernels whose programs wait for each other."""

import random
import threading
import time
from contextlib import suppress
from itertools import combinations

import pytest
import torch

import hwbench
from simulating import VENDORS, fault_of, line_of, simulated
from support import bench, evaluate

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim


def integers(count=1):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def overlapping_kernel(y, step, SAME: tl.constexpr):
    at = tl.program_id(0) * step + tl.arange(0, 4)
    tl.store(y + at, at if SAME else tl.program_id(0))


@pytest.mark.parametrize("backend", VENDORS)
def test_two_stores_race_unless_their_values_are_the_same(backend):
    y, line = torch.zeros(3, 4), line_of(overlapping_kernel, "tl.store")
    assert fault_of(lambda: overlapping_kernel[(3,)](y, 3, False), backend) == (
        f"overlapping_kernel has a race on y[0, 3]: program (0, 0, 0) stores it at {line}, "
        f"and program (1, 0, 0) stores it at {line}. The values differ, and either may come last"
    )
    with simulated(backend):
        overlapping_kernel[(3,)](y, 4, False)
        overlapping_kernel[(3,)](y, 3, True)
    assert y.flatten().tolist()[:10] == list(range(10))


@triton.jit
def neighbour_kernel(x, y, shift, ONE_BY_ONE: tl.constexpr):
    own = tl.program_id(0)
    for _ in range(own * ONE_BY_ONE):
        pass
    tl.store(y + own, tl.load(x + (own + shift) % 4) + 1)


@pytest.mark.parametrize("one_by_one", [0, 1])
@pytest.mark.parametrize("shift", [1, 3])
def test_reading_what_another_program_writes_races_in_either_order(shift, one_by_one):
    x = torch.arange(4.0) * 10
    found = fault_of(lambda: neighbour_kernel[(4,)](x, x[:], shift, one_by_one))
    assert "has a race on" in found and "loads it" in found and "stores it" in found
    with simulated():
        neighbour_kernel[(4,)](x, x, 0, one_by_one)
        neighbour_kernel[(4,)](x, torch.zeros(4), shift, one_by_one)


def test_a_race_is_found_though_the_log_had_no_room_for_the_reads(monkeypatch):
    monkeypatch.setattr("hwbench_portable.simulator.engine.batch._MOST_LOGGED_BYTES", 0)
    x = torch.arange(4.0)
    with simulated():
        neighbour_kernel[(4,)](x, x, 0, 0)
    assert x.tolist() == [1, 2, 3, 4]
    assert "has a race" in fault_of(lambda: neighbour_kernel[(4,)](x, x, 1, 0))


@triton.jit
def split_k_kernel(a, b, c, locks, HOW: tl.constexpr):
    rows, part = tl.arange(0, 16), tl.program_id(0)
    ks, at = part * 16 + rows, rows[:, None] * 16 + rows[None, :]
    left, right = a + rows[:, None] * 64 + ks[None, :], b + ks[:, None] * 16 + rows[None, :]
    total = tl.dot(tl.load(left), tl.load(right), input_precision="ieee")
    if HOW == "clears" and part == 0:
        tl.store(c + at, 0.0)
    if HOW == "atomic" or HOW == "clears":
        tl.atomic_add(c + at, total)
    elif HOW == "block scope":
        tl.atomic_add(c + at, total, scope="cta")
    else:
        lock = locks + (part if HOW == "own lock" else 0)
        if HOW != "plain":
            while tl.atomic_cas(lock, 0, 1, sem="relaxed" if HOW == "relaxed" else "acquire") == 1:
                pass
        if HOW == "unlocks early":
            tl.atomic_xchg(lock, 0)
        tl.store(c + at, tl.load(c + at) + total)
        if HOW != "plain" and HOW != "never unlocks" and HOW != "unlocks early":
            tl.atomic_xchg(lock, 0, sem="release")


def split_k(how, backend="cuda"):
    def kernel(a, b, c):
        split_k_kernel[(4,)](a, b, c.zero_(), integers(4).to(a.device), how)

    return evaluate("matmul[m=16,n=16,k=64,dtype=float32]", kernel, bench(backend, "sim", None))


@pytest.mark.parametrize("backend", VENDORS)
def test_split_k_needs_an_atomic_or_a_lock(backend):
    result, line = split_k("plain", backend), line_of(split_k_kernel, "+ total")
    assert result.status == "failed"
    assert result.reason == (
        f"split_k_kernel has a race on c[0, 0]: program (0, 0, 0) stores it at {line}, and program "
        f"(1, 0, 0) stores it at {line}. Each loads it and stores it back, which needs an atomic "
        "or a lock"
    )
    assert [split_k(how, backend).status for how in ("atomic", "lock")] == ["passed"] * 2


@pytest.mark.parametrize("how", ["clears", "block scope", "own lock", "relaxed", "unlocks early"])
def test_atomics_and_locks_that_do_not_protect(how):
    assert "has a race on c[0, 0]" in split_k(how).reason


def test_a_lock_that_is_never_released_fails_and_does_not_hang():
    before = threading.active_count()
    line = line_of(split_k_kernel, "while")
    assert f"at {line} never ends: program (1, 0, 0) waits" in split_k("never unlocks").reason
    for _ in range(500):
        if threading.active_count() > before:
            time.sleep(0.01)
    assert threading.active_count() <= before


@triton.jit
def last_one_sums_kernel(parts, counter, out, HOW: tl.constexpr):
    own = tl.program_id(0)
    tl.store(parts + own, own + 1.0)
    if HOW == "by id":
        tl.atomic_add(counter, 1)
        is_last = own == 7
    else:
        arrived = tl.atomic_add(counter, 1, sem="relaxed" if HOW == "relaxed" else "acq_rel")
        is_last = arrived == (6 if HOW == "too soon" else 7)
    if is_last:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 8))))
        if HOW == "right":
            tl.store(counter, 0)


def test_the_program_that_a_counter_shows_to_be_last_may_read_the_others_parts():
    out, counter = torch.zeros(1), integers()
    with simulated(out=out):
        last_one_sums_kernel[(8,)](torch.empty(8), counter, out, "right")
    assert (out.item(), counter.item()) == (36, 0)
    for how in ("by id", "relaxed", "too soon"):
        found = fault_of(lambda: last_one_sums_kernel[(8,)](torch.empty(8), integers(), out, how))  # noqa: B023
        assert "has a race on parts[" in found


@triton.jit
def meet(counter, count):
    tl.atomic_add(counter, 1)
    while tl.atomic_add(counter, 0) < count:
        pass


@triton.jit
def rotate_kernel(x, counter, BOTH_BARRIERS: tl.constexpr):
    own, programs = tl.program_id(0), tl.num_programs(0)
    for step in range(2):
        value = tl.load(x + (own + 1) % programs)
        meet(counter + 2 * step, programs)
        tl.store(x + own, value)
        if BOTH_BARRIERS:
            meet(counter + 2 * step + 1, programs)


def test_a_barrier_across_the_grid():
    x = torch.arange(6.0)
    with simulated():
        rotate_kernel[(6,)](x, integers(4), True)
    assert x.tolist() == [2, 3, 4, 5, 0, 1]
    assert "has a race on x[" in fault_of(lambda: rotate_kernel[(6,)](x, integers(4), False))


@triton.jit
def chain_kernel(x, flags, HOW: tl.constexpr):
    own = tl.program_id(0)
    total = 1.0
    if own < tl.num_programs(0) - 1:
        while tl.load(flags + own + 1, volatile=HOW != "plain load") == 0:
            pass
        total += tl.load(x + own + 1)
    tl.store(x + own, total)
    if HOW == "plain store":
        tl.store(flags + own, 1)
    else:
        tl.atomic_xchg(flags + own, 1)


def test_a_program_may_wait_for_a_later_one():
    x = torch.zeros(4)
    with simulated():
        chain_kernel[(4,)](x, integers(4), "right")
    assert x.tolist() == [4, 3, 2, 1]
    for how in ("plain load", "plain store"):
        found = fault_of(lambda: chain_kernel[(2,)](torch.zeros(2), integers(2), how))  # noqa: B023
        assert "has a race" in found


@triton.jit
def shared_scratch_kernel(scratch, y, WRITERS: tl.constexpr):
    if tl.program_id(0) < WRITERS:
        tl.store(scratch, 7.0)
    tl.store(y + tl.program_id(0), tl.load(scratch))


def test_a_value_that_all_store_may_be_read_only_by_those_that_stored_it():
    y = torch.zeros(3)
    with simulated():
        shared_scratch_kernel[(3,)](torch.zeros(1), y, 3)
    assert y.tolist() == [7] * 3
    found = fault_of(lambda: shared_scratch_kernel[(3,)](torch.zeros(1), y, 2))
    assert "program (2, 0, 0) loads it" in found


@triton.jit
def widths_kernel(words, byte):
    if tl.program_id(1) == 0:
        tl.store(words, 0x01010101)
    else:
        tl.store(words.to(tl.pointer_type(tl.int8)) + byte, 2)


def test_stores_of_different_widths_race_where_they_overlap():
    assert "program (0, 1, 0)" in fault_of(lambda: widths_kernel[(1, 2)](integers(2), 3))
    with simulated():
        widths_kernel[(1, 2)](integers(2), 4)


@triton.jit
def compact_kernel(x, count, kept):
    values = tl.load(x + tl.program_id(0) * 8 + tl.arange(0, 8))
    places = tl.atomic_add(count + tl.zeros((8,), tl.int32), 1, mask=values % 3 == 0)
    tl.store(kept + places, values, mask=values % 3 == 0)


def test_lanes_that_meet_in_an_atomic_each_get_their_own_ticket():
    count, kept = integers(), integers(11)
    with simulated(kept=kept):
        compact_kernel[(4,)](torch.arange(32, dtype=torch.int32), count, kept)
    assert (count.item(), sorted(kept.tolist())) == (11, list(range(0, 32, 3)))


@triton.jit
def persistent_kernel(counter, y, tiles, step):
    tile = tl.atomic_add(counter, 1)
    while tile < tiles:
        tl.store(y + tile * step + tl.arange(0, 4), tile)
        tile = tl.atomic_add(counter, 1)


def test_programs_that_draw_tiles_from_a_counter_share_them_out():
    y = integers(28)
    with simulated():
        persistent_kernel[(3,)](integers(), y, 7, 4)
    assert y.tolist() == [at // 4 for at in range(28)]
    assert "has a race on y[" in fault_of(lambda: persistent_kernel[(3,)](integers(), y, 7, 3))


@triton.jit
def scatter_kernel(values, places, y):
    at = tl.arange(0, 4)
    tl.store(y + tl.load(places + at), tl.load(values + at))


def test_two_lanes_of_one_store_race_unless_their_values_are_the_same():
    places, y = torch.tensor([2, 1, 2, 0]), torch.zeros(3)
    found = fault_of(lambda: scatter_kernel[(1,)](torch.arange(4.0), places, y))
    assert "has a race on y[2]: two lanes of program (0, 0, 0)" in found
    with simulated():
        scatter_kernel[(1,)](places.float(), places, y)
    assert y.tolist() == [0, 1, 2]


@triton.jit
def scripted_kernel(scripts, x, seen, IN_STEP: tl.constexpr):
    """Each step is a load (0), a store (1) or an atomic add (2), with an element and a value."""
    own = tl.program_id(0)
    for _ in range(0 if IN_STEP else own):
        pass
    for step in range(own * 3, own * 3 + 3):
        row = scripts + 3 * step
        action, element, value = tl.load(row), x + tl.load(row + 1), tl.load(row + 2)
        tl.store(seen + step, tl.load(element, action == 0, 0))
        tl.store(element, value, action == 1)
        tl.atomic_add(element, value + 1, action == 2)


def outcomes(scripts):
    """Of every order in which two programs of three steps each can run."""
    found = set()
    for turns_of_second in combinations(range(6), 3):
        x, steps, seen = [0, 0], list(map(iter, scripts)), ([], [])
        for own in (turn in turns_of_second for turn in range(6)):
            action, element, value = next(steps[own])
            seen[own].append(x[element] * (action == 0))
            x[element] = (x[element], value, x[element] + value + 1)[action]
        found.add((*x, *seen[0], *seen[1]))
    return found


def test_no_kernel_passes_whose_outcome_depends_on_the_order():
    draw, passes = random.Random(0), 0
    for number in range(150):
        actions = draw.choice([(0, 1), (0, 1, 1), (0, 0, 0, 1, 2), (1, 2), (2, 2, 2, 0)])
        steps = [(draw.choice(actions), draw.randrange(2), draw.random() < 0.3) for _ in range(6)]
        x, seen = integers(2), integers(6)
        with suppress(hwbench.KernelFault):
            with simulated():
                scripted_kernel[(2,)](torch.tensor(steps), x, seen, number % 2)
            passes += 1
            assert outcomes([steps[:3], steps[3:]]) == {(*x.tolist(), *seen.tolist())}, steps
    assert passes > 15
