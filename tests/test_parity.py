import math
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hwbench
from hwbench_models.config import Config
from hwbench_models.parity import command as parity
from hwbench_models.parity.bounds import expectations
from hwbench_models.parity.dump import read_dump, write_dump
from hwbench_models.parity.evaluation import evaluate, random_dump
from hwbench_models.parity.text import number, read_numbers
from hwbench_models.transformer import References
from support import command

SAMPLE = Path(__file__).parent / "data" / "parity-mha"
GROUPED = Config(dim=128, n_heads=8, num_kv_heads=2, n_layers=1)


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(SAMPLE, tmp_path / "dump"))


@pytest.fixture
def judged(capsys):
    def run(folder, backend=None, fused=True):
        status = parity.judge(folder, backend, fused)
        return status, " ".join(capsys.readouterr().out.split())

    return run


def edit(path, change):
    path.write_text(change(path.read_text()), newline="")


def respell(path, spell):
    edit(path, lambda text: re.sub(r"(?m)^[-\d].*$", lambda line: spell(float(line[0])), text))


def dump_from(ops, config, folder):
    dump = random_dump(config, seed=1)
    write_dump(folder, replace(dump, results=evaluate(dump, ops, dtype=torch.float32)))
    return folder


def test_the_command_writes_a_dump_and_judges_it(tmp_path):
    (tmp_path / "mine.txt").write_text("n_heads 4\nseq 5\n")
    written = command("parity", "--write", "new", "--config", "mine.txt", cwd=tmp_path)
    assert written.returncode == 0, written.stderr
    assert read_dump(tmp_path / "new").config == Config(n_heads=4, seq=5)
    done = command("parity", tmp_path / "new", "--backend", "cpu")
    assert (done.returncode, done.stdout.count("27 passed, 0 failed")) == (0, 2)
    with pytest.raises(hwbench.UsageError, match="not an empty folder"):
        parity.write(tmp_path / "new", None, seed=3)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    "where",
    [
        ("cpu", "device"),
        pytest.param(("npu", "sim"), marks=pytest.mark.sim),
        pytest.param(("cuda", "device"), marks=pytest.mark.cuda),
    ],
    ids="-".join,
)
def test_hugging_faces_dump_and_each_backend_pass(judged, where, fused):
    status, shown = judged(SAMPLE, hwbench.open_backend(where[0], mode=where[1]), fused)
    assert (status, shown.count("27 passed, 0 failed")) == (0, 2)


def test_a_backend_with_a_wrong_kernel_fails(judged):
    backend = hwbench.open_backend("cpu")
    backend.ops.swiglu = lambda gate, up: torch.nn.functional.gelu(gate) * up
    status, shown = judged(SAMPLE, backend)
    assert status == 1
    assert "27 passed, 0 failed cpu kernels" in shown
    assert "the forward pass is at fault" in shown


@pytest.mark.parametrize("config", [Config(), GROUPED, Config(n_layers=12, seq=16)], ids=str)
def test_one_percent_fails_in_any_tensor_and_float32_passes(config):
    dump = random_dump(config, seed=2)
    honest = evaluate(dump, hwbench.open_backend("cpu").ops, dtype=torch.float32)
    for name, expected in expectations(dump, References()).items():
        assert expected.judge(honest[name]).ratio < 0.25, name
        assert not expected.is_blurred, name
        assert expected.judge(honest[name] * 1.01).reason, name
        one_off = honest[name].clone()
        one_off.view(-1)[one_off.abs().argmax()] *= 1.01
        assert expected.judge(one_off).reason, name


def test_gradients_that_cancel_to_nothing_pass(judged, tmp_path):
    # With one token, attention has nothing to choose, so wq and wk have no gradient.
    assert judged(dump_from(hwbench.open_backend("cpu").ops, Config(seq=1), tmp_path))[0] == 0


def test_it_says_how_far_back_things_agree(judged, folder):
    for name in ("l0_wv", "l0_attn_norm", "embed"):
        respell(folder / f"g_{name}.txt", lambda value: str(value * 1.01))
    status, shown = judged(folder)
    assert status == 1
    assert "1.01 times the expected values" in shown
    assert "failed: g_l0_wv, g_l0_attn_norm, g_embed" in shown
    assert "The first to differ is g_l0_wv; gradients agree back through the model as far" in shown
    assert "None of the 3 common mistakes" in shown


