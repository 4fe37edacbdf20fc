import gc
import logging
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from helpers import BF16, F32, assert_same_bits, changed, line_of, normal, spec
from jax import lax
from jax.extend.core import Primitive

import jnpu
from jnpu import Device, emulate, ops
from jnpu._dispatch.dispatch import dispatch
from jnpu._dispatch.settings import Settings
from jnpu._emulate.pieces import Cutter
from jnpu._walk.frames import Frame

TOY = Device("toy", 1)
TOKENS = np.random.default_rng(0).integers(0, 8, 512).astype(np.int32)


def lookup_loss(table, tokens, weights):
    return (table[tokens] * weights).sum()


def runs_differ(fn, device, *args):
    first, again, second = (
        jax.tree.leaves(emulate(fn, device, key=key)(*args)) for key in (0, 0, 1)
    )
    assert_same_bits(first, again)
    return any(map(changed, first, second))


def test_the_embedding_gradient_races_on_the_910b_at_level_0():
    args = normal(0, 8, 32), TOKENS, normal(1, 512, 32)
    verdicts = [
        runs_differ(jax.grad(lookup_loss), Device(*where), *args)
        for where in (("910b", 0), ("910b", 1), ("950", 0))
    ]
    assert verdicts == [True, False, False]
    with pytest.raises(
        jnpu.MissingKeyError, match=f"embedding_backward(?s:.*):{line_of(lookup_loss, 'return')}"
    ):
        emulate(jax.grad(lookup_loss), Device("910b"))(*args)


def test_spare_cache_slots():
    def attend(q, k, v):
        return jax.nn.softmax(jnp.where(jnp.arange(len(k)) < 400, k @ q / 8, -jnp.inf)) @ v

    q, k, v = normal(0, 64), normal(1, 8192, 64), normal(2, 8192, 64)
    shares = [
        changed(
            *(emulate(attend, Device("ascend910b", level))(q, k[:n], v[:n]) for n in (512, 8192))
        )
        for level in (2, 3)
    ]
    assert shares[0] > 0.3
    assert shares[1] == 0


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda a, b, x: a * x + b * x, [np.array(value, F32) for value in (1e20, -1e20, 1e10)]),
        (
            lambda a, b: jnp.dot(a, b, preferred_element_type=F32),
            [normal(0, 1, 9216, dtype=BF16), normal(1, 9216, 512, dtype=BF16)],
        ),
        (jnp.matmul, [np.tile(normal(0, 1, 4096), (512, 1)), normal(1, 4096, 256)]),
        (jax.grad(lookup_loss), [normal(0, 8, 32), TOKENS, normal(1, 512, 32)]),
    ],
)
def test_the_host_does_not_leak_in(fn, args):
    emulated = emulate(fn, Device("ascend910b"), key=jax.random.key(3))
    eager = emulated(*args)
    assert eager.ndim or eager == 0
    assert_same_bits(jax.jit(emulated)(*args), eager)
    assert_same_bits(jax.vmap(emulated)(*(x[None] for x in args))[0], eager)


def scatter_kinds(fn, *args):
    found = jnpu.plans(emulate(fn, Device("toy"), key=0), *args)
    return [(plan.op, plan.races) for plan in found if plan.route.op == "scatter_add"]


LABELS, LOGITS = TOKENS[:6], normal(0, 6, 8)


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (jax.grad(lambda x, y: x[jnp.arange(6), y].sum()), "unique_scatter"),
        (jax.grad(lambda x, y: x[np.arange(6), y].sum()), "unique_scatter"),
        (jax.grad(jax.jit(lambda x, y: x[jnp.arange(6), y].sum())), "unique_scatter"),
        (jax.grad(lambda x, y: jnp.take_along_axis(x, y[:, None], 1).sum()), "unique_scatter"),
        (
            jax.grad(lambda x, y: jax.vmap(lambda row, label: row[label])(x, y).sum()),
            "unique_scatter",
        ),
        (jax.grad(lambda x, y: x[np.array([3, 0, 5])].sum()), "unique_scatter"),
        (lambda x, y: x.at[y].add(x, unique_indices=True), "unique_scatter"),
        (jax.grad(lambda x, y: x[np.array([3, 0, 3])].sum()), "embedding_backward"),
        (jax.grad(lambda x, y: x[y].sum()), "embedding_backward"),
        (lambda x, y: jax.ops.segment_sum(x, y, 8), "index_add"),
        (lambda x, y: x.at[jnp.arange(6) + 3].add(x, mode="clip"), "index_add"),
        (lambda x, y: x.at[y % 6, y].add(1.0), "index_put"),
        (lambda x, y: x[0].at[y].add(1.0), "index_put"),
    ],
)
def test_scatter_add_is_classified(fn, kind):
    assert scatter_kinds(fn, LOGITS, LABELS) == [(kind, kind != "unique_scatter")]


