import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, F32, line_of, normal, spec
from jax import lax

import jnpu
from jnpu import Device, audit, ops

TOY, CURED = Device("toy", 1), Device("toy", 3)


def project(w, x):
    hidden = jnp.tanh(x)
    return hidden @ w


def summary(report):
    return [(finding.axis, finding.op, finding.cure) for finding in report.findings]


@pytest.mark.parametrize(
    ("chip", "cure", "switch"), [("ascend910b", 3, 257), ("ascend950", 2, 257)]
)
def test_a_row_alone_and_in_a_batch(chip, cure, switch):
    args = spec(9216, 512, dtype=BF16), spec(4, 9216, dtype=BF16)
    report = audit(project, *args, device=Device(chip, 1), in_axes=(None, 0), check=["batch"])
    (finding,) = report.findings
    assert (finding.op, finding.source.line, finding.sizes, finding.cure) == (
        "matmul",
        line_of(project, "@"),
        (switch - 1, switch),
        cure,
    )
    witness = finding.witness()
    assert witness.left.dtype == BF16
    assert witness.comparison.changed > 0.5
    assert audit(project, *args, device=Device(chip, cure), in_axes=(None, 0)).ok


@pytest.mark.parametrize(
    ("chip", "k", "size"), [("ascend910b", 4096, 129), ("ascend950", 2048, 9472)]
)
def test_copies_of_one_row(chip, k, size):
    options = {"in_axes": (None, 0), "check": "position", "max_batch": 10_000}
    (finding,) = audit(
        project, spec(k, 256), spec(2, k), device=Device(chip, 1), **options
    ).findings
    assert (finding.source.line, finding.sizes, finding.rows, finding.cure) == (
        line_of(project, "@"),
        (size, size),
        (0, size - 1),
        2,
    )
    assert audit(project, spec(k, 256), spec(2, k), device=Device(chip, 2), **options).ok


def test_the_embedding_gradient_is_blamed_on_the_lookup():
    def loss(table, tokens, weights):
        rows = table[tokens]
        return (rows * weights).sum()

    args = spec(8, 32), spec(512, dtype="int32"), spec(512, 32)
    (finding,) = audit(jax.grad(loss), *args, device=Device("ascend910b"), check=("run",)).findings
    assert (finding.axis, finding.op, finding.source.line, finding.cure) == (
        "run",
        "embedding_backward",
        line_of(loss, "table[tokens]"),
        1,
    )
    assert finding.witness().differs
    assert audit(jax.grad(loss), *args, device=Device("ascend950"), check=("run",)).ok


@pytest.mark.parametrize(("chip", "switch"), [("ascend910b", 240), ("ascend950", 360)])
def test_a_switch_far_from_the_sizes_tried(chip, switch):
    def route(x, level=2):
        return ops.softmax(x, device=Device(chip, level))

    (finding,) = audit(route, normal(0, 4, 8), device=Device(chip, 2), max_batch=12_000).findings
    assert (finding.source.line, finding.switches, finding.cure) == (
        line_of(route, "softmax"),
        (switch, 32 * switch + 1),
        3,
    )
    assert finding.witness().differs
    (below,) = audit(route, spec(4, 8), device=Device(chip, 2), max_batch=switch - 1).findings
    assert (below.basis, below.cure) == ("unpromised", 3)
    assert audit(lambda x: route(x, 3), spec(4, 8), device=Device(chip, 3)).ok


W = normal(0, 6, 6)


def through_a_reference(x):
    ref = jax.new_ref(x)
    ref[0] = ref[-1]
    return ref[...]


