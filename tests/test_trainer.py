"""The trainer, and `hwbench train` as the end-to-end test of a backend."""

import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import hwbench
from hwbench_models.commands import app
from hwbench_models.training import Config, Decoding, Trainer
from hwbench_models.training.corpus import read_text
from hwbench_models.training.randomness import Uniforms
from hwbench_models.training.transfers import counted
from support import command

TOKENS = torch.tensor([[1, 5, 2, 9, 4], [7, 3, 11, 0, 6]])
IDS, TARGETS = TOKENS[:, :-1], TOKENS[:, 1:]
DECODINGS = [Decoding(temperature=0), Decoding(), Decoding(top_k=3), Decoding(top_p=0.8)]
TEXT = "Größe matters,\nsaid the naïve café.\n" * 3


@pytest.fixture
def backend():
    return hwbench.open_backend("cpu")


@pytest.fixture
def train(backend, monkeypatch):
    """The command in this process, on `backend`, whose ops a test may replace."""
    monkeypatch.setattr(hwbench, "open_backend", lambda *_, **__: backend)

    def run(*options):
        arguments = ["train", "--steps", "3", "--tokens", "8", *map(str, options)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, " ".join(result.output.split())

    return run


def test_the_tiny_model_overfits_a_batch(backend):
    trainer = Trainer(backend, lr=1e-2)
    losses = [trainer.step(IDS, TARGETS)[0] for _ in range(60)]
    assert trainer.steps == 60
    assert losses[0] > 2
    assert losses[-1] < 0.01
    trainer.decoding = Decoding(temperature=0)
    assert torch.equal(trainer.generate(IDS[:, :1], 4), TARGETS)


def test_the_learning_rate_changes_between_steps(backend):
    trainer = Trainer(backend, lr=0.0)
    first = trainer.step(IDS, TARGETS)[0]
    trainer.lr = 1e-2
    assert trainer.step(IDS, TARGETS)[0] == first
    assert trainer.step(IDS, TARGETS)[0] < first


def test_generation_repeats_for_a_seed_and_otherwise_carries_on(backend):
    trainer = Trainer(backend, seed=5)
    whole = trainer.generate(IDS, 12)
    assert not torch.equal(trainer.generate(IDS, 12), whole)
    assert not torch.equal(trainer.generate(IDS, 12, seed=6), whole)
    start = trainer.generate(IDS, 5, seed=5)
    rest = trainer.generate(torch.cat([IDS, start], 1), 7)
    assert torch.equal(torch.cat([start, rest], 1), whole)


def test_the_random_numbers_are_splitmix64s():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    uniforms = Uniforms("cpu", 0)
    found = [*uniforms.draw(2).tolist(), *uniforms.draw(1).tolist()]
    assert found == [(word >> 40) / 2**24 for word in published]


def test_a_refused_call_changes_no_state(backend):
    trainer, untouched = (Trainer(backend, lr=1e-2) for _ in range(2))
    for message, call in [
        ("lr must be", partial(setattr, trainer, "lr", -1.0)),
        ("lr must be", partial(setattr, trainer, "lr", math.nan)),
        ("must be a Decoding", partial(setattr, trainer, "decoding", "greedy")),
        ("temperature must be", partial(Decoding, temperature=-1)),
        ("top_p must be", partial(Decoding, top_p=0)),
        ("max_norm must be", partial(Trainer, backend, max_norm=-1)),
        ("vocab must be a whole number", partial(Config, vocab=16.0)),
        ("eps must be a number", partial(Config, eps="1e-5")),
        ("ids has shape", partial(trainer.step, IDS, TOKENS)),
        ("targets must be an int64", partial(trainer.step, IDS, TARGETS.float())),
        ("ids is on meta", partial(trainer.step, IDS.to("meta"), TARGETS)),
        ("prompt is empty", partial(trainer.generate, IDS[:, :0], 1)),
        ("count must be", partial(trainer.generate, IDS, -1, seed=9)),
        ("seed must be", partial(trainer.generate, IDS, 1, seed=0.5)),
    ]:
        with pytest.raises(hwbench.UsageError, match=message):
            call()
    assert (trainer.steps, trainer.lr, trainer.decoding) == (0, 1e-2, Decoding())
    assert trainer.step(IDS, TARGETS) == untouched.step(IDS, TARGETS)
    assert torch.equal(trainer.generate(IDS, 8), untouched.generate(IDS, 8))


@pytest.mark.parametrize("name", ["weight_decay", "max_norm", "temperature", "steps", "weights"])
def test_setting_what_would_have_no_effect_is_an_error(backend, name):
    with pytest.raises(AttributeError, match=name):
        setattr(Trainer(backend), name, 0)


def test_weights_are_loaded_in_place_and_cannot_be_swapped(backend):
    trainer, other = Trainer(backend), Trainer(backend, seed=np.int64(1))
    with pytest.raises(TypeError):
        trainer.weights["embed"] = other.weights["embed"]
    for name, weight in other.weights.items():
        trainer.weights[name].copy_(weight)
    assert trainer.step(IDS, TARGETS) == other.step(IDS, TARGETS)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x[0]),
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x + torch.tensor([1.0, 2.0]),
    ],
)
def test_each_kind_of_transfer_is_counted(read):
    x = torch.ones(2)
    with counted("cpu") as seen:
        read(x * 2)
    assert seen.count == 1


@pytest.mark.parametrize("decoding", DECODINGS, ids=str)
def test_generation_makes_no_host_transfer(backend, decoding):
    trainer = Trainer(backend)
    trainer.decoding = decoding
    with counted("cpu") as seen:
        trainer.generate(IDS, 2, seed=1)
    assert seen.count == 0


