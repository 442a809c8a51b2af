"""Kinds of bug that kernels have shipped with. The default run must fail each, in every op."""

import itertools
from functools import cache

import pytest
import torch

import hwbench
from hwbench.core.hard_cases import long_cases
from hwbench.core.lists import flattened, whole_name
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from hwbench.verify import causes, streams
from hwbench.verify.problem import Problem
from hwbench.verify.trial import Trial
from hwbench_references._arithmetic import with_backward
from support import bench, case_of, evaluate, rms_norm

OPS = registry().ops
DIFFERENTIABLE = [name for name, op in OPS.items() if op.differentiable]


@cache
def edges(op):
    return suite_cases(OPS[op], "edge")


def cases_with(op, **wanted):
    found = [case for case in edges(op) if wanted.items() <= case.parameters.items()]
    assert found, wanted
    return found


def right(op):
    return bench().function(op, "torch")


# For each sample, its op, the mutant that has its bug, and the default cases that are meant for it.
SAMPLES = [
    ("rms_norm", "rescaled_by_the_rows_maximum", {"special": "holes"}),
    ("cross_entropy", "all_ignored_taken_for_none_ignored", {"special": "lowest"}),
    ("swiglu", "grid_of_at_least_one_row", {"rows": 0}),
    ("rms_norm", "grid_cut_at_65535_rows", {"rows": 70001, "grad": False}),
    ("attention", "columns_past_128_never_computed", {"head_dim": 129}),
    ("swiglu", "exponential_overflows_backwards", {"values": "large", "grad": True}),
    ("softmax", "expanded_gradient_read_as_dense", {"incoming": "expanded"}),
    (
        "cross_entropy",
        "gradient_stored_before_the_loss_scale",
        {"incoming": "scaled", "special": "spread"},
    ),
    (
        "attention",
        "output_stored_before_the_division",
        {"special": "huge", "dtype": "float16", "grad": False},
    ),
    ("matmul", "bfloat16_through_float16", {"special": "huge", "dtype": "bfloat16", "grad": False}),
    (
        "attention",
        "backward_rounds_the_scaled_keys",
        {"values": "peaked", "dtype": "bfloat16", "grad": True, "head_dim": 128},
    ),
    ("swiglu", "sigmoids_argument_clamped", {"values": "large", "dtype": "float32", "rows": 8}),
    ("rms_norm", "calls_share_a_workspace", {"history": "interleaved"}),
    ("rope", "table_cached_without_theta", {"history": "varied"}),
]


@pytest.mark.parametrize(("op", "mutant", "wanted"), SAMPLES, ids=[row[1] for row in SAMPLES])
def test_a_sample_fails_its_default_case_on_any_seed(op, mutant, wanted):
    kernel = next(kernel for kernel in OPS[op].mutants if kernel.__name__ == mutant)
    case = cases_with(op, **wanted)[0]
    for seed in (0, 1, 2):
        assert evaluate(case.id, kernel, bench(seed=seed)).status == "failed", seed


@cache
def special_inputs(op):
    """What a kernel is given in the default cases that have special values."""
    cases = (case for case in edges(op) if case["special"] != "none")
    return [(case, Problem(OPS[op], case, 0, bench().device).values(0)) for case in cases]


def some_case_gives(op, name, condition, grad):
    return any(
        # A paged cache's unused slots hold NaN.
        condition(tensor.masked_fill(tensor.isnan(), 0))
        for case, values in special_inputs(op)
        for item, tensor in values.items()
        if whole_name(item) == name and case.parameters.get("grad", False) == grad
    )


@pytest.mark.parametrize("op", OPS)
def test_every_input_gets_degenerate_and_extreme_values_in_both_passes(op):
    conditions = {
        "holed": [lambda x: (x == 0).any() and x.any()],
        "moderate": [lambda x: not x.any(), lambda x: not x.any(-1).all()],
        "real": [
            lambda x: x.half().isinf().any() and x.isfinite().all(),
            lambda x: 0 < x.abs().max() < torch.finfo(torch.float16).tiny,
        ],
        "logits": [lambda x: x.isneginf().all(-1).any()],
        "indices": [lambda x: len(x) > 1 and len(x.unique()) == 1],
    }
    ladder = ["holed", "moderate", "real", "logits"]
    for name, domain in OPS[op].domains.items():
        kinds = ladder[: ladder.index(domain) + 1] if domain in ladder else [domain]
        for kind in kinds:
            for at, condition in enumerate(conditions.get(kind, ())):
                for grad in {False, OPS[op].differentiable}:
                    assert some_case_gives(op, name, condition, grad), (name, kind, at, grad)


@pytest.mark.parametrize(
    ("answer", "status"), [(torch.nan, "passed"), (0, "passed"), (1, "failed")]
)
def test_nan_and_zero_alone_are_right_where_the_op_is_undefined(answer, status):
    (case,) = cases_with("cross_entropy", special="lowest", grad=False)
    result = evaluate(case.id, lambda logits, targets: torch.tensor(float(answer)))
    assert result.status == status