def mistaken(*mistakes):
    """Written apart from the product's own list of mistakes."""
    ops = hwbench.open_backend("cpu").ops
    rope, attention = ops.rope, ops.attention

    def interleaved(x, theta):
        steps = theta ** (torch.arange(0, x.shape[3], 2) / -x.shape[3])
        turns = torch.exp(1j * torch.arange(x.shape[1])[:, None, None] * steps)
        return torch.view_as_real(torch.view_as_complex(x.unflatten(3, (-1, 2))) * turns).flatten(3)

    def tiled(q, k, v, causal):
        heads = torch.arange(q.shape[2]) % k.shape[2]
        return attention(q=q, k=k[:, :, heads], v=v[:, :, heads], causal=causal)

    def as_one_sequence(op):
        def call(**given):
            joined = {n: x.flatten(0, 1)[None] for n, x in given.items() if torch.is_tensor(x)}
            return op(**{**given, **joined}).reshape(next(iter(given.values())).shape)

        return call

    def summed(logits, targets):
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    changes = {
        "interleaved": {"rope": interleaved},
        "tiled": {"attention": tiled},
        "run on": {"rope": as_one_sequence(rope), "attention": as_one_sequence(attention)},
        "summed": {"cross_entropy": summed},
        "positions alone": {"rope": as_one_sequence(rope)},
    }
    for mistake in mistakes:
        vars(ops).update(changes[mistake])
    return ops


@pytest.mark.parametrize(
    "mistakes", [["interleaved"], ["tiled"], ["run on"], ["summed"], ["tiled", "summed"]], ids=str
)
def test_a_common_mistake_is_named(judged, tmp_path, mistakes):
    status, shown = judged(dump_from(mistaken(*mistakes), GROUPED, tmp_path))
    named = shown.partition("The whole dump is explained by")[2]
    assert status == 1
    assert [s for s in ("interleaved", "run on", "tiled", "summed") if s in named] == mistakes


def test_positions_that_run_on_change_nothing_by_themselves(judged, tmp_path):
    assert judged(dump_from(mistaken("positions alone"), GROUPED, tmp_path))[0] == 0


@pytest.mark.parametrize("stem", ["g_l1_wo", "loss", "w_l0_wq"])
def test_a_nan_is_a_failed_tensor(judged, folder, stem):
    edit(folder / f"{stem}.txt", lambda text: re.sub(r"\S+\s*$", "-nan(ind)", text))
    status, shown = judged(folder)
    assert status == 1
    assert re.search(rf"{stem}\W+\S* ?failed.* NaN", shown)


def test_files_as_other_programs_save_them_read_the_same(folder):
    for path in folder.glob("[gw]_l0*"):
        respell(path, lambda value: f"  {value:+.17E}".replace("E", "D"))
    for path in folder.glob("g_l1*"):
        respell(path, float.hex)
    respell(folder / "ids.txt", "{:.18e}".format)
    edit(folder / "logits.txt", lambda text: text.replace("8,12", "(2, 4, 12)").replace(".", ","))
    edit(folder / "config.txt", lambda text: "# mine\n" + text.replace(" ", "\t"))
    for path in folder.iterdir():
        edit(path, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n\r\n").rstrip())
    clean, saved = read_dump(SAMPLE), read_dump(folder)
    assert saved.config == clean.config
    for part in ("ids", "targets", "weights", "results"):
        torch.testing.assert_close(getattr(saved, part), getattr(clean, part), rtol=0, atol=0)


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(allow_nan=False))
def test_usual_spellings_of_a_number(value):
    text = f"{value:.17e}"
    spellings = [text, text.upper(), value.hex(), text.replace("-", "−"), text.replace(".", ",")]
    if math.isfinite(value):
        spellings += [f"{text}f", text.replace("e", "f")]
    assert {number(spelling) for spelling in spellings} == {value}


def test_one_decimal_comma_settles_the_others_in_its_file(tmp_path):
    path = tmp_path / "values.txt"
    path.write_text("-1,366\n0,25\n1,5e-3\n")
    assert read_numbers(path, 3, "it").tolist() == [-1.366, 0.25, 0.0015]
    path.write_text("-1,366\n2\n")
    with pytest.raises(hwbench.UsageError, match="line 1: '-1,366' is ambiguous"):
        read_numbers(path, 2, "it")


def test_nine_digits_show_a_wrong_eps(judged, tmp_path):
    dump_from(References(), Config(eps=1e-6), tmp_path)
    edit(tmp_path / "config.txt", lambda text: text.replace("1e-06", "1e-05"))
    assert judged(tmp_path)[0] == 1


def test_six_digits_are_enough(judged, folder):
    for pattern in ("g_*", "w_l0*", "lo*", "w_*"):
        for path in folder.glob(pattern):
            respell(path, "{:g}".format)
        assert judged(folder)[0] == 0


def reprint(folder, form, files="[gwl][_o]*"):
    for path in folder.glob(files):
        respell(path, lambda value: form % value)


