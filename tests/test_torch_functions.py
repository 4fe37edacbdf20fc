"""`audit`, `routes` and `emulate` of PyTorch modules and functions, and tensor parallelism."""

import functools
import types

import jax
import numpy as np
import pytest
from helpers import BF16, assert_same_bits, changed, line_of, normal, spec

import jnpu
from jnpu import Device, audit, emulate, from_torch, ops

torch = pytest.importorskip("torch")
nn = torch.nn

CURED = Device("toy", 3)
W = torch.tensor(normal(0, 4, 8, 8))


def by_expert(x, undo=True):
    experts, order = x[:, :4].topk(2).indices.ravel().sort()
    ends = torch.histc(experts.int(), 4, 0, 3).cumsum(0, dtype=torch.int32)
    rows = torch._grouped_mm(x[order // 2], W, ends)
    return (rows[order.argsort()] if undo else rows).view(-1, 2, 8).sum(1)


def expert_by_expert(x):
    chosen, total = x[:, :4].argmax(1), torch.zeros_like(x)
    for expert in range(4):
        (rows,) = torch.where(chosen == expert)
        total.index_add_(0, rows, x[rows] @ W[expert])
    return total


def written_through_a_view(x, place):
    y = x.clone()
    before = y.view(-1, 2, 4)
    y[place] = 0
    return before


def checked(x):
    if x.isnan().any():
        raise ValueError
    return x


def two_tests(x):
    first = bool(x[0, 0] > x[-1, 0])
    second = bool((x > 0).any())
    return x * 2 if first and second else x


def split_unsafely(x):
    y = x.clone()
    y.unsafe_split(2, 1)[0].sub_(x[0, 0])
    return y


SEPARATE = {
    "flattened": lambda x: x.view(x.size(0), -1).sum(1),
    "own label": lambda x: x[torch.arange(len(x)), x.argmax(1)],
    "by expert": by_expert,
    "expert by expert": expert_by_expert,
    "column written": lambda x: written_through_a_view(x, (slice(None), 0)),
    "input checked": checked,
    "equal branches": lambda x: (torch.sin if x.max() > 0 else torch.Tensor.sin)(x),
    "running maximum": lambda x: x.cummax(1).values.clamp(min=0),
}
COUPLED = {
    "first sample": lambda x: x - x[:1],
    "flip": lambda x: x.flip(0),
    "sort": lambda x: x.sort(0).values,
    "integer cumsum": lambda x: (x > 0).cumsum(0),
    "place": lambda x: x + torch.arange(x.size(0), device=x.device)[:, None],
    "size": lambda x: x / x.size(0),
    "elements": lambda x: x / x.numel(),
    "numpy place": lambda x: x + torch.from_numpy(np.arange(len(x)))[:, None],
    "never unsorted": lambda x: by_expert(x, undo=False),
    "row written": lambda x: written_through_a_view(x, 0),
    "read and used": lambda x: x / x.max().item(),
    "other branches": lambda x: x.sin() if (x[0, 0] > x[-1, 0]).item() else x.cos(),
    "through numpy": lambda x: x + torch.tensor(x.numpy().cumsum(0)),
    "running maximum of samples": lambda x: x.cummax(0).values,
    "clipped": lambda x: x / max(x.norm().item(), 2.0),
    "read whole": lambda x: x * float(x.cpu().numpy().std()),
    "two tests": two_tests,
    "inside an object": lambda x: types.SimpleNamespace(y=x - x[:1]),
    "input written": lambda x: x.sub_(x[:1].clone()) is None,
    "unsafe split": split_unsafely,
    "storage": lambda x: x[:, :2] + x[:0].as_strided((2,), (1,), 0),
    "dropout": lambda x: nn.functional.dropout(x),
    "batch norm": lambda x: nn.functional.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", [*SEPARATE, *COUPLED])
def test_the_audit_agrees_with_emulation(name):
    fn, x = from_torch((SEPARATE | COUPLED)[name]), normal(0, 12, 8)
    report = audit(fn, x[:4], device=CURED, max_batch=12)
    assert report.ok == (name in SEPARATE), report
    assert all((f.cure, f.source.file) == (None, __file__) for f in report.findings)
    if name == "input written":
        return  # emulate works on a copy.

    def run(x):
        return jax.tree.leaves(emulate(fn, CURED)(x))[0]

    others = (run(x[::-1])[::-1], np.concatenate([run(x[:7]), run(x[7:])]))
    assert any(changed(other, run(x)) for other in others) == (name in COUPLED)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mlp = nn.Sequential(nn.Linear(64, 136), nn.ReLU(), nn.Linear(136, 8))

    def forward(self, x, scale=None):
        y = self.mlp(x)
        return y if scale is None else {"scaled": y * scale}


def test_findings_name_the_module_and_levels_match_it():
    with torch.device("meta"):
        model = nn.Sequential(Block())
    options = {"device": Device("toy", 1), "max_batch": 64}
    report = audit(model, spec(4, 64), **options)
    assert {finding.scope for finding in report.findings} == {"0.mlp.0", "0.mlp.2"}
    assert {finding.source.line for finding in report.findings} == {line_of(Block, "self.mlp(x)")}
    assert all(finding.witness().differs and not finding.own_device for finding in report.findings)
    assert audit(model, spec(4, 64), levels={"mlp": 3}, **options).ok
    assert not audit(model, spec(4, 64), levels={"mlp.0": 3}, **options).ok
    with pytest.raises(jnpu.ArgumentError, match="Did you mean 'mlp'"):
        audit(model, spec(4, 64), levels={"mpl": 3}, **options)
    with pytest.raises(jnpu.ArgumentError, match="meta device"):
        emulate(model, CURED)(normal(0, 4, 64))


def test_emulate_takes_a_bare_module_with_levels_and_keywords():
    model, x = Block(), normal(0, 40, 64)
    cured = emulate(model, CURED)(x)
    assert isinstance(cured, jax.Array)
    assert_same_bits(emulate(model, Device("toy", 1), levels={"mlp": 3})(x), cured)
    assert changed(emulate(model, Device("toy", 1))(x), cured) > 0
    assert_same_bits(emulate(model, CURED)(torch.tensor(x), scale=2), {"scaled": cured * 2})
    options = {"kwargs": {"scale": spec(4, 1)}, "in_axes": {"x": 0, "scale": 0}}
    assert audit(model, spec(4, 64), device=CURED, max_batch=64, **options).ok
    with pytest.raises(jnpu.DtypeError, match="bfloat16"):
        emulate(model.bfloat16(), Device("310p"))(x.astype(BF16))


def test_a_module_is_read_anew_at_each_call_and_an_audit_leaves_it_alone():
    model, x = nn.BatchNorm1d(8), 5 * normal(0, 20, 8)
    audit(model, x, device=CURED)
    assert not model.running_mean.any()
    run = emulate(from_torch(model), CURED)
    training = run(x)
    model.eval()
    expected = ops.batch_norm(
        x, mean=model.running_mean.numpy(), variance=model.running_var.numpy(), device=CURED
    )
    assert_same_bits(run(x), expected)
    assert changed(training, expected) == 1


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = None
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, x, centres=False):
        if self.table is None:
            self.table = torch.arange(8.0).cos()
        if centres:
            self.centre.data = x.mean(0)
        return (x - self.centre) * self.table


def test_what_a_module_stores_is_kept_by_emulate_and_not_by_an_audit():
    model, x = Remembering(), normal(0, 4, 8)
    assert audit(model, x, device=CURED).ok
    assert not audit(model, x, kwargs={"centres": True}, device=CURED).ok
    assert model.table is None
    result = emulate(model, CURED)(x, True)
    assert_same_bits(model.centre.numpy(), ops.mean(x, 0, device=CURED))
    assert_same_bits(result, model(torch.tensor(x)).numpy())


def test_host_names_aten_ops(request):
    # The host's FFT follows the number of threads, and the device runs the host's ops on one.
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    fn, x = from_torch(lambda x: torch.fft.rfft(x).real.lgamma()), normal(0, 4, 8)
    assert_same_bits(emulate(fn, CURED, host=["fft", "lgamma"])(x), fn(x))
    report = audit(fn, x, device=CURED, host=["fft", "lgamma"], check="run")
    assert [entry.op for entry in report.host] == ["fft", "lgamma"]
    with pytest.raises(jnpu.ArgumentError, match="no such aten op"):
        emulate(fn, CURED, host=["fft", "lgamma", "nonsense"])(x)
    with pytest.raises(jnpu.ArgumentError, match="rules="):
        emulate(fn, CURED, rules={"tanh": print})(x)


def test_a_layer_with_a_forward_of_its_own_is_not_cut():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 100

    with pytest.raises(jnpu.UnmodelledOpError, match="not a plain Linear"):
        jnpu.tensor_parallel(nn.Sequential(Scaled(8, 8)), 2, {"0": "rowwise"})


def test_attention_is_one_kernel_with_its_own_finding():
    attend = from_torch(nn.functional.scaled_dot_product_attention)
    q, kv = (spec(1, 8, tokens, 128, dtype=BF16) for tokens in (1, 2048))
    report = audit(attend, q, kv, kv, in_axes=0, device=Device("950", 2))
    assert [(each.axis, each.op, each.cure) for each in report.findings] == [
        ("batch", "attention", 3)
    ]
    large = normal(0, 1, 2, 16, 128).astype("f2") * 60
    assert np.isfinite(emulate(attend, Device("910b", 3))(large, large, large)).all()


def test_a_training_step_races_in_its_embedding():
    table = nn.Embedding(8, 32)

    def gradient(tokens):
        with torch.enable_grad():
            return torch.autograd.grad(table(tokens).sin().sum(), table.weight)

    tokens = np.arange(64) % 8
    report = audit(from_torch(gradient), tokens, device=Device("910b"), check="run")
    assert [(finding.op, finding.cure) for finding in report.findings] == [
        ("embedding_backward", 1)
    ]
    with pytest.raises(jnpu.MissingKeyError):
        emulate(from_torch(gradient), Device("910b"))(tokens)


def test_int64_reaches_the_routes():
    def histogram(ids):
        bins = torch.zeros((len(ids), 100), dtype=torch.long, device=ids.device)
        return bins.scatter_add_(1, ids, torch.ones_like(ids))

    (entry,) = jnpu.routes(from_torch(histogram), spec(4, 16, dtype="int64"), device=Device("910b"))
    assert entry[:3] == ("scatter_add", ("int64",), "aicpu")


def test_the_two_front_ends_do_not_mix():
    fn, x = from_torch(torch.sin), normal(0, 3)
    for transformed in (jax.jit(fn), jax.vmap(emulate(fn, CURED))):
        with pytest.raises(jnpu.ArgumentError, match="under a JAX transformation"):
            transformed(x)
    with pytest.raises(jnpu.ArgumentError, match="from_torch"):
        emulate(torch.sin, CURED)(torch.tensor(x))
    assert_same_bits(fn(x), torch.tensor(x).sin().numpy())


def test_ranks_round_their_parts_and_are_summed_by_the_chip():
    model, x = Block().bfloat16(), normal(0, 5, 64, dtype=BF16)
    plan = {"mlp.0": "colwise", "mlp.2": "rowwise"}
    four = jnpu.tensor_parallel(model, 4, plan)
    assert four.mlp[2].weight is model.mlp[2].weight
    assert list(four.state_dict()) == list(model.state_dict())

    hidden = np.asarray(emulate(model.mlp[:2], CURED)(x))
    weight, bias = (p.detach().float().numpy().astype(BF16) for p in model.mlp[2].parameters())
    parts = zip(np.split(hidden, 4, 1), np.split(weight, 4, 1), [bias, None, None, None])
    ranks = [ops.matmul(a, w, bias=b, transpose_b=True, device=CURED) for a, w, b in parts]
    assert_same_bits(emulate(four, CURED)(x), ops.all_reduce(np.stack(ranks), device=CURED))
    assert changed(emulate(four, CURED)(x), emulate(jnpu.tensor_parallel(model, 1, plan), CURED)(x))
    assert "number of ranks" in " ".join(audit(four, x, device=CURED, max_batch=8).notes)


@pytest.mark.parametrize(
    ("ranks", "plan", "message"),
    [
        (3, {"mlp.2": "rowwise"}, "3 ranks cannot share"),
        (2, {"mpl.*": "rowwise"}, "match Linear layers"),
        (2, None, "no tp_plan"),
        (0, None, "at least 1"),
    ],
)
def test_a_bad_plan(ranks, plan, message):
    with pytest.raises(jnpu.ArgumentError, match=message):
        jnpu.tensor_parallel(Block(), ranks, plan)
