"""Training and generation that stay on the device. Only the names in `__all__` are public."""

from hwbench_models.config import Config
from hwbench_models.training.trainer import Decoding, Trainer

__all__ = ["Config", "Decoding", "Trainer"]