def test_special_values_that_no_input_takes_are_refused():
    with pytest.raises(hwbench.UsageError, match="special=huge applies to no input"):
        case_of("cross_entropy[special=huge,only=targets]")


def test_rows_beside_an_undefined_one_are_still_judged():
    (case,) = cases_with("softmax", special="masked_rows", grad=False)
    assert evaluate(case.id, lambda x: x.softmax(-1).nan_to_num()).status == "passed"
    assert evaluate(case.id, lambda x: torch.zeros_like(x)).status == "failed"


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.emptiable])
def test_raising_on_an_empty_tensor_is_a_crash(op):
    def kernel(**arguments):
        for tensor in filter(torch.is_tensor, flattened(arguments).values()):
            tensor.max()
        return right(op)(**arguments)

    for size in OPS[op].emptiable:
        assert evaluate(cases_with(op, **{size: 0})[0].id, kernel).status == "crashed"


def test_passing_on_empty_tensors_alone_is_no_success():
    def kernel(x):
        if x.numel():
            raise NotImplementedError("needs another chip")
        return x

    few = ["softmax[rows=0,cols=4]", "softmax[rows=1,cols=4]"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hwbench.plan.selection.suite_cases", lambda *_: list(map(case_of, few)))
        with pytest.raises(AssertionError, match="kernel took only empty tensors"):
            hwbench.check("softmax", kernel, backend="cpu")
    assert hwbench.check("softmax", kernel, backend="cpu", case=few[0]).exit_status == 0


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("sum_lstm", "batch dim"),
        *((op, "rows cols") for op in ("rms_norm", "softmax", "swiglu", "clip_grad_norm", "adamw")),
        *((op, "rows vocab") for op in ("cross_entropy", "argmax", "sample")),
        ("matmul", "m n k"),
        ("embedding", "vocab dim tokens"),
        ("rope", "batch seq heads"),
        ("attention", "batch"),
        ("add_rms_norm", "rows cols"),
        ("append_kv", "tokens"),
        ("paged_attention", "batch"),
        *((op, "rows k") for op in ("dequantize", "quantize_q8_1", "quant_matvec")),
    ],
)
def test_each_axis_passes_the_limit_of_a_grid(op, sizes):
    for size in sizes.split():
        assert max(case[size] for case in edges(op)) > 2**16, size


@pytest.mark.sim
def test_a_simulated_long_case_has_its_grid_checked(monkeypatch):
    from test_simulator import users_softmax

    case = next(case for case in long_cases(OPS["softmax"]) if case["rows"] > 2**16)
    assert "grid limit" in evaluate(case.id, users_softmax(), bench("npu", "sim")).reason
    assert evaluate(case.id, users_softmax(), bench("cuda", "sim")).status == "passed"
    monkeypatch.setattr("hwbench.verify.trial._STEPS_OF_A_LONG_CASE", 10)
    assert evaluate(case.id, users_softmax(), bench("cuda", "sim")).status == "skipped"


def with_own_backward(op, change_gradient=lambda dy: dy, workspace=None):
    """A kernel whose backward pass works from saved inputs, which may lie in a `workspace`."""

    def kernel(**arguments):
        saved = {} if workspace is None else workspace
        names = [n for n, x in arguments.items() if torch.is_tensor(x) and x.requires_grad]
        saved.update(arguments, **{n: arguments[n].detach().requires_grad_() for n in names})

        def backward(dy):
            with torch.enable_grad():
                y = right(op)(**saved)
            return torch.autograd.grad(y, [saved[name] for name in names], change_gradient(dy))

        return with_backward(right(op)(**arguments), backward, *(arguments[n] for n in names))

    return kernel


@pytest.mark.parametrize("op", DIFFERENTIABLE)
def test_hard_incoming_gradients(op):
    def as_dense(dy):
        return dy.as_strided(dy.shape, torch.empty(dy.shape).stride())

    scaled = cases_with(op, incoming="scaled", dtype="bfloat16")[0].id
    assert evaluate(scaled, with_own_backward(op)).status == "passed"
    assert evaluate(scaled, with_own_backward(op, lambda dy: dy.half())).status == "failed"
    holes = cases_with(op, special="holes", only=f"grad_{OPS[op].output_names[0]}")[0].id
    assert evaluate(holes, with_own_backward(op, lambda dy: dy * (dy / dy))).status == "failed"
    if op != "cross_entropy":
        expanded = cases_with(op, incoming="expanded")[0].id
        assert evaluate(expanded, with_own_backward(op, as_dense)).status == "failed"


