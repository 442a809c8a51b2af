"""How argmax and sample share a row of logits among threads."""

from functools import lru_cache

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.launch import LARGEST_CLUSTER, RowBuild
from hwbench_portable.operands import vector_width

_SHORT_ROW = 4096
# By the elements in a load. More would spill registers.
_LOADS_IN_FLIGHT = {1: 8, 4: 5, 8: 4}
# Tokens are 32-bit, and a thread looks some way past the row's end.
_LARGEST_VOCABULARY = 2**30


def build_for(op: str, device: CudaDevice, logits: Tensor) -> RowBuild:
    rows, vocab = logits.shape
    if vocab > _LARGEST_VOCABULARY:
        raise NotImplementedError("needs a vocabulary of at most 2^30")
    spare = min(device.multiprocessors // rows, LARGEST_CLUSTER)
    vector = vector_width(vocab, [logits])
    return choose_build(op, logits.dtype, vocab, vector, spare, device.capability >= (9, 0))


@lru_cache(maxsize=1024)
def choose_build(
    op: str,
    dtype: torch.dtype,
    vocab: int,
    vector: int,
    multiprocessors_a_row: int,
    has_clusters: bool,
) -> RowBuild:
    packs = _LOADS_IN_FLIGHT[vector]
    if vocab <= _SHORT_ROW:
        return RowBuild(op, dtype, vector, 256, packs)
    cluster = 1
    while (
        has_clusters and 2 * cluster <= multiprocessors_a_row and vocab > 2 * _SHORT_ROW * cluster
    ):
        cluster *= 2
    # A block of 1024 fills an SM. Large clusters of those do not all fit at once, and
    # with many rows it is better that one block loads while another draws.
    threads = 1024 if multiprocessors_a_row and cluster <= 2 else 512
    return RowBuild(op, dtype, vector, threads, packs, cluster)
