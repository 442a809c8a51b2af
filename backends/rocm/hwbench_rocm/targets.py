"""AMD's chips as data."""

from dataclasses import dataclass

from hwbench_portable.chips import MODEST_LIMITS, AttentionTile, Limits, PagedTiles

SIMULATED = ("gfx1201", "gfx1100", "gfx942", "gfx950")
MOST_THREADS = 1024
# HIP counts each side of a launch in threads, in 32 bits.
MOST_THREADS_A_SIDE = 2**32 - 1

# Forward, dq and dkv: the largest that do not spill with heads of 128. On gfx11 the two halves of a
# wave hold the same operands, which doubles their registers.
_ATTENTION: dict[str, tuple[tuple[int, ...], ...]] = {
    "gfx9": ((128, 32, 8, 1), (64, 32, 4, 1), (32, 64, 4, 1)),
    "gfx11": ((64, 16, 4, 1, 32), (64, 16, 4, 1, 32), (32, 32, 4, 1, 32)),
    "gfx12": ((128, 32, 8, 1), (64, 16, 4, 1), (32, 32, 8, 1)),
}
# Likewise for paged_attention's decoding and prefill.
_PAGED: dict[str, tuple[tuple[int, ...], ...]] = {
    "gfx9": ((16, 64, 4, 1), (64, 32, 4, 1)),
    "gfx11": ((16, 32, 4, 1, 32), (64, 16, 4, 1, 32)),
    "gfx12": ((16, 32, 4, 1), (64, 16, 4, 1)),
}
# The cache behind the L2, in MiB, from ROCm's table of GPU specifications.
_INFINITY_CACHE = {
    **dict.fromkeys(("gfx900", "gfx906", "gfx908", "gfx90a", "gfx1012"), 0),
    **dict.fromkeys(("gfx1032", "gfx1102", "gfx1200"), 32),
    **dict.fromkeys(("gfx1101", "gfx1201"), 64),
    **dict.fromkeys(("gfx1031", "gfx1100"), 96),
    "gfx1030": 128,
    **dict.fromkeys(("gfx942", "gfx950"), 256),
}
# A board with fewer memory channels has less of it. The key has its memory, in GiB.
_NARROWER_BOARDS = {
    ("gfx1031", 10): 80,
    ("gfx1100", 16): 64,
    ("gfx1100", 20): 80,
    ("gfx1100", 32): 64,
    ("gfx1101", 12): 48,
    ("gfx1101", 28): 56,
    ("gfx1201", 12): 48,
}


@dataclass(frozen=True)
class Target:
    name: str

    @property
    def family(self) -> str:
        """The name without its last two digits: gfx9, gfx11 or gfx12."""
        return self.name[:-2]

    @property
    def lanes(self) -> int:
        return 64 if self.family == "gfx9" else 32

    @property
    def lds_bytes(self) -> int:
        return (160 if self.name == "gfx950" else 64) << 10

    @property
    def has_matrix_tiles(self) -> bool:
        """Whether it has the instructions that wave.h is written for."""
        return self.name.startswith(("gfx908", "gfx90a", "gfx94", "gfx950", "gfx11", "gfx120"))

    def infinity_cache_bytes(self, memory_bytes: int) -> int:
        """A chip that is not listed gets the largest, so that a flush is sure to empty it."""
        whole = _INFINITY_CACHE.get(self.name, max(_INFINITY_CACHE.values()))
        return _NARROWER_BOARDS.get((self.name, round(memory_bytes / 2**30)), whole) << 20

    def limits(self, cores: int = MODEST_LIMITS["cores"]) -> Limits:
        tiles = _ATTENTION.get(self.family, _ATTENTION["gfx11"])
        forward, dq, dkv = (AttentionTile(*tile) for tile in tiles)
        decode, prefill = (AttentionTile(*t) for t in _PAGED.get(self.family, _PAGED["gfx11"]))
        return MODEST_LIMITS | {
            "programs": MOST_THREADS_A_SIDE // MOST_THREADS,
            "cores": cores,
            "row_block": 8192,
            "lanes": self.lanes,
            # Two stages of this tile fit the 64 KB of LDS.
            "matmul_tile": (128, 128, 32),
            "attention_forward": forward,
            "attention_dq": dq,
            "attention_dkv": dkv,
            "attention_small": AttentionTile(32, 32, warps=8, stages=1),
            "paged_attention": PagedTiles(
                decode, prefill, most_decode_rows=64, programs_per_core=4, least_steps=2
            ),
            "converts_e4m3": True,
        }
