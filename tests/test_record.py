"""`jnpu.record` and `jnpu.overflows` on JAX functions, and the comparison of recordings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F16, F32, assert_same_bits, line_of, normal, spec, spiced
from jax import lax

import jnpu
from jnpu import Device, ops

TOY, A2, OLD = Device("toy", 1), Device("ascend910b", 1), Device("ascend310p", 1)
W, X = normal(0, 2, 64, 64) / 8, normal(1, 6, 8, 64)


def layers(w, x):
    def layer(x, w):
        with jax.named_scope("scale"):
            x = x * 0.7
        with jax.named_scope("mix"):
            y = x.reshape(-1, 64) @ w  # mixes
        return jnp.tanh(y).reshape(x.shape), y[0, 0]

    return lax.scan(layer, x, w)[0]


def with_every_loop(x):
    _, doubled = lax.scan(lambda total, row: (total + row, total * 2), x[0], x, reverse=True)
    grown = jax.vmap(lambda v: lax.while_loop(lambda v: v < 9, lambda v: v * 1.5 + 3, v))(x[0])
    return doubled, lax.cond(x[0, 0] > 0, jnp.exp, jnp.sin, grown)


def test_a_recording_has_each_pass_of_a_loop_with_its_line_and_scope():
    run = jnpu.record(layers, W, X, device=TOY)
    assert [(op.op, op.scope) for op in run] == [
        ("mul", "scale"),
        ("matmul", "mix"),
        ("tanh", ""),
    ] * 2
    assert run[1].source.line == line_of(layers, "# mixes")
    assert_same_bits(
        run[1].values[0], ops.matmul(run[0].values[0].reshape(-1, 64), W[0], device=TOY)
    )
    assert_same_bits(run.result, jnpu.emulate(layers, TOY)(W, X))


def test_every_kind_of_control_flow_gives_what_emulate_gives():
    x = normal(0, 3, 4)
    assert_same_bits(
        jnpu.record(with_every_loop, x, device=A2).result, jnpu.emulate(with_every_loop, A2)(x)
    )


def test_a_race_in_a_backward_pass_is_found_between_keys():
    def loss(table):
        return (table[np.arange(64) % 2] * spiced(0, (64, 8), F32)).sum()  # looks up

    table, racing = np.ones((2, 8), F32), Device("ascend910b")
    first, second, again = (
        jnpu.record(jax.grad(loss), table, device=racing, key=k) for k in (0, 1, 0)
    )
    found = jnpu.compare(first, second).first
    assert (found.backward, found.inputs_equal) == (True, True)
    assert found.source.line == line_of(loss, "# looks up")
    assert jnpu.compare(first, again)
    assert_same_bits(second.result, jnpu.emulate(jax.grad(loss), racing, key=1)(table))


def test_the_first_op_to_differ_with_the_batch_is_the_one_that_the_audit_names():
    def parting(device):
        alone, among = (jnpu.record(layers, W, x, device=device) for x in (X[5:], X))
        assert not jnpu.compare(alone, among, sample=0)
        assert (
            jnpu.compare(among, alone, sample=-1).equal
            == jnpu.compare(alone, among, sample=5).equal
        )
        return jnpu.compare(alone, among, sample=5)

    found = parting(TOY)
    blamed = jnpu.audit(layers, W, X, device=TOY, in_axes=(None, 0)).findings
    assert (found.first.op, found.first.source) in {(each.op, each.source) for each in blamed}
    assert found.first.inputs_equal
    assert [op.inputs_equal for op in found.ops[:3]] == [True, True, False]
    assert found.ops[0].error == 0 < found.first.error < 1e-5
    assert parting(TOY.at_level(3)).first is None


def test_the_common_part_is_found_where_tokens_and_samples_share_an_axis():
    cured = TOY.at_level(3)
    whole = jnpu.record(layers, W, X, device=cured)
    assert jnpu.compare(jnpu.record(layers, W, X[:, :5], device=cured), whole)
    assert jnpu.compare(jnpu.record(layers, W, X[2:4, :5], device=cured), whole, sample=2)
    assert not jnpu.compare(jnpu.record(layers, W, X[:, 1:6], device=cured), whole)


def test_a_copy_of_the_sample_elsewhere_in_the_batch_hides_nothing():
    copies = np.repeat(X[:1], 6, 0)
    alone, among = (jnpu.record(layers, W, x, device=TOY) for x in (np.repeat(X[:1], 2, 0), copies))
    assert jnpu.compare(alone, among, sample=4).first.op == "matmul"


def test_rows_that_are_sorted_by_expert_are_still_matched():
    device = TOY.at_level(3)

    def experts(w, x):
        weights, chosen = ops.moe_gate(x[:, :2], 1, device=device)
        rows, places, sizes = ops.moe_permute(x, chosen, 2, device=device)
        return ops.moe_unpermute(
            ops.grouped_matmul(rows, w, sizes, device=device), places, weights, device=device
        )

    tokens = X.reshape(-1, 64)
    among = jnpu.record(experts, W, tokens, device=device)
    assert jnpu.compare(jnpu.record(experts, W, tokens[40:], device=device), among, sample=40)
    other = jnpu.compare(jnpu.record(experts, -W, tokens[40:], device=device), among, sample=40)
    assert (other.first.op, other.first.inputs_equal) == ("grouped_matmul", False)


def test_the_host_is_matched_with_a_chip():
    host, chip = (jnpu.record(layers, W, X, device=device) for device in (None, TOY))
    assert jnpu.compare(host, chip).first.op == "matmul"
    np.testing.assert_allclose(host.result, layers(W, X), atol=1e-5)


def test_a_difference_outside_the_recorded_scopes_still_shows_in_the_result():
    def last_differs(x):
        with jax.named_scope("early"):
            x = x + 1
        return x * x

    runs = [
        jnpu.record(last_differs, F16.type(300), device=each, scopes="early") for each in (A2, OLD)
    ]
    assert [len(run) for run in runs] == [1, 1]
    assert jnpu.compare(*runs).first.op == "result"


def test_what_cannot_be_recorded_or_compared_is_refused():
    def endless(x):
        return lax.scan(lambda x, _: (x + 1, None), x, length=10**9)

    with pytest.raises(jnpu.LimitError, match="scopes="):
        jnpu.record(endless, X, device=A2)
    with pytest.raises(jnpu.LimitError, match="max_bytes"):
        jnpu.record(
            lambda x: lax.while_loop(lambda x: True, jnp.sin, x), X, device=A2, max_bytes=10**5
        )
    with pytest.raises(jnpu.ArgumentError, match="Did you mean 'mix'"):
        jnpu.record(layers, W, X, device=TOY, scopes=["mixx"])
    with pytest.raises(jnpu.ArgumentError, match="needs values"):
        jnpu.record(jnp.exp, spec(3), device=A2)
    with pytest.raises(jnpu.ArgumentError, match="device is None"):
        jnpu.record(jnp.exp, X, device=None, levels={"mix": 3})
    run, alone = (jnpu.record(layers, W, x, device=TOY) for x in (X, X[5:]))
    for other, sample, message in [
        (run, 1, "differ in size"),
        (alone, 6, "do not fit"),
        (jnpu.record(jnp.exp, X, device=TOY), 0, "no op in common"),
        (X, 0, "two recordings"),
    ]:
        with pytest.raises(jnpu.ArgumentError, match=message):
            jnpu.compare(run, other, sample=sample)


def with_a_hot_layer(w, x):
    for name, gain in (("cool", 1), ("hot", 4000), ("after", 1e-3)):
        with jax.named_scope(name):
            x = x @ (w * gain)  # multiplies
    return x


@pytest.mark.parametrize(("device", "kind"), [(A2, "inf"), (OLD, "saturated")])
def test_the_hot_layer_is_named_and_what_it_passes_on_is_not(device, kind):
    w, x = W[0].astype(F16), (10 * X[0]).astype(F16)
    (found,) = result = jnpu.overflows(with_a_hot_layer, w, x, device=device)
    assert (found.op, found.scope, found.kind) == ("matmul", "hot", kind)
    assert found.source.line == line_of(with_a_hot_layer, "# multiplies")
    cool = ops.matmul(x, w, device=A2)
    assert found.count == np.isinf(ops.matmul(cool, w * F16.type(4000), device=A2)).sum() > 0
    assert result.headroom["hot"].factor == 0
    assert result.headroom["cool"].factor == 65504 / float(np.abs(cool).max())
    assert not jnpu.overflows(with_a_hot_layer, w, x / 100, device=device)


@pytest.mark.parametrize(
    ("fn", "x", "device", "expected"),
    [
        (lambda x: x / x, [0, 1], A2, [("nan", 1)]),
        (lambda x: x / x, [0, 1], OLD, [("saturated", 1)]),  # It gives 0.
        (lambda x: x + 0, [np.finfo(F32).max], OLD, []),
        (lambda x: x + x, [-np.inf, 3e38, 3e38], A2, [("inf", 2)]),
        (lambda x: ops.log_softmax(x, device=A2), [-np.inf, 1], A2, []),
        (lambda x: ops.softmax(x, device=A2), [-np.inf, -np.inf], A2, [("nan", 2)]),
        (lambda x: x.astype(F16), [1e5, 1], A2, [("inf", 1)]),
        (
            lambda x: x @ (x * 1e-9),
            [1e5, 1],
            Device("310p", 1, allow_fp16=True),
            [("saturated", 1)],
        ),
        (lambda x: x * x, [300, 1], Device("310p", 1, precision="fp16"), [("saturated", 1)]),
        (lambda x: lax.scan(lambda c, v: (c, v * v), 0, x)[1], [1e30, 1, 1e30], A2, [("inf", 2)]),
    ],
)
def test_only_what_is_new_counts(fn, x, device, expected):
    found = jnpu.overflows(fn, np.float32(x), device=device)
    assert [(each.kind, each.count) for each in found] == expected


def test_drift_draws_each_ops_error():
    runs = [jnpu.record(layers, W, X, device=device) for device in (TOY, TOY.at_level(3))]
    found = jnpu.compare(*runs)
    ax = jnpu.plot.drift(found)
    assert list(ax.lines[0].get_ydata()) == [op.error for op in found.ops]
    assert "matmul in mix" in ax.get_title()
    jnpu.plot.pyplot.close(ax.figure)
