"""AMD's chips as data."""

from dataclasses import dataclass

from hwbench_portable.chips import MODEST_LIMITS, AttentionTile, Limits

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

    def limits(self, cores: int = MODEST_LIMITS["cores"]) -> Limits:
        tiles = _ATTENTION.get(self.family, _ATTENTION["gfx11"])
        forward, dq, dkv = (AttentionTile(*tile) for tile in tiles)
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
        }
