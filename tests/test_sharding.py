"""Shards stand for ranks: under `shard_map`, on an Explicit mesh, and with Auto shardings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import BF16, assert_same_bits, changed, line_of, normal, spec
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import jnpu
from jnpu import Device, audit, emulate, ops

TOY = Device("toy", 3)
RANKS = jax.devices("cpu")[:2]
AUTO = jax.make_mesh((2,), ("ranks",), (AxisType.Auto,), devices=RANKS)
EXPLICIT = jax.make_mesh((2,), ("ranks",), (AxisType.Explicit,), devices=RANKS)


def sharded(body, in_specs, out_specs):
    return jax.shard_map(body, mesh=AUTO, in_specs=in_specs, out_specs=out_specs)


def placed(x, mesh, *names):
    return jax.device_put(x, NamedSharding(mesh, P(*names)))


def all_reduce_of_eight(parts):
    def body(own):
        return lax.psum(own[0], "ranks")

    mesh = jax.sharding.AbstractMesh((8,), ("ranks",), (AxisType.Auto,))
    return jax.shard_map(body, mesh=mesh, in_specs=P("ranks"), out_specs=P())(parts)


def test_a_ring_changes_with_the_message_size():
    parts = spec(8, 23, 64, dtype=BF16)
    ring, strict = (
        audit(all_reduce_of_eight, parts, device=Device("a3", level), in_axes=1, max_batch=64)
        for level in (1, 2)
    )
    assert (ring.cure, strict.ok) == (2, True)
    (note,) = (note for note in strict.notes if "number of ranks" in note)
    assert f"test_sharding.py:{line_of(all_reduce_of_eight, 'psum')}" in note
    routes = jnpu.routes(all_reduce_of_eight, parts, device=Device("a3"), everything=True)
    assert [entry.op for entry in routes] == ["all_reduce"]


@pytest.mark.parametrize(
    ("body", "ok"),
    [
        (jnp.sin, True),
        (lambda x: x - x.mean(0, keepdims=True), False),
        (lambda x: x + lax.ppermute(x, "ranks", [(0, 1), (1, 0)]), False),
        (lambda x: x + lax.axis_index("ranks").astype(x.dtype), False),
    ],
)
def test_samples_are_followed_into_their_shards(body, ok):
    report = audit(sharded(body, P("ranks"), P("ranks")), spec(4, 6), device=TOY, max_batch=16)
    assert report.ok == ok, report


def test_orders_are_judged_inside_a_shard():
    w = normal(0, 200, 8)
    project = sharded(lambda x: x @ w, P("ranks"), P("ranks"))
    report = audit(project, spec(4, 200), device=Device("toy", 1), max_batch=64)
    assert {finding.op for finding in report.findings} == {"matmul"}
    assert audit(project, spec(4, 200), device=TOY.at_level(report.cure), max_batch=64).ok


def test_a_sum_over_an_explicit_cut_is_partial_sums_and_an_all_reduce():
    x, w = normal(0, 6, 96), normal(1, 96, 8)

    def project(x, w):
        return jnp.dot(x, w, out_sharding=P())

    with jax.set_mesh(EXPLICIT):
        args = placed(x, EXPLICIT, None, "ranks"), placed(w, EXPLICIT, "ranks")
        by_rank = emulate(project, TOY)(*args)
        on_one_chip = emulate(project, TOY, sharding="host")(*args)
        assert "all_reduce" in str(jnpu.routes(project, *args, device=TOY, everything=True))
    halves = [ops.matmul(a, b, device=TOY) for a, b in zip(np.split(x, 2, 1), np.split(w, 2))]
    assert_same_bits(np.asarray(by_rank), np.asarray(ops.all_reduce(np.stack(halves), device=TOY)))
    assert_same_bits(np.asarray(on_one_chip), np.asarray(ops.matmul(x, w, device=TOY)))
    assert changed(by_rank, on_one_chip) > 0


@pytest.mark.usefixtures("everyday_promotion")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jax.nn.softmax(x @ w).cumsum(-1),
        lambda x, w: jnp.where(x > 0, x.prod(1, keepdims=True), x),
        lambda x, w: ops.rms_norm(x, device=TOY),
        jax.grad(lambda x, w: jax.nn.relu(x @ w).max(-1).sum(), 1),
    ],
)
def test_results_keep_their_explicit_shardings(fn):
    with jax.set_mesh(EXPLICIT):
        args = placed(normal(0, 16, 8), EXPLICIT, "ranks"), placed(normal(1, 8, 8), EXPLICIT)
        expected = jax.typeof(jax.jit(fn)(*args))
        assert jax.typeof(emulate(fn, TOY)(*args)) == expected


def test_an_explicit_mesh_can_be_audited():
    with jax.set_mesh(EXPLICIT):
        x = placed(normal(0, 4, 200), EXPLICIT, "ranks")
        reports = [
            audit(lambda x: x.sum(-1), x, device=Device("toy", level), max_batch=64)
            for level in (2, 3)
        ]
    assert [report.cure for report in reports] == [3, None]
    assert reports[1].ok


def test_auto_shardings_are_refused_with_both_ways_out():
    x, w = normal(0, 6, 96), normal(1, 96, 8)
    args = placed(x, AUTO, None, "ranks"), placed(w, AUTO, "ranks")
    ways_out = "shard_map or an Explicit mesh.*sharding='host'"
    with pytest.raises(jnpu.UnmodelledOpError, match=ways_out):
        emulate(jnp.dot, TOY)(*args)
    with pytest.raises(jnpu.UnmodelledOpError, match=ways_out):
        audit(jnp.dot, *args, device=TOY, in_axes=(0, None))
    on_one_chip = emulate(jnp.dot, TOY, sharding="host")(*args)
    assert_same_bits(np.asarray(on_one_chip), np.asarray(ops.matmul(x, w, device=TOY)))
    assert_same_bits(np.asarray(emulate(jnp.negative, TOY)(args[0])), -x)