SEPARATE = {
    "merged and split": lambda x: (x.reshape(-1, 6) @ W).reshape(x.shape),
    "time major": lambda x: (x.swapaxes(0, 1).reshape(-1, 6) @ W).reshape(4, -1, 6),
    "own label": lambda x: x[jnp.arange(x.shape[0]), x[:, 0].argmax(-1) % 4],
    "own slot": lambda x: x.at[jnp.arange(x.shape[0]), x[:, 0].argmax(-1) % 4].set(1.0),
    "take along": lambda x: jnp.take_along_axis(x, jnp.argsort(x), -1),
    "doubled": lambda x: jnp.subtract(*jnp.split(jnp.sin(jnp.concatenate([x, 2 * x])), 2)),
    "scan over time": lambda x: lax.scan(
        lambda h, row: (jnp.tanh(h @ W + row),) * 2, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1)
    ),
    "map over samples": lambda x: lax.map(lambda sample: sample.sum(), x),
    "own loop": jax.vmap(lambda x: lax.while_loop(lambda v: v.sum() < 9, lambda v: v + 1, x)),
    "per-sample gradients": jax.vmap(jax.grad(lambda x: jnp.tanh(x @ W).max())),
    "own key": jax.vmap(lambda x: jax.random.normal(jax.random.key(x.argmax()), (3,))),
    "convnet": jax.vmap(
        jax.grad(
            lambda x: nn.max_pool(
                lax.conv(x[None, None], W[None, None, :2, :2], (1, 1), "SAME")[0, 0, ..., None],
                (2, 2),
            ).sum()
        )
    ),
    "numpy mask": lambda x: (
        jnp.where(np.ones((len(x), 4, 6), bool), x, 0) + np.tile(W[:4], (len(x), 1, 1))
    ),
    "unused statistic": lambda x: (x.mean(), x)[1],
    "padded rows": lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (2, 0, 1)]),
    "pooled rows": lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 2, 3), (1, 1, 1), "SAME"),
    "convolved rows": lambda x: lax.conv(x, W[:4, :4, None], (1,), "SAME"),
    "dead in a gradient": lambda x: jax.value_and_grad(lambda y: jnp.sin(y).sum())(x)[1],
    "added back": lambda x: (
        jnp.zeros_like(x[:, 0]).at[jnp.repeat(jnp.arange(len(x)), 4)].add(x.reshape(-1, 6))
    ),
    "ops": lambda x: ops.attention(
        x[:, None], x[:, None], ops.rms_norm(x, device=CURED)[:, None], device=CURED, causal=True
    ),
}
COUPLED = {
    "statistics": lambda x: x - x.mean(0, keepdims=True),
    "maximum": lambda x: x / x.max(),
    "first sample": lambda x: x - x[:1],
    "scrambled": lambda x: x.reshape(4, -1).sum(0),
    "wrong unflatten": lambda x: x.swapaxes(0, 1).reshape(-1, 6) + x.reshape(-1, 6),
    "prefix": lambda x: x.cumsum(0),
    "reversed": lambda x: x[::-1],
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "sorted": lambda x: jnp.sort(x, 0),
    "pairs": lambda x: x[:, 0] @ x[:, 0].T,
    "other samples": lambda x: x[x[:, 0].argmax(-1)],
    "sliced samples": lambda x: jax.vmap(
        lambda i: lax.dynamic_index_in_dim(x, i, allow_negative_indices=False)
    )(x[:, 0].argmax(-1)),
    "numpy index": lambda x: x[:, 0, 0] + np.arange(len(x), dtype=F32),
    "one row written": lambda x: x.at[0].set(0.0),
    "size": lambda x: x / x.shape[0],
    "index": lambda x: x[:, 0, 0] + jnp.arange(x.shape[0], dtype=F32),
    "one key": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
    "chip's key": lambda x: x + jnpu.random.stateless_random_normal_v2(x.shape, 0, 0, device=CURED),
    "shared branch": lambda x: lax.cond((x > 0).all(), jnp.sin, jnp.cos, x),
    "shared loop": lambda x: lax.while_loop(lambda v: v.min() < 0, lambda v: v + 1, x),
    "carried": lambda x: lax.scan(
        lambda total, sample: (total + sample,) * 2, jnp.zeros((4, 6)), x
    )[1],
    "padded batch": lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "pooled batch": lambda x: lax.reduce_window(x, 0.0, lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "convolved batch": lambda x: (
        lax.conv(x.T, W[:4, :4, None] * np.ones((1, 1, 3), F32), (1,), "SAME").T
    ),
    "top of the batch": lambda x: x + lax.top_k(x.T, 1)[0].T,
    "size in a constant": lambda x: x * np.float32(len(x) ** -0.5),
    "size in a nested call": lambda x: jax.jit(lambda y: y * float(len(y) > 20))(x),
    "through a reference": lambda x: through_a_reference(x),
    "op over the batch": lambda x: ops.softmax(x, 0, device=CURED),
}


@pytest.mark.parametrize("name", [*SEPARATE, *COUPLED])
def test_the_batch_is_followed(name):
    report = audit((SEPARATE | COUPLED)[name], spec(4, 4, 6), device=CURED, max_batch=40)
    assert report.ok == (name in SEPARATE), report
    for finding in report.findings:
        assert (finding.cure, finding.source.file) == (None, __file__)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x @ W if x.shape[0] > 100 else (x[..., None] * W[None]).sum(1),
        lambda x: x @ W if x.shape[0] == 4 else (x[..., None] * W[None]).sum(1),
        lambda x: x / jnp.sqrt(x) if x.shape[0] == 1 else x * lax.rsqrt(x),
        lambda x: jnp.einsum("bi,ij,jk->bk", x, W, W[:, :4]),
        lambda x: x[:, len(x) % 3],
        lambda x: x ** len(x),
    ],
)
def test_code_that_looks_at_the_batch_size_is_a_finding(fn):
    (finding,) = audit(fn, spec(4, 6), device=CURED).findings
    assert (finding.cure, finding.axis) == (None, "batch")


