"""Outside checks: our model, and `hwbench.record`, against Hugging Face's."""

import pytest
import torch
import yaml

import hwbench
from hwbench.plan.suite_file import read_suite
from hwbench_models.config import Config
from hwbench_models.transformer import References, Transformer

CONFIG = Config(vocab=50, dim=48, n_heads=8, num_kv_heads=2, rope_theta=500.0, batch=2, seq=7)
LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"w{name}": f"self_attn.{name}_proj" for name in "qkvo"},
    **{f"{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    **{f"w_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


@pytest.fixture(scope="module")
def qwen3():
    from transformers import Qwen3Config, Qwen3ForCausalLM

    torch.manual_seed(0)
    model = Qwen3ForCausalLM(
        Qwen3Config(
            vocab_size=CONFIG.vocab,
            hidden_size=CONFIG.dim,
            num_hidden_layers=CONFIG.n_layers,
            num_attention_heads=CONFIG.n_heads,
            num_key_value_heads=CONFIG.num_kv_heads,
            head_dim=CONFIG.head_dim,
            intermediate_size=CONFIG.ffn_hidden,
            rms_norm_eps=CONFIG.eps,
            rope_parameters={"rope_type": "default", "rope_theta": CONFIG.rope_theta},
        )
    )
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=float(weight.dim() == 1), std=0.15)
    return model


def tokens():
    shape = (2, CONFIG.batch, CONFIG.seq)
    return torch.randint(CONFIG.vocab, shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("fused", [True, False])
def test_our_model_agrees_on_logits_and_gradients(qwen3, fused):
    paths = {"embed": "model.embed_tokens", "final_norm": "model.norm", "lm_head": "lm_head"}
    for layer in range(CONFIG.n_layers):
        paths |= {f"l{layer}_{ours}": f"model.layers.{layer}.{LAYER[ours]}" for ours in LAYER}
    theirs = {name: qwen3.get_submodule(path).weight for name, path in paths.items()}
    assert len(theirs) == len(list(qwen3.parameters()))

    def as_ours(name, tensor):
        return (tensor if name == "embed" else tensor.t()).detach().double()

    ids, targets = tokens()
    targets[0, 2] = -100
    their_logits = qwen3(ids).logits.flatten(0, 1)
    their_loss = torch.nn.functional.cross_entropy(their_logits, targets.flatten())
    their_gradients = torch.autograd.grad(their_loss, list(theirs.values()))

    weights = {name: as_ours(name, weight).requires_grad_() for name, weight in theirs.items()}
    model = Transformer(CONFIG, weights, References(), fused)
    logits = model.logits(ids)
    gradients = torch.autograd.grad(model.loss(logits, targets), list(weights.values()))
    assert (logits - their_logits).norm() < 1e-5 * logits.norm()
    for name, ours, other in zip(weights, gradients, their_gradients, strict=True):
        assert (ours - as_ours(name, other)).norm() < 1e-5 * ours.norm(), name


def recorded(path):
    cases = yaml.safe_load(path.read_text())["cases"]
    return [
        (request.case.id, case["calls"])
        for request, case in zip(read_suite(path), cases, strict=True)
    ]


def test_record_counts_the_calls_of_a_real_model(qwen3, tmp_path):
    ids, _ = tokens()
    with hwbench.record(tmp_path / "suite.yaml"):
        qwen3(ids, labels=ids).loss.backward()
    calls = {case.replace(",dtype=float32", ""): n for case, n in recorded(tmp_path / "suite.yaml")}
    assert calls.items() >= {
        ("embedding[vocab=50,dim=48,tokens=14,grad=true]", 1),
        ("rms_norm[rows=14,cols=48,eps=1e-05,grad=true]", 5),
        ("rms_norm[rows=112,cols=16,eps=1e-05,grad=true]", 2),
        ("matmul[m=14,n=64,k=48,grad=true]", 4),
        ("matmul[m=14,n=50,k=48,grad=true]", 1),
        ("attention[batch=2,seq=7,heads=8,kv_heads=2,head_dim=16,grad=true]", 2),
        ("cross_entropy[rows=14,vocab=50,grad=true]", 1),
    }
    assert (
        hwbench.run(backend="cpu", suite=tmp_path / "suite.yaml", test="precision").exit_status == 0
    )


def test_record_sees_each_way_of_writing_an_op_once(tmp_path):
    x, path = torch.ones(3, 4, 8), tmp_path / "suite.yaml"
    with hwbench.record(path), torch.no_grad():
        x @ x.mT, torch.bmm(x, x.mT), torch.addmm(x[0, 0, :4], x[0], x[0].T)
        torch.nn.Linear(8, 5)(x), torch.nn.RMSNorm(8)(x)
        x.softmax(-1), torch.nn.Softmax(2)(x), torch.softmax(x, dim=0)
    assert recorded(path) == [
        ("matmul[m=4,n=4,k=8,dtype=float32]", 7),
        ("softmax[rows=12,cols=8,dtype=float32]", 2),
        ("matmul[m=12,n=5,k=8,dtype=float32]", 1),
        ("rms_norm[rows=12,cols=8,dtype=float32]", 1),
    ]
    assert "# Left out (1x) softmax: it is not over the last axis" in path.read_text()


def test_record_sees_inside_torchs_attention_and_counts_a_wrapped_norm_once(tmp_path):
    class MyRMSNorm(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.rms_norm(x, (32,))

    x, path = torch.ones(2, 8, 32), tmp_path / "suite.yaml"
    with hwbench.record(path), torch.no_grad():
        torch.nn.MultiheadAttention(32, 4, batch_first=True)(x, x, MyRMSNorm()(x=x))
        torch.einsum("bik,bjk->bij", x, x[:, :3]), torch.einsum("...k->k", x)
    assert recorded(path) == [
        ("matmul[m=16,n=32,k=32,dtype=float32]", 4),
        ("matmul[m=8,n=3,k=32,dtype=float32]", 2),
        ("rms_norm[rows=16,cols=32,dtype=float32]", 1),
        ("attention[batch=2,seq=8,heads=4,kv_heads=4,head_dim=8,dtype=float32,causal=false]", 1),
    ]
    assert "# Left out (1x) matmul: the einsum ...k->k" in path.read_text()


def test_record_leaves_an_earlier_file_alone_when_it_sees_nothing(tmp_path):
    path = tmp_path / "suite.yaml"
    path.write_text(earlier := "version: 1\ncases:\n  - {op: softmax, calls: 1}\n")
    with pytest.raises(hwbench.UsageError, match="nothing was recorded"), hwbench.record(path):
        torch.ones(2).sum()
    assert path.read_text() == earlier
