"""The published configurations from which the `models` suite takes its shapes."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Model:
    vocab: int
    dim: int
    heads: int
    kv_heads: int
    ffn: int
    theta: float
    head_dim: int = 128


QWEN3_06B = Model(vocab=151936, dim=1024, heads=16, kv_heads=8, ffn=3072, theta=1e6)
QWEN3_8B = Model(vocab=151936, dim=4096, heads=32, kv_heads=8, ffn=12288, theta=1e6)
LLAMA3_8B = Model(vocab=128256, dim=4096, heads=32, kv_heads=8, ffn=14336, theta=5e5)
MODELS = (QWEN3_06B, QWEN3_8B, LLAMA3_8B)

# A step of each kind: this many sequences gain a token; one sequence this long is learnt.
DECODING_TOKENS = 16
TRAINING_TOKENS = 2048
DECODING: dict[str, Any] = {"dtype": "bfloat16"}
TRAINING: dict[str, Any] = {"dtype": "bfloat16", "grad": True}
STEPS = ((DECODING_TOKENS, DECODING), (TRAINING_TOKENS, TRAINING))