@pytest.mark.cuda
@pytest.mark.parametrize("decoding", DECODINGS, ids=str)
def test_a_step_and_a_token_do_not_wait_for_the_device(decoding):
    backend = hwbench.open_backend("cuda")
    trainer, tokens = Trainer(backend, Config(vocab=9000), lr=1e-2), TOKENS.to(backend.device)
    trainer.decoding, ids, targets = decoding, tokens[:, :-1], tokens[:, 1:]
    # These build the kernels, and upload the addresses of the optimiser's tensors.
    first, _ = trainer.step(ids, targets)
    trainer.generate(ids, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        trainer.lr = 5e-3
        loss, norm = trainer.step(ids, targets)
        generated = trainer.generate(ids, 3, seed=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for tensor in (loss, norm, generated))
    assert loss < first


@pytest.mark.slow
@pytest.mark.sim
def test_simulated_kernels_track_the_reference_and_stay_on_the_device():
    done = command("train", "--backend", "npu", "--mode", "sim", "--top-k", 5, "--top-p", 0.9)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tracked the reference for 3 of 3 steps" in done.stdout
    # The first step uploads the addresses of the optimiser's tensors.
    assert re.findall(r"^[23] .* (\d+) *$", done.stdout, re.MULTILINE) == ["0", "0"]
    assert "with 0 host transfers a token" in done.stdout
    assert "tokens/s" not in done.stdout


def test_the_command_learns_a_text(train, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    status, printed = train("--text", tmp_path / "text", "--top-p", 0.7)
    assert status == 0
    assert f"a vocabulary of {len(set(TEXT))}" in printed
    assert "prompt: Größ" in printed
    assert "tokens/s" in printed
    assert "passed: it tracked the reference for 3 of 3 steps" in printed


def with_settings(**changed):
    return lambda right, **arguments: right(**{**arguments, **changed})


def steeper(right, **arguments):
    """Right forwards, and 1% off backwards."""
    y = right(**arguments)
    return y + 0.01 * (y - y.detach())


def climbs_after_step_2(right, grads, step, **arguments):
    if step > 2:
        grads, arguments["lr"] = [-grad for grad in grads], 0.1
    return right(grads=grads, step=step, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "wrong", "options", "finding"),
    [
        ("rope", with_settings(theta=5e3), [], "at step 1 the loss"),
        ("swiglu", steeper, [], "at step 1 the gradient norm .* a backward kernel"),
        ("swiglu", lambda right, **a: right(**a) * math.nan, [], "at step 1 the loss is nan"),
        ("adamw", with_settings(weight_decay=0.0), [], "at step 2"),
        ("adamw", with_settings(step=1), [], "at step 3"),
        ("argmax", lambda right, logits: right(logits=-logits), ["--temperature", 0], "not keep"),
        ("sample", with_settings(top_k=0), ["--top-k", 2], "not keep"),
        ("sample", with_settings(top_p=1.0), ["--top-p", 0.3], "not keep"),
        ("argmax", lambda right, logits: right(logits=-logits), [], "Look at argmax"),
        ("sample", with_settings(top_k=0), [], "top_k=2.* does not keep"),
        ("sample", with_settings(top_p=1.0), [], "top_p=0.25.* does not keep"),
        ("adamw", climbs_after_step_2, ["--steps", 12, "--reference-steps", 2], "the loss rose"),
        ("rope", lambda right, x, theta: x.shap, [], "AttributeError"),
        ("rope", lambda right, x, theta: int("x"), [], "ValueError"),
        ("sample", lambda right, **a: right(**a) + 12, ["--tokens", 1], "not in the vocabulary"),
        ("sample", lambda right, **a: right(**a) + 12, [], "IndexError"),
        ("sample", lambda right, **a: right(**a | {"uniform": torch.rand(1)}), [], "same seed"),
    ],
)
def test_a_wrong_kernel_fails_the_command(train, backend, op, wrong, options, finding):
    torch.manual_seed(0)
    setattr(backend.ops, op, partial(wrong, getattr(backend.ops, op)))
    status, printed = train(*options)
    assert status == 1
    assert re.search(f"failed: .*{finding}", printed)
    assert "passed" not in printed


def test_a_loss_that_rises_for_the_reference_too_is_blamed_on_the_rate(train):
    with pytest.raises(hwbench.UsageError, match="the reference is unstable too"):
        train("--lr", 1, "--steps", 4)


def test_a_missing_op_is_no_failure(train, backend):
    backend.ops._kernels = [kernel for kernel in backend.ops._kernels if kernel.op != "argmax"]
    with pytest.raises(hwbench.UsageError, match=r"cannot run the model: .*argmax"):
        train()


@pytest.mark.parametrize(
    ("lr", "message"),
    [(0, "never changed the weights"), (1e-9, "never changed the weights"), (1e3, "could hide")],
)
def test_settings_that_could_show_no_fault_are_refused(train, lr, message):
    with pytest.raises(hwbench.UsageError, match=message):
        train("--lr", lr)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    corpus = read_text(tmp_path / "text", seq=4)
    assert corpus.spelt(corpus.tokens.tolist()) == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"abcd", "only 4 characters"),
        (b"aaaaaaa", "one character repeated"),
        *((TEXT.encode(encoding), "not UTF-8") for encoding in ("utf-16", "cp1252")),
        ("plain words".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_text_that_cannot_be_learnt_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "story.txt").write_bytes(content)
    with pytest.raises(hwbench.UsageError, match=f"story.txt: .*{message}"):
        read_text(tmp_path / "story.txt", seq=4)