# rope's backward pass needs no input, so it has nothing to keep.
@pytest.mark.parametrize("op", [op for op in DIFFERENTIABLE if op != "rope"])
def test_a_workspace_that_two_forward_passes_share(op):
    case = cases_with(op, history="interleaved")[0]
    result = evaluate(case.id, with_own_backward(op, workspace={}))
    assert (result.status, result.diagnosis.cause) == ("failed", causes.SHARED_STATE)


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("sum_lstm", "alpha"),
        ("sum_lstm", "eps_state"),
        ("rms_norm", "eps"),
        ("rope", "theta"),
        ("attention", "causal"),
        ("clip_grad_norm", "max_norm"),
        ("adamw", "step"),
        ("adamw", "beta2"),
        ("sample", "top_k"),
        ("swin_stage", "shift"),
    ],
)
def test_something_kept_under_a_key_that_lacks_a_parameter(op, name):
    kept = {}

    def kernel(**arguments):
        others = flattened({n: value for n, value in arguments.items() if n != name}).values()
        key = str([(x.shape, x.dtype) if torch.is_tensor(x) else x for x in others])
        if key not in kept:
            kept.clear()
        return right(op)(**{**arguments, name: kept.setdefault(key, arguments[name])})

    results = (evaluate(case.id, kernel) for case in cases_with(op, history="varied"))
    assert any(result.status == "failed" for result in results)


def test_an_op_that_is_float32_by_default_also_gets_huge_bfloat16():
    def through_float16(logits):
        return right("argmax")(logits=logits.half() if logits.itemsize == 2 else logits)

    cases = cases_with("argmax", special="huge", dtype="bfloat16")
    assert "failed" in {evaluate(case.id, through_float16).status for case in cases}
    assert {evaluate(case.id, "torch").status for case in cases} == {"passed"}


def test_a_count_of_rows_that_two_forward_passes_share():
    shared = {}

    def cross_entropy(logits, targets):
        count = shared["count"] = (targets != -100).sum()
        loss = right("cross_entropy")(logits=logits, targets=targets)
        loss.register_hook(lambda gradient: gradient * (count / shared["count"]))
        return loss

    cases = cases_with("cross_entropy", history="interleaved")
    assert "failed" in {evaluate(case.id, cross_entropy).status for case in cases}


class Queueing(hwbench.TorchDevice):
    """Its side stream runs only when the host waits for the whole device."""

    def __init__(self):
        self.module, self.side_stream = None, []

    def synchronize(self):
        while self.side_stream:
            self.side_stream.pop(0)()


@pytest.mark.parametrize("op", OPS)
def test_work_on_a_stream_that_is_never_joined(op):
    device = Queueing()
    problem = Problem(OPS[op], edges(op)[1], 0, device)
    fresh = {n: spec for n, spec in problem.outputs.items() if n not in problem.inputs}

    def unjoined(**arguments):
        # Not empty: the host's allocator may hand out the memory that held the last answer.
        made = [torch.full(s.shape, 77, dtype=getattr(torch, s.dtype)) for s in fresh.values()]

        def work():
            found = right(op)(**arguments)
            for tensor, value in zip(made, found if len(made) > 1 else [found], strict=False):
                tensor.copy_(value)

        device.side_stream.append(work)
        return made

    def joined(**arguments):
        made = unjoined(**arguments)
        device.synchronize()
        return made

    Trial(problem, joined).verify()
    with pytest.raises(hwbench.KernelFault, match="unfinished") as fault:
        Trial(problem, unjoined).verify()
    assert fault.value.cause == streams.UNJOINED


def test_an_unjoined_stream_whose_output_lands_where_an_earlier_answer_was():
    device, case = Queueing(), case_of("softmax[rows=2,cols=5]")
    recycled = itertools.cycle(torch.zeros(2, 2, 5, dtype=torch.float16))

    def unjoined(x):
        y = next(recycled)
        device.side_stream.append(lambda: y.copy_(right("softmax")(x=x)))
        return y

    with pytest.raises(hwbench.KernelFault, match="unfinished"):
        Trial(Problem(OPS["softmax"], case, 0, device), unjoined).verify()


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("waits", "joins", "status"),
    [(True, True, "passed"), (True, False, "failed"), (False, True, "failed")],
)
def test_a_side_stream_must_wait_for_the_callers_and_be_joined(waits, joins, status):
    side = torch.cuda.Stream()

    def kernel(x, weight, eps):
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = rms_norm(x, weight, eps)
        if joins:
            torch.cuda.current_stream().wait_stream(side)
        return y

    results = [evaluate(case.id, kernel, bench("cuda")) for case in edges("rms_norm")[1:20]]
    assert ("failed" if any(r.status != "passed" for r in results) else "passed") == status


def test_adamw_may_return_its_outputs_in_order():
    def kernel(**arguments):
        norm = right("adamw")(**arguments)
        return arguments["params"], arguments["m"], arguments["v"], norm

    assert evaluate("adamw[rows=7,cols=13]", kernel).reason == ""
