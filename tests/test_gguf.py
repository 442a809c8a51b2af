"""Real weights: cases that name a tensor in a GGUF file, and `hwbench run --gguf`."""

import math
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import hwbench
from hwbench.plan.selection import Selection
from hwbench.plugins.registry import registry
from hwbench.report.models import model_summaries
from hwbench.results.records import Timing
from hwbench.verify.problem import Problem
from hwbench_portable.torch_kernels.quantised import dequantize, quant_matvec
from hwbench_references._formats import FORMATS
from support import arguments_of, bench, case_of, command, evaluate, ggml_blocks, results_in, write

F32, F16, BF16, IQ2_XS, IQ4_NL, Q2_0 = 0, 1, 30, 17, 20, 42


def save(path, tensors, experts_used=None, **writer_options):
    """Each tensor is its ggml id, its shape in values, and its bytes."""
    writer = gguf.GGUFWriter(path, "test", **writer_options)
    writer.add_token_list(["a", "bc", "é"])
    writer.add_token_scores([0.5, 1.5, 2.5])
    if experts_used:
        writer.add_expert_used_count(experts_used)
    for name, (ggml_id, shape, data) in tensors.items():
        writer.add_tensor(name, data.view(np.int8), raw_shape=shape, raw_dtype=ggml_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = {name: ggml_blocks(name)[0].numpy() for name in ("IQ2_XS", "IQ4_NL", "Q2_0")}
    tensors = {
        "norm": (0, (8,), np.ones(8, np.float32)),
        "blk.0.up": (IQ2_XS, (4, 1280), blocks["IQ2_XS"]),
        "blk.1.up": (IQ2_XS, (4, 1280), blocks["IQ2_XS"][::-1].copy()),
        "ragged": (IQ2_XS, (2, 300), blocks["IQ2_XS"]),
        "future": (77, (2, 256), blocks["IQ2_XS"]),
        "experts, [all]": (IQ4_NL, (2, 5, 512), blocks["IQ4_NL"]),
        "blk.0.down": (Q2_0, (2, 2560), blocks["Q2_0"]),
        "blk.1.down": (Q2_0, (2, 2560), blocks["Q2_0"]),
    }
    return save(tmp_path / "model.gguf", tensors)


@pytest.mark.parametrize("test", ["precision", pytest.param("all", marks=pytest.mark.slow)])
def test_a_run_takes_each_shape_and_format_once_and_names_the_rest(model, test):
    options = ["--backend", "cpu", "--op", "quant_matvec", "--test", test, "--json", "out.json"]
    done = command("run", "--gguf", "model.gguf", *options)
    assert done.returncode == 0, done.stderr
    results = results_in(model.with_name("out.json"))
    assert [result["case"].partition("[")[2] for result in results] == [
        "rows=4,k=1280,cols=1,format=IQ2_XS,gguf=model.gguf,tensor=blk.0.up]",
        "rows=5,k=512,cols=1,format=IQ4_NL,gguf=model.gguf,tensor=experts%2C%20%5Ball%5D]",
        "rows=2,k=2560,cols=1,format=Q2_0,gguf=model.gguf,tensor=blk.0.down]",
    ]
    assert {(r["status"], bool(r["timing"])) for r in results} == {("passed", test == "all")}
    said = " ".join(done.stdout.split())
    for left in ("F32 1×8 (norm)", "ggml type 77 2×256 (future)", "k must be a multiple of 256"):
        assert left in said


@pytest.fixture
def split_model(tmp_path, monkeypatch):
    """Four experts of which two are used, and an embedding that is also the output."""
    monkeypatch.chdir(tmp_path)

    def blocks(format, *shape):
        case = f"dequantize[format={format},rows={math.prod(shape[:-1])},k={shape[-1]}]"
        return FORMATS[format].ggml_id, shape, arguments_of(case)["blocks"].numpy()

    floats = torch.randn(4, 96, generator=torch.Generator().manual_seed(0))
    tensors = {
        "token_embd.weight": blocks("Q8_0", 10, 96),
        "blk.0.attn_norm.weight": (F32, (96,), floats[0].numpy()),
        "blk.0.ffn_gate_inp.weight": (BF16, (4, 96), floats.bfloat16().view(torch.int16).numpy()),
        "blk.0.ffn_up_exps.weight": blocks("Q5_0", 4, 256, 96),
        "blk.0.ffn_down_exps.weight": blocks("Q4_K", 4, 96, 256),
        "blk.0.attn_q.weight": (F16, (4, 96), floats.half().numpy()),
        "blk.1.ffn_down_exps.weight": blocks("Q4_K", 4, 96, 256),
    }
    save(tmp_path / "moe.gguf", tensors, 2, split_max_tensors=4, small_first_shard=True)
    return [f"moe-0000{n}-of-00003.gguf" for n in (1, 2, 3)], floats


def test_any_part_of_a_split_model_stands_for_all_of_it(split_model):
    parts, _ = split_model
    for named in (parts[0], parts[2], parts):
        selection = Selection(gguf=named)
        (found,) = selection.models
        assert (found.file, found.parts, selection.notes) == (parts[0], 3, [])
        assert [group.products_a_step for group in found.groups] == [1, 0, 1, 2, 4, 1]
        assert sum(group.stored_bytes for group in found.groups) == 181_116
    with pytest.raises(hwbench.UsageError, match=parts[0]):
        hwbench.run(backend="cpu", gguf=parts[1], csv=parts[0])
    Path(parts[1]).rename("renamed.gguf")
    with pytest.raises(hwbench.UsageError, match=f"3 parts, and {parts[1]} is missing"):
        Selection(gguf=parts[0])
    with pytest.raises(hwbench.UsageError, match="must be called NAME-00001-of-00003"):
        Selection(gguf="renamed.gguf")


def test_float_tensors_go_to_matmul(split_model):
    parts, floats = split_model
    cases = Selection(gguf=parts[0]).cases_of("matmul", [])
    for case, wanted in zip(cases, (floats[:1], floats.bfloat16(), floats.half()), strict=True):
        problem = Problem(registry().op("matmul"), case, 0, bench().device)
        assert torch.equal(problem.values(0)["a"], wanted)
        assert problem.values(0)["b"].shape == (96, 1)
    named = f"gguf={parts[2]},tensor=blk.0.attn_q.weight"
    assert evaluate(f"matmul[{named},n=5]", "torch").status == "passed"
    for change, message in (("k=48", "has k=96"), ("dtype=bfloat16", "has dtype=float16")):
        with pytest.raises(hwbench.UsageError, match=message):
            case_of(f"matmul[{named},{change}]")


def test_a_run_ends_with_the_share_checked_and_a_decoding_step(split_model):
    report = hwbench.run(backend="cpu", gguf=split_model[0][0], test="precision")
    assert report.exit_status == 0
    (share,) = model_summaries(report)
    assert "(3 parts): 100% of 0.2 MB checked, 7 of 7 tensors" in share

    for result in report.results:
        time = 100.0 if result.op == "dequantize" else 4.0
        how = {"timer": "wall", "cache": "cold", "host_us": 0, "floor_us": 3.0}
        result.timing = Timing(median_us=time, interval_us=(time, time), samples_us=[], **how)
    step = list(model_summaries(report))[1]
    assert "its 9 mat-vecs add up to 36.0 µs" in step and "floor is 27.0 µs (75%)" in step

    (declined,) = (r for r in report.results if r.op == "quant_matvec" and "Q4_K" in r.case)
    declined.status, declined.timing = "unsupported", None
    share, step = model_summaries(report)
    assert "38.9% of 0.2 MB checked, 5 of 7 tensors" in share
    assert "only 5 of its 9 mat-vecs add up to 20.0 µs" in step


def test_an_interrupted_run_counts_no_tensor_that_is_half_checked(split_model):
    report = hwbench.run(backend="cpu", gguf=split_model[0][0], test="precision")
    report.results = [result for result in report.results if result.op == "dequantize"]
    report.interrupted = True
    assert ": 0% of 0.2 MB checked, 0 of 7 tensors" in next(model_summaries(report))


@pytest.mark.parametrize("filling", [0, 255])
def test_weights_on_which_any_kernel_would_pass_are_not_counted(tmp_path, filling):
    blocks = ggml_blocks("IQ4_NL")[0].numpy()
    tensors = {
        "whole": (IQ4_NL, (10, 512), blocks),
        "blank": (IQ4_NL, (5, 1024), np.full_like(blocks, filling)),
    }
    report = hwbench.run(backend="cpu", gguf=save(tmp_path / "m.gguf", tensors), test="precision")
    (share,) = model_summaries(report)
    assert ": 50% of" in share and "1 of 2 tensors" in share
    assert "Not counted" in share and share.endswith("tensor=blank].")


def test_parts_that_do_not_belong_together_are_refused(split_model, tmp_path):
    first, second, third = map(Path, split_model[0])
    own = second.read_bytes()
    second.write_bytes(third.read_bytes())
    with pytest.raises(hwbench.UsageError, match="named as part 2, but holds part 3"):
        Selection(gguf=str(first))
    second.write_bytes(own)
    others = {name: (F32, (8,), np.ones(8, np.float32)) for name in "abc"}
    save(tmp_path / "other.gguf", others, split_max_tensors=1)
    Path("other-00003-of-00003.gguf").replace(third)
    with pytest.raises(hwbench.UsageError, match="has 7 tensors, and they hold 5"):
        Selection(gguf=str(first))


def test_a_decoding_step_has_no_norm_that_is_stored_as_a_matrix(tmp_path):
    names = ("ssm_in.weight", "ssm_norm.weight", "ssm_d")
    tensors = {f"blk.0.{name}": (F32, (8, 16), np.ones((8, 16), np.float32)) for name in names}
    (model,) = Selection(gguf=str(save(tmp_path / "m.gguf", tensors))).models
    assert [group.products_a_step for group in model.groups] == [1]


@pytest.mark.parametrize(("tensor", "format"), [("blk.0.up", "IQ2_XS"), ("blk.1.down", "Q2_0")])
def test_the_kernel_gets_the_bytes_of_the_file(model, tensor, format):
    case = case_of(f"dequantize[gguf=model.gguf,tensor={tensor}]")
    problem = Problem(registry().op(case.op), case, 0, bench().device)
    assert torch.equal(problem.values(0)["blocks"].flatten(), ggml_blocks(format)[0].flatten())
    assert evaluate(case.id, dequantize).status == "passed"


def test_a_remembered_answer_fails_on_real_weights_too(model):
    answers = []

    def kernel(blocks, format):
        answers.append(dequantize(blocks, format))
        return answers[0].clone()

    assert evaluate("dequantize[gguf=model.gguf,tensor=blk.0.up]", kernel).status == "failed"


def test_a_failure_shrinks_to_the_first_rows(model, monkeypatch):
    # A busy machine would run out of the usual time.
    monkeypatch.setattr("hwbench.runner.diagnosis.SHRINK_S", 60)

    def kernel(weights, x, format):
        return quant_matvec(weights, x, format) * 1.01

    case = "quant_matvec[gguf=model.gguf,tensor=blk.0.up,cols=3]"
    with pytest.raises(AssertionError, match=r"rows=1,k=1280,cols=1,format=IQ2_XS,gguf="):
        hwbench.check("quant_matvec", kernel, backend="cpu", case=case)


def test_ids_can_be_pasted_whatever_the_file_is_called(model):
    renamed = model.rename(model.with_name("modèle [v2], 100%2C.gguf"))
    cases = Selection(gguf=renamed.name).cases_of("dequantize", ["smoke"])
    assert len(cases) == 3
    assert "modèle" in cases[0].id
    assert [case_of(case.id) for case in cases] == cases
    assert evaluate(cases[1].id, dequantize).status == "passed"


def test_a_suite_finds_the_model_from_its_own_folder(model):
    suite = write(
        model.parent / "suites" / "real.yaml",
        """
        cases:
          - {op: quant_matvec, gguf: ../model.gguf, tensor: blk.0.up, cols: [1, 8]}
          - quant_matvec[gguf=../model.gguf,tensor=blk.0.down]
        """,
    )
    cases = Selection(suites=str(suite)).cases_of("quant_matvec", [])
    assert [(case["k"], case["cols"]) for case in cases] == [(1280, 1), (1280, 8), (2560, 1)]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("gguf=model.gguf", "go together"),
        ("tensor=norm", "go together"),
        ("gguf=other.gguf,tensor=norm", "cannot read other.gguf: No such file"),
        ("gguf=.,tensor=norm", "not a file"),
        ("gguf=model.gguf,tensor=blk.0.upp", "no tensor 'blk.0.upp'. Nearest: blk.0.up"),
        ("gguf=model.gguf,tensor=norm", "norm is F32: its format is not one of IQ2_XXS"),
        ("gguf=model.gguf,tensor=future", "future is ggml type 77"),
        ("gguf=model.gguf,tensor=ragged", "k must be a multiple of 256"),
        ("gguf=model.gguf,tensor=blk.0.up,rows=5", "has rows=4, not 5"),
        ("gguf=model.gguf,tensor=blk.0.up,k=256", "has k=1280, not 256"),
        ("gguf=model.gguf,tensor=blk.0.up,format=IQ2_S", "has format=IQ2_XS, not IQ2_S"),
    ],
)
def test_a_case_that_the_file_cannot_serve(model, parameters, message):
    with pytest.raises(hwbench.UsageError, match=message):
        case_of(f"quant_matvec[{parameters}]")