@pytest.mark.parametrize(
    ("form", "files", "named"),
    [
        ("%.4f", "[gwl][_o]*", "only 4 decimals in w_embed.txt"),
        ("%.4g", "[gwl][_o]*", "only 4 significant digits in w_embed.txt"),
        ("%.3e", "[gwl][_o]*", "only 4 significant digits in w_embed.txt"),
        ("%.2f", "w_*", "only 1 significant digit in w_embed.txt"),
        ("%.3e", "logits*", "only 4 significant digits in logits.txt"),
        ("%.4f", "g_l0_wq*", "only 4 decimals in g_l0_wq.txt"),
        ("%.2f", "loss*", "only 3 significant digits in loss.txt"),
    ],
)
def test_a_right_dump_with_too_few_digits_is_inconclusive(judged, folder, form, files, named):
    reprint(folder, form, files)
    with pytest.raises(hwbench.UsageError, match=f"{named}.*Print at least six"):
        judged(folder)


def test_too_few_digits_hide_no_mistake(judged, tmp_path):
    reprint(dump_from(mistaken("interleaved"), GROUPED, tmp_path), "%.4f")
    status, shown = judged(tmp_path)
    assert status == 1
    assert re.search("explained by [^.]*interleaved.*allow for only 4 decimals", shown)


def test_weights_of_one_are_not_taken_for_lost_digits(judged, tmp_path):
    dump = random_dump(Config(), seed=1)
    dump.weights["final_norm"].fill_(1)
    results = evaluate(dump, References())
    write_dump(tmp_path, replace(dump, results={**results, "logits": results["logits"] * 1.001}))
    assert judged(tmp_path)[0] == 1


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("g_l1_wv.txt", None, None, r"g_l1_wv.txt: No such file"),
        ("ids.txt", None, None, r"ids.txt: No such file"),
        ("w_embed.txt", r"\S+\s*$", "", r"w_embed.txt: it holds 383 values, but shape 12,32 needs"),
        ("w_lm_head.txt", "32,12", "12,32", r"w_lm_head.txt: its shape is 12,32.*\[in, out\]"),
        ("logits.txt", "#.*", "", r"logits.txt: it does not start with `# shape 8,12`"),
        ("logits.txt", "-4.18033421e-1", "oops", r"logits.txt: line 2: 'oops' is not one number"),
        ("loss.txt", ".+", "2,718", r"loss.txt: line 1: '2,718' is ambiguous"),
        ("ids.txt", r"^\d+", "12", r"ids.txt: value 1 is 12, outside the vocabulary"),
        ("ids.txt", r"^\d+", "-100", r"ids.txt: value 1 is -100, outside the vocabulary"),
        ("targets.txt", r"^\d+", "1.5", r"targets.txt: value 1 is 1.5"),
        ("config.txt", "num_kv_heads 2", "num_kv_heads 3", r"config.txt: num_kv_heads \(3\) must"),
        ("config.txt", "head_dim 16", "head_dim 15", r"config.txt: head_dim must be even"),
        ("config.txt", "seq 4", "seq 0", r"config.txt: seq must be from 1"),
        ("config.txt", "seq 4", "seq 4\nseq 5", r"config.txt: line 12: seq is given twice"),
        ("config.txt", "seq 4", "", r"config.txt: it lacks seq"),
        ("config.txt", "n_heads", "nheads", r"config.txt: line 4: .*Did you mean n_heads"),
        ("config.txt", "eps 1e-5", "eps nan", r"config.txt: line 8: eps must be a finite"),
        ("config.txt", "n_layers 2", "n_layers 1", r"g_l1_attn_norm.txt: .* no such weight"),
        ("config.txt", "n_layers 2", "n_layers 1e12", r"w_l2_attn_norm.txt: No such file"),
        ("config.txt", "vocab 12", "vocab 1e12", r"logits.txt: its shape is 8,12, but config.txt"),
    ],
)
def test_a_bad_dump_names_the_file_and_the_cause(folder, name, old, new, message):
    if old is None:
        (folder / name).unlink()
    else:
        edit(folder / name, lambda text: re.sub(old, new, text, count=1))
    with pytest.raises(hwbench.UsageError, match=message):
        read_dump(folder)


def test_a_huge_configuration_is_refused_before_anything_is_written(tmp_path):
    (tmp_path / "huge.txt").write_text("seq 1e9")
    with pytest.raises(hwbench.UsageError, match=r"huge.txt: this configuration needs about"):
        parity.write(tmp_path / "new", tmp_path / "huge.txt", seed=0)
    assert not (tmp_path / "new").exists()
