"""blend.cu in torch, for a machine with no GPU."""

from torch import Tensor


def blend(frame: Tensor, history: Tensor, weight: int) -> None:
    mixed = (frame.int() * weight + history.int() * (256 - weight) + 128) >> 8
    history[..., :3] = mixed[..., :3]
