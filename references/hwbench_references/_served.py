"""The layers of served models, from which the low-precision products take their shapes."""

from hwbench_references._models import LLAMA3_8B, QWEN3_8B

# Outputs and inputs of: Qwen3-8B's up projection, Llama-3-8B's down projection, and DeepSeek-V3's
# compression of keys and values, whose last block of 128 outputs is half full.
UP = {"n": QWEN3_8B.ffn, "k": QWEN3_8B.dim}
DOWN = {"n": LLAMA3_8B.dim, "k": LLAMA3_8B.ffn}
LATENT = {"n": 576, "k": 7168}

QWEN3_30B_A3B = {"experts": 128, "top_k": 8, "hidden": 2048, "ff": 768}
DEEPSEEK_V3 = {"experts": 256, "top_k": 8, "hidden": 7168, "ff": 2048}