@pytest.mark.parametrize("chip", ["ascend910b", "ascend910_93", "ascend950"])
def test_a_scatter_of_single_elements_races_on_every_chip(chip):
    def fn(x, updates):
        return x.at[TOKENS].add(updates)

    args = normal(0, 8), normal(1, 512)
    assert [runs_differ(fn, Device(chip, level), *args) for level in (0, 1)] == [True, False]
    expected = reference.scatter(args[0], TOKENS, args[1], range(512))
    assert_same_bits(emulate(fn, Device(chip, 1))(*args), expected)
    with pytest.raises(jnpu.MissingKeyError, match="index_put"):
        emulate(fn, Device(chip))(*args)


def test_the_last_duplicate_wins():
    x, index, updates = normal(0, 8, 3), TOKENS, normal(1, 512, 3)
    expected = x.copy()
    for i, update in zip(index, updates):
        expected[i] = update
    assert_same_bits(emulate(lambda x, index: x.at[index].set(updates), TOY)(x, index), expected)


@pytest.mark.parametrize("loop", ["unrolled", "scan", "while", "cond"])
def test_each_racing_op_gets_its_own_key(loop):
    updates = normal(0, 512, 32)

    def once(*_):
        return jax.ops.segment_sum(jnp.asarray(updates), TOKENS, 8)

    def twice():
        if loop == "scan":
            return lax.map(once, jnp.arange(2))
        if loop == "while":
            return lax.while_loop(
                lambda s: s[0] < 2,
                lambda s: (s[0] + 1, s[1].at[s[0]].set(once())),
                (0, jnp.zeros((2, 8, 32))),
            )[1]
        return jnp.stack(
            [
                lax.cond(jnp.ones(()) > 0, once, lambda: jnp.zeros((8, 32)))
                if loop == "cond"
                else once(),
                once(),
            ]
        )

    raced, ordered = (emulate(twice, Device("toy", level), key=0)() for level in (0, 1))
    assert changed(raced[0], raced[1]) > 0.3
    assert changed(ordered[0], ordered[1]) == 0


def test_an_op_without_a_key_takes_the_runs():
    def fn(x):
        return ops.index_add(x, TOKENS, normal(0, 512, 4), device=Device("ascend950"))

    assert runs_differ(fn, TOY, normal(1, 8, 4))


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


def awkward_loss(params, tokens):
    x = params["table"][tokens]
    x, _ = lax.scan(
        lambda x, w: (jax.checkpoint(lambda x: jax.nn.gelu(x @ w))(x) + x, None),
        x,
        params["layers"],
    )
    x = lax.cond(x[0, 0] > 0, jax.nn.relu, jnp.sin, halved_gradient(x))
    x = ops.rms_norm(x, params["layers"][0, 0], device=Device("toy"))
    return -jax.nn.log_softmax(x @ params["table"].T)[jnp.arange(len(tokens)), tokens].mean()


@pytest.mark.slow
def test_grad_commutes_with_emulate():
    params, device = {"table": normal(0, 8, 40), "layers": normal(1, 2, 40, 40) / 6}, Device("toy")
    inside = emulate(jax.value_and_grad(awkward_loss), device, key=5)(params, TOKENS[:50])
    assert_same_bits(
        jax.value_and_grad(emulate(awkward_loss, device, key=5))(params, TOKENS[:50]), inside
    )
    assert_same_bits(
        jax.jit(jax.value_and_grad(emulate(awkward_loss, device, key=5)))(params, TOKENS[:50]),
        inside,
    )
    assert (
        changed(
            emulate(jax.grad(awkward_loss), device, key=6)(params, TOKENS[:50])["table"],
            inside[1]["table"],
        )
        > 0
    )


def test_grad_commutes_with_emulate_on_a_small_model():
    def loss(table, w):
        return jnp.tanh(table[TOKENS[:50]] @ w).sum()

    args, device = (normal(0, 8, 40), normal(1, 40, 3) / 6), Device("toy")
    inside = emulate(jax.grad(loss), device, key=5)(*args)
    assert_same_bits(jax.grad(emulate(loss, device, key=5))(*args), inside)
    assert changed(emulate(jax.grad(loss), device, key=6)(*args), inside) > 0


