"""Stands in for a program that dumps its buffers. It writes them beside the two manifests."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HERE = Path(__file__).parent


def dump_blend(folder: Path) -> None:
    """An RGBA frame blended into its history. The alpha that this leaves is of no account."""
    random = np.random.default_rng(0)
    frame, history = random.integers(0, 256, (2, 6, 10, 4), dtype=np.uint8)
    blended = (frame.astype(int) * 64 + history.astype(int) * 192 + 128) >> 8
    frame.tofile(folder / "frame.bin")
    history.tofile(folder / "history.bin")
    blended.astype(np.uint8).tofile(folder / "history_after.bin")


def dump_row_means(folder: Path) -> None:
    x = np.random.default_rng(0).random((5, 200), dtype=np.float32)
    np.save(folder / "x.npy", x)
    save_file({"means": x.mean(1)}, folder / "expected.safetensors")


if __name__ == "__main__":
    dump_blend(HERE / "cuda")
    dump_row_means(HERE / "hip")