def test_equal_ops_on_two_lines_are_each_blamed():
    def fn(w, x):
        first = x @ w
        second = first @ w
        third = ops.matmul(second, w, device=TOY)
        return ops.matmul(third, w, device=TOY)

    report = audit(fn, spec(64, 64), spec(2, 64), device=TOY, in_axes=(None, 0), max_batch=32)
    assert [source.line for source in report.by_line()] == [
        line_of(fn, "first =") + i for i in range(4)
    ]


def test_a_race_and_the_ring_behind_it():
    def fn(x):
        return jax.vmap(lambda part: lax.psum(part, "ranks"), 1, axis_name="ranks")(x)

    report = audit(fn, spec(3, 8, 64, dtype=BF16), device=Device("910b"), max_batch=16)
    assert summary(report) == [
        ("run", "all_reduce", 1),
        ("position", "all_reduce", 2),
        ("batch", "all_reduce", 2),
    ]
    assert all(finding.witness().differs for finding in report.findings)
    assert (
        audit(fn, spec(3, 8, 64), device=Device("910_93", 3, hccl=True), max_batch=16).cure is None
    )


def test_a_cure_can_be_confirmed_on_one_scope():
    def fn(w, x):
        with jax.named_scope("mlp"):
            return project(w, x)

    options = {"device": TOY, "in_axes": (None, 0), "max_batch": 64}
    report = audit(fn, spec(200, 70), spec(2, 200), **options)
    assert {finding.scope for finding in report.findings} == {"mlp"}
    with pytest.raises(AssertionError, match="Level 3 cures all"):
        jnpu.assert_consistent(fn, spec(200, 70), spec(2, 200), **options)
    assert "jnpu assumes so" in str(
        jnpu.assert_consistent(
            fn, spec(200, 70), spec(2, 200), levels={"mlp": report.cure}, **options
        )
    )


def test_a_matmul_too_large_to_run_still_has_a_witness():
    report = audit(
        project,
        spec(8192, 28672, dtype=BF16),
        spec(1, 2048, 8192, dtype=BF16),
        device=Device("910b"),
        in_axes=(None, 0),
        max_batch=8,
    )
    assert summary(report) == [
        ("position", "matmul", 2),
        ("run", "matmul", 1),
        ("batch", "matmul", 3),
    ]
    assert report.findings[0].witness().differs


def everything(w, x):
    with jax.named_scope("<script>"):
        return jnp.fft.fft(project(w, x)).real, jnp.argsort(x.astype(int))


def test_reports_as_text_html_and_json():
    report = audit(
        everything,
        spec(200, 70),
        spec(2, 200),
        device=TOY,
        in_axes=(None, 0),
        host=["fft"],
        max_batch=64,
    )
    for expected in (
        "not a real chip",
        "batch sizes 1 to 64",
        "aicpu: sort(int32)",
        "not checked",
        "host: fft",
        "test_audit.py",
    ):
        assert expected in " ".join(str(report).split())
        assert expected in report._repr_html_()
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    assert jnpu.Report.from_json(report.to_json()) == report
    with pytest.raises(jnpu.ArgumentError, match="format 3"):
        jnpu.Report.from_json(json.dumps(json.loads(report.to_json()) | {"format": 3}))
    with pytest.raises(jnpu.UnmodelledOpError, match="fft"):
        audit(everything, spec(200, 70), spec(2, 200), device=TOY, in_axes=(None, 0))


def test_a_stored_report_of_format_1_opens_whole():
    text = (Path(__file__).parent / "data" / "report_format_1.json").read_text()
    stored = json.loads(text)
    report = jnpu.Report.from_json(text)
    opened = json.loads(report.to_json())
    for old, new in zip(stored.pop("findings"), opened["findings"], strict=True):
        assert new | old == new
    assert opened | stored == opened | {"format": 1}
    assert "what the vendor promises" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "in_axes must say"),
        ({"in_axes": (0,)}, "does not match"),
        ({"in_axes": (None, 2)}, "axis 2"),
        ({"in_axes": (0, 0)}, r"sizes are \[2, 6\]"),
        ({"in_axes": (0, None)}, "but not at 5"),
        ({"in_axes": (None, 0), "check": ("row",)}, "must name some of"),
        ({"in_axes": (None, 0), "max_batch": 10**9}, "past the limit"),
        ({"in_axes": (None, 0), "device": Device("310p")}, "allow_fp16"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(jnpu.Error, match=message):
        audit(project, spec(6, 3), spec(2, 6), **{"device": TOY} | options)