def test_gradients_reach_closed_over_values_and_second_order():
    x = normal(0, 40)

    def outer(wrap):
        return jax.grad(lambda w: jax.grad(lambda v: wrap(lambda y: jnp.tanh(y @ w) * v)(x))(w[0]))(
            normal(1, 40) / 9
        )

    np.testing.assert_allclose(outer(lambda f: emulate(f, TOY)), outer(lambda f: f), rtol=1e-4)


def test_a_thousand_keys_trace_once():
    chex.clear_trace_counter()
    gradient = jax.grad(chex.assert_max_traces(lookup_loss, n=1))
    args = jax.device_put((normal(0, 8, 32), TOKENS, normal(1, 512, 32)))
    results = {
        np.asarray(emulate(gradient, Device("ascend910b"), key=run)(*args)).tobytes()
        for run in range(1000)
    }
    assert len(results) == 1000


def test_static_leaves_pass_in_and_out():
    def fn(batch, *, mode, times):
        return {
            "y": batch["x"] * times if mode == "scale" else batch["x"],
            "mode": mode,
            "none": None,
        }

    for times in (0.0, -0.0, 2):
        result = emulate(fn, TOY)({"x": np.ones(2, F32), "name": {1, 2}}, mode="scale", times=times)
        assert (result["mode"], result["none"]) == ("scale", None)
        assert_same_bits(result["y"], np.full(2, times, F32))


def test_numpy_default_dtypes_act_as_in_plain_jax():
    def fn(x, tokens):
        return jnp.tanh(x[tokens] @ x.T)

    x, tokens = np.random.default_rng(0).normal(size=(5, 3)), np.arange(4)
    assert_same_bits(
        emulate(fn, TOY)(x, tokens), emulate(fn, TOY)(x.astype(F32), tokens.astype(np.int32))
    )


def scoped(x, w):
    with jax.named_scope("block"):
        with jax.named_scope("attn"):
            inner = jax.jit(jnp.matmul)(x, w)
        return inner, x @ w


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ({}, (1, 1)),
        ({"attn": 3}, (3, 1)),
        ({"block": 3}, (3, 3)),
        ({"block": 3, "block/attn": 0}, (0, 3)),
    ],
)
def test_levels_by_scope(levels, expected, caplog):
    x, w = normal(0, 2, 200), normal(1, 200, 70)
    with caplog.at_level(logging.INFO, "jnpu"):
        results = emulate(scoped, TOY, levels=levels)(x, w)
    assert_same_bits(
        results, tuple(ops.matmul(x, w, device=Device("toy", level)) for level in expected)
    )
    assert [message.partition(" (")[0] for message in caplog.messages] == [
        f"node {scope}/matmul: deterministic={int(level > 0)}, level={level}"
        for scope, level in zip(("block/attn", "block"), expected)
    ]
    assert (changed(*results) > 0) == (len(set(expected)) > 1)


def test_a_misspelt_scope_is_an_error():
    with pytest.raises(jnpu.ArgumentError, match="Did you mean 'attn'"):
        emulate(scoped, TOY, levels={"atn": 3})(normal(0, 2, 3), normal(1, 3, 2))


def spectrum(x):
    return jnp.fft.fft(x * 2).real


def test_an_unmodelled_primitive_is_an_error_unless_left_to_the_host():
    x = normal(0, 8)
    with pytest.raises(
        jnpu.UnmodelledOpError,
        match=rf"fft.*host=\['fft'\](?s:.*)test_emulate.py:{line_of(spectrum, 'return')}",
    ):
        emulate(spectrum, TOY)(x)
    assert_same_bits(emulate(spectrum, TOY, host=["fft"])(x), spectrum(x))


@pytest.mark.parametrize("fn", [jnp.exp, lambda x: x @ x, jnp.max])
def test_a_refused_dtype_is_an_error(fn):
    with pytest.raises(jnpu.DtypeError, match=r"Ascend310P3.*bfloat16(?s:.*)test_emulate.py"):
        emulate(fn, Device("ascend310p"))(normal(0, 4, dtype=BF16))


def test_users_add_rules():
    kernel = Primitive("my_kernel")
    kernel.def_abstract_eval(lambda x, *, scale: x.update(shape=x.shape[:-1]))
    rules = {
        kernel: lambda device, x, *, scale: (x * scale).sum(-1),
        "tanh": lambda device, x, **_: jnp.tanh(x) * device.level * 2,
    }
    x = normal(0, 3, 100)
    result = emulate(lambda x: (kernel.bind(x, scale=2.0), jnp.tanh(x)), TOY, rules=rules)(x)
    assert_same_bits(result, (ops.sum(x * 2, -1, device=TOY), emulate(jnp.tanh, TOY)(x) * 2))


