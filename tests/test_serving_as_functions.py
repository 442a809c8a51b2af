"""The serving ops as a user would write them: a plain function, and one for its arguments."""

import pytest
import torch

import hwbench

PAGE_SIZE, HEADS, KV_HEADS, WIDTH = 4, 4, 2, 64


def add_rms_norm(x, residual, weight, eps):
    residual += x
    x.copy_(torch.nn.functional.rms_norm(residual, weight.shape, weight, eps))


def norm_inputs(rows=5, cols=257, dtype=torch.bfloat16):
    x, residual = (torch.randn(rows, cols, dtype=dtype) for _ in range(2))
    return {"x": x, "residual": residual, "weight": torch.randn(cols, dtype=dtype), "eps": 1e-6}


def caches(pages, dtype, fp8):
    stored = torch.float8_e4m3fn if fp8 else dtype
    k, v = (torch.randn(pages, PAGE_SIZE, KV_HEADS, WIDTH).to(stored) for _ in range(2))
    k_scale, v_scale = (0.5, 2.0) if fp8 else (1.0, 1.0)
    return {"k_cache": k, "v_cache": v, "k_scale": k_scale, "v_scale": v_scale}


def append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale):
    kept = slots >= 0
    place = slots[kept] // PAGE_SIZE, slots[kept] % PAGE_SIZE
    for rows, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        most = torch.finfo(cache.dtype).max
        cache[place] = (rows[kept].float() / scale).clamp(-most, most).to(cache.dtype)


def append_inputs(tokens=7, dtype=torch.bfloat16, fp8=False):
    k, v = (torch.randn(tokens, KV_HEADS, WIDTH, dtype=dtype) for _ in range(2))
    slots = torch.randperm(PAGE_SIZE * tokens, dtype=torch.int32)[:tokens]
    slots[0] = -1
    return {"k": k, "v": v, "slots": slots} | caches(tokens, dtype, fp8)


def paged_attention(q, k_cache, v_cache, page_table, kv_lengths, q_starts, k_scale, v_scale):
    outputs, sums = [], []
    queries = q.float().tensor_split(q_starts[1:-1].tolist())
    for own, pages, length in zip(queries, page_table, kv_lengths.tolist(), strict=True):
        k, v = (
            cache[pages].flatten(0, 1)[:length].float().repeat_interleave(HEADS // KV_HEADS, 1)
            for cache in (k_cache, v_cache)
        )
        future = torch.ones(len(own), length, dtype=torch.bool).triu(length - len(own) + 1)
        scores = torch.einsum("qhd,khd->hqk", own, k * k_scale) * WIDTH**-0.5
        scores = scores.masked_fill(future, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v * v_scale))
        sums.append(scores.logsumexp(-1).T)
    return torch.cat(outputs).to(q.dtype), torch.cat(sums)


def attention_inputs(batch=3, pages=5, dtype=torch.bfloat16, fp8=False):
    return {
        "q": torch.randn(2 * batch, HEADS, WIDTH, dtype=dtype),
        "page_table": torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages),
        "kv_lengths": torch.randint(3, PAGE_SIZE * pages + 1, (batch,), dtype=torch.int32),
        "q_starts": 2 * torch.arange(batch + 1, dtype=torch.int32),
    } | caches(batch * pages, dtype, fp8)


ATTENDING = {"scale": WIDTH**-0.5, "window": 0}


@pytest.mark.parametrize(
    ("reference", "inputs", "case", "settings", "spoilt"),
    [
        (add_rms_norm, norm_inputs, "own", {}, "weight"),
        (append_kv, append_inputs, "own", {}, "slots"),
        (append_kv, append_inputs, "own[fp8=true]", {}, "slots"),
        (paged_attention, attention_inputs, "own", ATTENDING, "page_table"),
        (paged_attention, attention_inputs, "own[fp8=true]", ATTENDING, "page_table"),
    ],
)
def test_our_kernel_passes_unless_it_reads_one_argument_out_of_order(
    reference, inputs, case, settings, spoilt
):
    op = hwbench.Op.from_function(reference, inputs, name="own")
    ours = getattr(hwbench.open_backend("cpu").ops, reference.__name__)

    def right(**given):
        return ours(**given, **settings)

    def wrong(**given):
        return right(**given | {spoilt: given[spoilt].roll(1, -1)})

    (result,) = hwbench.check(op, right, backend="cpu", case=case).results
    assert (result.status, result.perturbed) == ("passed", [])
    with pytest.raises(AssertionError) as failure:
        hwbench.check(op, wrong, backend="cpu", case=case, shrink=False)
    assert [result.status for result in failure.value.report.results] == ["failed"]
