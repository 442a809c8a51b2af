"""Matrix products that name their own output dtype, for which torch has no float64 kernel."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hwbench.verify.bounds.operators import OperatorTable

SCALED_PRODUCTS = OperatorTable()


@SCALED_PRODUCTS.register("_scaled_mm")
def _scaled_mm(given: Mapping[str, Any]) -> Tensor:
    a, b, scale_a, scale_b = (given[n].float() for n in ("self", "mat2", "scale_a", "scale_b"))
    if scale_a.numel() == scale_b.numel() == 1:
        product = a @ b * scale_a.view(()) * scale_b.view(())
    elif (scale_a.shape, scale_b.shape) == ((len(a), 1), (1, b.shape[1])):
        product = a @ b * scale_a * scale_b
    else:
        raise TypeError(
            "the layout of torch._scaled_mm's block scales depends on the device: "
            "multiply each operand by its scales, and use a plain product"
        )
    if given["scale_result"] is not None:
        raise TypeError("devices differ on torch._scaled_mm's scale_result: multiply by it instead")
    if given["bias"] is not None:
        product = product + given["bias"]
    return product.to(given["out_dtype"] or given["self"].dtype)