def test_a_rule_for_no_primitive_is_an_error():
    def run(name):
        return emulate(jax.nn.sigmoid, TOY, rules={name: lambda device, x, **_: x})(F32.type(3))

    assert run("logistic") == 3
    with pytest.raises(jnpu.ArgumentError, match="sigmoid"):
        run("sigmoid")


def test_a_dropped_function_frees_its_weights():
    def layer(value):
        w = jnp.full((8, 8), value)
        emulated = emulate(lambda x: x @ w, TOY)
        emulated(jnp.ones((1, 8)))
        return emulated, weakref.ref(w)

    kept, held = layer(0.0)
    dropped = [layer(float(value))[1] for value in range(1, 4)]
    jax.clear_caches()
    gc.collect()
    assert [ref() is None for ref in (held, *dropped)] == [False, True, True, True]
    assert not kept(jnp.ones((1, 8))).any()


def normalised(x, w):
    h = x @ w
    scale = lax.rsqrt(jnp.square(h.astype(F32)).mean(-1, keepdims=True))
    return h.astype(F32) * scale, h


@pytest.mark.parametrize(
    ("switch", "message", "marker"),
    [(jax.debug_nans, r"\(nan\).* mul", "return"), (jax.debug_infs, r"\(inf\).* matmul", "x @ w")],
)
def test_jaxs_debug_switches_name_the_op_that_overflows(switch, message, marker):
    x, w = normal(0, 4, 64, dtype="float16"), normal(1, 64, 64, dtype="float16") * 20
    emulated, line = emulate(normalised, Device("ascend910b")), line_of(normalised, marker)
    assert np.isnan(emulated(x * 300, w)[0]).any()
    with switch(True):
        assert np.isfinite(emulated(x, w)[0]).all()
        with pytest.raises(FloatingPointError, match=f"{message}(?s:.*)test_emulate.py:{line}"):
            emulated(x * 300, w)


# A machine may have one GPU, but conftest.py asks for two CPU devices.
MESH = jax.make_mesh((2,), ("ranks",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))


def test_psum_over_a_mapped_axis_is_an_all_reduce():
    x = normal(0, 8, 23, 4, dtype=BF16)
    expected = ops.all_reduce(x, device=TOY)

    def psum(x):
        return lax.psum(x, "ranks")

    assert_same_bits(emulate(jax.vmap(psum, axis_name="ranks"), TOY)(x)[3], expected)
    assert_same_bits(jax.vmap(emulate(psum, TOY), axis_name="ranks")(x)[3], expected)
    assert changed(expected, ops.all_reduce(x, device=Device("toy", 3))) > 0


@pytest.mark.parametrize("inside", [True, False])
def test_collectives_under_shard_map(inside):
    x, w = normal(0, 2, 6, 40), normal(1, 40, 5)

    def body(x, w):
        y = lax.scan(lambda y, _: (y * 3, None), x[0] @ w, length=2)[0]
        return lax.psum(y, "ranks"), lax.psum_scatter(y, "ranks", tiled=True)

    def sharded(fn):
        return jax.shard_map(
            fn, mesh=MESH, in_specs=(jax.P("ranks"), jax.P()), out_specs=(jax.P(), jax.P("ranks"))
        )

    results = (emulate(sharded(body), TOY) if inside else jax.jit(sharded(emulate(body, TOY))))(
        x, w
    )
    expected = ops.all_reduce(
        np.stack([np.asarray(ops.matmul(part, w, device=TOY)) * 3 * 3 for part in x]), device=TOY
    )
    assert_same_bits(results, (expected, expected))


def test_unrolled_layers_compile_each_kernel_once_and_keep_their_bits_and_keys():
    def model(weights, x):
        for number in range(len(weights)):
            x = jnp.tanh(x @ weights[number]) * (1 + number / 64)
            x = x.at[np.arange(len(x)) % 2].add(x)
        return x

    def run(layers, wrap=lambda fn: fn, key=0):
        args = normal(0, layers, 16, 16) / 4, normal(1, 9, 16)
        return wrap(emulate(model, Device("toy"), key))(*args)

    assert_same_bits(run(7), run(7, jax.jit))
    assert changed(run(7), run(7, key=1)) > 0

    frame = Frame(jax.make_jaxpr(model)(spec(40, 16, 16), spec(9, 16)))
    dispatched = dispatch(frame, Settings.of(Device("toy")))
    pieces = Cutter(dispatched).cut(dispatched.program)
    matmuls = [piece.run for piece in pieces if piece.program.steps[0].node.name == "dot_general"]
    assert (len(matmuls), len(set(matmuls))) == (40, 1)