def test_a_file_cut_anywhere_is_called_truncated(model):
    whole = model.read_bytes()
    for length in [*range(4, 700, 7), *range(700, len(whole), 501), len(whole) - 1]:
        cut = model.with_name(f"{length}.gguf")
        cut.write_bytes(whole[:length])
        with pytest.raises(hwbench.UsageError, match="is truncated"):
            Selection(gguf=cut)


def test_files_that_are_no_model(model):
    def header(tensors, keys, version=3):
        return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)

    def array(kind, count):
        return header(0, 1) + struct.pack("<Q1sIIQ", 1, b"a", 9, kind, count)

    for at, (data, message) in enumerate(
        [
            (b"", "not a GGUF file"),
            (b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
            (header(0, 0, version=9), "version 9"),
            (header(2**60, 0), "over 100,000 tensors"),
            (array(8, 2**60), "over 10,000,000 strings"),
            (header(0, 0), "no tensor that can be checked"),
            (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        ]
    ):
        (path := model.with_name(f"{at}.gguf")).write_bytes(data)
        with pytest.raises(hwbench.UsageError, match=message):
            Selection(gguf=path)
    with pytest.raises(hwbench.UsageError, match="only: matmul, dequantize, quant_matvec"):
        Selection("softmax", gguf=model)


def test_a_file_that_goes_missing_is_not_the_kernels_fault(model):
    case = case_of("dequantize[gguf=model.gguf,tensor=blk.1.up]")
    model.unlink()
    result = bench().evaluate(case, "torch", timed=False)
    assert (result.status, result.reason[:22]) == ("skipped", "cannot read model.gguf")


def test_results_are_not_written_over_the_model(model):
    before = model.read_bytes()
    with pytest.raises(hwbench.UsageError, match=r"model\.gguf"):
        hwbench.run(backend="cpu", gguf=model, csv=model)
    assert model.read_bytes() == before
