import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hwbench import UsageError
from hwbench.core.op import LAYOUTS, VALUES
from hwbench.core.parameters import make_case
from hwbench.core.suites import suite_cases
from hwbench.plugins.registry import registry
from support import case_of


@pytest.mark.parametrize(
    "typed",
    [
        "rms_norm",
        "rms_norm[]",
        "rms_norm[cols=4096]",
        " rms_norm [ dtype = FP16 , rows=32, ] ",
        "rms_norm[dtype=torch.float16,eps=0.000001,grad=False]",
    ],
)
def test_ways_of_typing_one_case(typed):
    assert case_of(typed).id == "rms_norm[rows=32,cols=4096,dtype=float16]"


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("rmsnorm[rows=1]", "Did you mean rms_norm"),
        ("rms_norm[row=1]", "Did you mean rows"),
        ("rms_norm[dtype=float61]", "Did you mean float16"),
        ("rms_norm[rows=1", "malformed"),
        ("rms_norm[rows]", "malformed"),
        ("rms_norm[rows=1,rows=2]", "twice"),
        ("rms_norm[cols=0]", "whole number from 1"),
        ("rms_norm[rows=1.5]", "whole number from 1"),
        (f"rms_norm[rows={'9' * 5000}]", "whole number from 1"),
        ("rms_norm[eps=nan]", "finite number"),
        ("sum_lstm[grad=true]", "unknown sum_lstm parameter"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_ids_name_their_cause(typed, message):
    with pytest.raises(UsageError, match=message):
        case_of(typed)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    rows=st.integers(1, 2**40),
    eps=st.floats(allow_nan=False, allow_infinity=False),
    layout=st.sampled_from(LAYOUTS),
    grad=st.booleans(),
)
def test_an_id_can_be_pasted(rows, eps, layout, grad):
    parameters = {"rows": rows, "eps": eps, "layout": layout, "grad": grad}
    case = make_case(registry().op("rms_norm"), parameters)
    assert case_of(case.id).parameters == case.parameters


@pytest.mark.parametrize("name", registry().ops)
def test_edge_suite_varies_every_parameter(name):
    op = registry().op(name)
    cases = suite_cases(op, "edge")
    seen = {key: {case[key] for case in cases} for key in cases[0].parameters}
    assert seen["layout"] >= set(LAYOUTS)
    assert seen["values"] >= set(op.options.get("values", VALUES))
    fixed = [key for key, option in op.options.items() if option in [(op.defaults[key],)]]
    # Only real numbers and indices take special values.
    fixed += ["special"] * (set(op.domains.values()) == {"fixed"})
    # TF32 matters only to an op that has products, and so has the option as its own.
    fixed += ["tf32"] * ("tf32" in op.common_options)
    assert all(
        len(values) > 1
        for key, values in seen.items()
        if key not in ("only", "gguf", "tensor", *fixed)
    )
    if len(op.tensor_shapes) > 1:
        assert seen["only"] > {key for key, shape in op.tensor_shapes.items() if shape}
    for size in op.sizes:
        least = min(cases, key=lambda case: case[size])
        for smaller in range(1, least[size]):
            with pytest.raises(UsageError):
                make_case(op, {**least.parameters, size: smaller})
    # Attention's work grows with the square of its length, and a pixel has 64 channels.
    long = 1024 if name in ("attention", "swin_stage") else 8192
    lengths = [max(seen[size]) for size in op.sizes]
    if name in ("clip_grad_norm", "adamw"):
        # To these, a tensor is one run of elements.
        lengths = [case["rows"] * case["cols"] for case in cases]
    assert max(lengths) > long
