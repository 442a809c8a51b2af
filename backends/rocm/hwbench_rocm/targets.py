"""AMD's chips as data."""

from dataclasses import dataclass

from hwbench_portable.chips import MODEST_LIMITS, Limits

SIMULATED = ("gfx1201", "gfx1100", "gfx942", "gfx950")
MOST_THREADS = 1024
# HIP counts each side of a launch in threads, in 32 bits.
MOST_THREADS_A_SIDE = 2**32 - 1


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
        return MODEST_LIMITS | {
            "programs": MOST_THREADS_A_SIDE // MOST_THREADS,
            "cores": cores,
            "row_block": 8192,
            "lanes": self.lanes,
            # Two stages of this tile fit the 64 KB of LDS.
            "matmul_tile": (128, 128, 32),
        }
