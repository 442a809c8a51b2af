"""A device may pick any configuration, and its first call runs them all on the caller's tensors."""

import re

import pytest
import torch

import hwbench
from support import bench, evaluate

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.sim

CASE = "matmul[m=2,n=1,k=24,dtype=float32]"


@pytest.fixture(autouse=True)
def _as_in_a_users_file():
    """Older releases of Triton ask for a driver as soon as a kernel is decorated."""
    with bench("cuda", "sim").device.emulate():
        yield


def judged(kernel):
    return evaluate(CASE, kernel, bench("cuda", "sim"))


def tuned(kernel, *blocks, **options):
    return triton.autotune([triton.Config({"BLOCK": n}) for n in blocks], ["k"], **options)(kernel)


@triton.jit
def part(a, b, k, first, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = first + tl.arange(0, BLOCK)
    inside = (at < k) | EVEN
    left = tl.load(a + tl.program_id(0) * k + at, mask=inside, other=0.0)
    return tl.sum(left * tl.load(b + at, mask=inside, other=0.0), 0)


@triton.jit
def whole_row(a, b, c, k, BLOCK: tl.constexpr, EVEN: tl.constexpr = False):
    tl.store(c + tl.program_id(0), part(a, b, k, 0, BLOCK, EVEN))


@triton.jit
def split_row(a, b, c, k, BLOCK: tl.constexpr):
    tl.atomic_add(c + tl.program_id(0), part(a, b, k, tl.program_id(1) * BLOCK, BLOCK, False))


@triton.jit
def partial_sums(a, b, c, k, BLOCK: tl.constexpr):
    at = tl.program_id(0) * 8 + tl.program_id(1)
    tl.store(c + at, part(a, b, k, tl.program_id(1) * BLOCK, BLOCK, False))


def by_blocks(meta):
    return 2, triton.cdiv(meta["k"], meta["BLOCK"])


def product(kernel, grid=(2,), make=torch.zeros):
    def launcher(a, b):
        c = make(2, 1, device=a.device)
        kernel[grid](a, b, c, a.shape[1])
        return c

    return launcher


@pytest.mark.parametrize("blocks", [(16, 32, 64), (32, 16, 64), (32, 64, 16)])
def test_a_wrong_answer_in_any_configuration_fails_and_names_it(blocks):
    result = judged(product(tuned(whole_row, *blocks)))
    assert result.status == "failed"
    assert result.reason.startswith("with whole_row at BLOCK=16: "), result.reason


def test_right_configurations_pass_and_one_launch_is_counted():
    result = judged(product(tuned(whole_row, 32, 64)))
    assert (result.status, result.traffic.launches) == ("passed", 1), result.reason


@triton.jit
def whole_row_or_refusal(a, b, c, k, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK >= 32)
    whole_row(a, b, c, k, BLOCK)


@pytest.mark.parametrize(
    ("blocks", "status"), [((16, 32), "passed"), ((32, 16), "passed"), ((8, 16), "failed")]
)
def test_a_failed_static_assert_is_passed_over_while_another_remains(blocks, status):
    result = judged(product(tuned(whole_row_or_refusal, *blocks)))
    assert result.status == status, result.reason


def test_a_pruned_configuration_is_never_picked():
    def large(configs, arguments, **_):
        return [config for config in configs if config.kwargs["BLOCK"] >= arguments["k"]]

    kernel = tuned(whole_row, 16, 32, prune_configs_by={"early_config_prune": large})
    assert judged(product(kernel)).status == "passed"


@pytest.mark.parametrize(("step", "status"), [("BLOCK", "passed"), ("k", "failed")])
def test_heuristics_see_each_configuration(step, status):
    kernel = triton.heuristics({"EVEN": lambda given: given["k"] % given[step] == 0})(whole_row)
    result = judged(product(tuned(kernel, 32, 64)))
    assert result.status == status, result.reason


def test_atomics_need_reset_to_zero():
    result = judged(product(tuned(split_row, 8, 16), by_blocks))
    assert result.status == "failed"
    assert re.search(
        r"test_autotuning.py:\d+ in program \(0, \d, 0\) changes c\[0, 0\]", result.reason
    )
    assert "name c in reset_to_zero or restore_value" in result.reason
    for remedy in ("reset_to_zero", "restore_value"):
        kernel = tuned(split_row, 8, 16, **{remedy: ["c"]})
        assert judged(product(kernel, by_blocks)).status == "passed"
    assert judged(product(tuned(split_row, 8), by_blocks)).status == "passed"


def test_configurations_that_differ_only_in_warps_are_still_tuned():
    configs = [triton.Config({"BLOCK": 8}, num_warps=count) for count in (2, 4)]
    kernel = triton.autotune(configs, [])(split_row)
    assert "reset_to_zero" in judged(product(kernel, by_blocks)).reason


def test_reset_to_zero_clears_nothing_once_the_choice_is_cached():
    kernel = tuned(split_row, 8, 16, reset_to_zero=["c"])
    assert judged(product(kernel, by_blocks, torch.empty)).status == "failed"


@pytest.mark.parametrize(("hooked", "status"), [((8, 16), "passed"), ((8,), "failed")])
def test_each_configuration_needs_its_own_hook(hooked, status):
    hooks = dict.fromkeys(hooked, lambda arguments: arguments["c"].zero_())
    configs = [triton.Config({"BLOCK": n}, pre_hook=hooks.get(n)) for n in (8, 16)]
    kernel = triton.autotune(configs, [])(split_row)
    assert judged(product(kernel, by_blocks, torch.ones)).status == status


@pytest.mark.parametrize("blocks", [(8, 16), (16, 8)])
@pytest.mark.parametrize(("reset", "status"), [([], "failed"), (["c"], "passed")])
def test_what_another_configurations_trial_run_leaves_behind(blocks, reset, status):
    kernel = tuned(partial_sums, *blocks, reset_to_zero=reset)

    def launcher(a, b):
        sums = a.new_zeros(2, 8)
        kernel[by_blocks](a, b, sums, a.shape[1])
        return sums.sum(1, keepdim=True)

    assert judged(launcher).status == status


def test_a_compiled_kernel_keeps_its_constants_and_what_it_assumed():
    a, b, c = torch.ones(2, 32).cuda(), torch.ones(32).cuda(), torch.zeros(2).cuda()
    with bench("cuda", "sim").device.observe():
        compiled = whole_row.warmup(torch.float32, b, c, 32, 16, grid=(1,))
        assert not c.any()
        compiled[(2, 1, 1)](a, b, c, 32, 32, False)
        assert c.tolist() == [16, 16]
        with pytest.raises(hwbench.KernelFault, match="in which k is divisible by 16"):
            compiled[(2, 1, 1)](a, b, c, 24, 16, False)
        with pytest.raises(NotImplementedError, match="registers of whole_row, which no compiler"):
            _ = compiled.n_regs
