"""`hwbench run --gguf` on what llama.cpp's own quantiser makes of a public model.

The model is Hugging Face's SmolLM2-135M-Instruct (Apache 2.0), which is downloaded.
"""

import json
import os
import subprocess
from pathlib import Path

import gguf
import pytest
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from support import command, results_in
from toolchains import need

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Enough for each mixture to use all of its formats.
LAYERS, TOKENS = 8, 1024

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama.cpp")]


@pytest.fixture(scope="module")
def quantiser():
    prefix = os.environ.get("HWBENCH_TEST_LLAMA_CPP")
    need(prefix, "llama.cpp, in the folder that HWBENCH_TEST_LLAMA_CPP names")
    return Path(prefix, "bin", "llama-quantize")


def convert(path, layers, tokens):
    """To float16, with what the quantiser needs to know. It has no tokenizer."""
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_vocab_size(tokens)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for stored, values in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        if name := names.get_name(stored, try_suffixes=[".weight"]):
            kept = values[:tokens] if name == "token_embd.weight" else values
            writer.add_tensor(name, (kept.half() if kept.dim() == 2 else kept.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def unquantised(quantiser, tmp_path_factory):
    return convert(tmp_path_factory.mktemp("model") / "F16.gguf", LAYERS, TOKENS)


# Rows of 576 values are no whole number of K blocks, and so force a fallback.
@pytest.mark.parametrize(
    ("mixture", "formats"),
    [
        ("Q4_K_M", {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}),
        ("Q5_K_M", {"Q5_K", "Q6_K", "Q5_1", "Q8_0"}),
        ("Q8_0", {"Q8_0"}),
    ],
)
def test_a_split_model_is_checked_whole(quantiser, unquantised, tmp_path, mixture, formats):
    splitter = quantiser.with_name("llama-gguf-split")
    for step in (
        [quantiser, unquantised, "whole.gguf", mixture],
        [splitter, "--split-max-tensors", "40", "whole.gguf", "model"],
    ):
        subprocess.run(step, cwd=tmp_path, check=True, capture_output=True)
    options = ["--backend", "cpu", "--test", "precision", "--json", "out.json"]
    done = command("run", "--gguf", "model-00001-of-00002.gguf", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    results, tensors = results_in(tmp_path / "out.json"), 9 * LAYERS + 2
    assert {result["status"] for result in results} == {"passed"}
    products = [r["case"] for r in results if r["case"].startswith("quant_matvec")]
    assert {case.partition("format=")[2].partition(",")[0] for case in products} == formats
    said = " ".join(done.stdout.split())
    assert ": 100% of " in said and f"{tensors} of {tensors} tensors" in said
