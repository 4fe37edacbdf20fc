"""One test for each thing that jnpu takes from outside JAX's documented interface."""

import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import F32, assert_same_bits, line_of, normal, spec
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jnpu import Device, _compat, ops
from jnpu._dtypes import Spec
from jnpu._order.hints import as_one_kernel, materialize

CPUS = jax.devices("cpu")
MESH = jax.make_mesh((2,), ("ranks",), (jax.sharding.AxisType.Auto,), devices=CPUS)
X = normal(0, 4)


def equation(fn, *args):
    return jax.make_jaxpr(fn)(*args).eqns[-1]


def sharded(fn, **options):
    return jax.shard_map(
        fn, mesh=MESH, in_specs=jax.P("ranks"), out_specs=jax.P("ranks"), **options
    )


def inside_shard_map(fn):
    return equation(sharded(fn), X).params["jaxpr"].eqns[-1]


def test_every_function_is_named_here():
    functions = inspect.getmembers(_compat, inspect.isfunction)
    names = [name for name, fn in functions if fn.__module__ == _compat.__name__]
    text = Path(__file__).read_text()
    assert [name for name in names if name[0] != "_" and f"_compat.{name}" not in text] == []


def test_abstract_keeps_64_bits():
    wide = Spec((3,), np.dtype("float64"))
    widen = Primitive("widen")
    widen.def_abstract_eval(lambda x: _compat.abstract(wide))
    assert Spec.of(equation(widen.bind, X).outvars[0].aval) == wide
    assert jax.eval_shape(lambda x: x, np.zeros(3)).dtype == F32


def test_result_aval_varies_as_its_operands_do():
    varying, fixed = inside_shard_map(jnp.sin).invars[0].aval, jax.typeof(X)
    result = _compat.result_aval(Spec((5, 6), F32), [fixed, varying])
    assert (result.shape, result.mat.varying) == ((5, 6), {"ranks"})
    assert not _compat.result_aval(Spec((5, 6), F32), [fixed]).mat.varying


def test_without_variance():
    varying = inside_shard_map(jnp.sin).invars[0].aval
    assert "{V:ranks}" in str(varying)
    assert str(_compat.without_variance(varying)) == "float32[2]"


def test_weakly_typed():
    x = jnp.asarray(X)
    assert [jax.typeof(y).weak_type for y in (x, _compat.weakly_typed(x))] == [False, True]
    assert (_compat.weakly_typed(x) * jnp.ones(4, "float16")).dtype == "float16"


def test_bind_with_runs_plain_and_nested_primitives():
    cubed = equation(lambda x: lax.integer_pow(x, 2), X)
    assert _compat.bind_with(cubed, [jnp.float32(2)], {"y": 3}) == [8]
    relu = equation(jax.nn.relu, X)  # Its parameters become functions again.
    assert_same_bits(_compat.bind_with(relu, [X], relu.params), [np.maximum(X, 0)])


def test_bind_restores_the_settings_of_the_trace():
    def draw(key):
        return jax.random.bits(key, (4,))

    key, usual = jax.random.key(0), jax.threefry_partitionable.value
    with jax.threefry_partitionable(not usual):
        traced, expected = equation(draw, key), draw(key)
    assert_same_bits(_compat.bind(traced, [key]), [expected])
    assert (_compat.bind_with(traced, [key], traced.params)[0] != expected).all()


def test_scan_counts():
    def fn(w, xs):
        return lax.scan(lambda c, x: ((c[0] * w, c[1] + x), x), (w, xs[0]), xs)

    assert _compat.scan_counts(equation(fn, X[0], X)) == (1, 2)


def test_without_dead_code_keeps_every_input():
    program = jax.make_jaxpr(lambda x, y: (jnp.cos(y), jnp.sin(x))[1])(X, X)
    pruned = _compat.without_dead_code(program)
    assert [eqn.primitive.name for eqn in program.eqns] == ["cos", "sin"]
    assert ([eqn.primitive.name for eqn in pruned.eqns], len(pruned.in_avals)) == (["sin"], 2)


def test_is_reference():
    read = equation(lambda x: jax.new_ref(x)[...], X)
    avals = read.invars[0].aval, read.outvars[0].aval
    assert [_compat.is_reference(aval) for aval in avals] == [True, False]


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="searchsorted is a plain function here")
def test_high_level_body():
    args = jnp.arange(4.0), jnp.array([0.5, 2.5])
    program = jax.make_jaxpr(jnp.searchsorted)(*args)
    (eqn,) = (eqn for eqn in equations(program.jaxpr) if "hi_primitive" in eqn.primitive.name)
    body = _compat.high_level_body(eqn)
    assert jax.extend.core.jaxpr_as_fun(body)(*args)[0].tolist() == [1, 3]


def test_shard_map_arguments():
    found = _compat.shard_map_arguments(equation(sharded(jnp.sin), X))
    assert dict(found.mesh.shape) == {"ranks": 2}
    assert found[1:] == ({"ranks"}, (jax.P("ranks"),), (jax.P("ranks"),))


def test_trace_beside_sees_the_equations_mesh():
    eqn = inside_shard_map(jnp.sin)
    meshes = []

    def fn(x):
        meshes.append(jax.sharding.get_abstract_mesh())
        return jnp.tile(x, lax.axis_size("ranks"))

    program = _compat.trace_beside(eqn, fn, [eqn.invars[0].aval], {"ranks": 2})
    assert (program.out_avals[0].shape, meshes[0].manual_axes) == ((4,), ("ranks",))
    assert jax.sharding.get_abstract_mesh().empty


def scoped(x):
    with jax.named_scope("block"), jax.named_scope("attn"):
        return lax.sin(x)


def test_enclosing_names():
    assert _compat.enclosing_names(equation(lax.sin, X)) == ((), ())
    assert _compat.enclosing_names(equation(scoped, X)) == (("block", "attn"), ())
    backward = _compat.enclosing_names(equation(jax.grad(scoped), X[0]))
    assert backward == (("block", "attn"), ("transpose", "jvp"))


def test_name_stack_joins_the_callers():
    own = _compat.name_stack(equation(scoped, X))
    assert str(own) == "block/attn"
    assert str(_compat.name_stack(equation(jax.named_scope("mlp")(lax.sin), X), own)) == (
        "block/attn/mlp"
    )


def this_file(name):
    return name == __file__


def test_first_frame():
    traceback = equation(scoped, X).source_info.traceback
    assert _compat.first_frame(traceback, this_file) == (scoped.__code__, line_of(scoped, "sin"))
    assert _compat.first_frame(traceback, lambda name: False) is None


def test_source_context_hands_on_the_scopes_and_the_line():
    original = equation(scoped, X)

    def again(x):
        with _compat.source_context(_compat.name_stack(original), original.source_info.traceback):
            return lax.cos(x)

    copy = equation(again, X)
    assert _compat.enclosing_names(copy).scopes == ("block", "attn")
    assert _compat.first_frame(copy.source_info.traceback, this_file)[0] is scoped.__code__


def on_one_cpu(fn, *shape):
    place = jax.NamedSharding(jax.sharding.Mesh(CPUS[:1], ("one",)), jax.P())
    return jax.jit(fn).lower(jax.ShapeDtypeStruct(shape, F32, sharding=place))


def test_lower_inline_and_runs_on_one_device():
    alone = []

    def lower(context, *values):
        alone.append(_compat.runs_on_one_device(context))
        return _compat.lower_inline(context, lambda x: x + jnp.ones(x.shape), values)

    increment = Primitive("increment")
    increment.def_abstract_eval(lambda x: x)
    mlir.register_lowering(increment, lower)
    spread = jax.device_put(X, jax.NamedSharding(MESH, jax.P("ranks")))
    assert_same_bits(jax.jit(increment.bind)(X), X + 1)
    assert_same_bits(jax.jit(increment.bind)(spread), X + 1)
    assert_same_bits(jax.jit(sharded(increment.bind))(X), X + 1)
    assert alone == [True, False, False]


# Both hints are made by _compat.lower_as_call.


def test_materialize_keeps_xla_from_fusing():
    def compiled(hint):
        return on_one_cpu(lambda x: hint(x * x) + 1, 4096).compile()

    def fuses(program):
        bodies = program.as_text().split("\n\n")
        return any(" multiply(" in body and " add(" in body for body in bodies)

    assert [fuses(compiled(hint)) for hint in (lambda x: x, materialize)] == [True, False]


def test_as_one_kernel_compiles_a_loop_into_one_function():
    def loop(x):
        return lax.fori_loop(0, 50, lambda _, y: y[::-1] * 2, x)

    def hinted(x):
        return as_one_kernel(loop, Spec.of(x), x)

    # Left alone, XLA makes one kernel of some loops by itself.
    only_when_asked = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}

    def dispatched(fn):
        """Whether the entry holds the loop, and whether it calls one kernel."""
        program = on_one_cpu(fn, 2**16).compile(only_when_asked)
        assert program(np.ones(2**16, F32))[0] == 2.0**50
        entry = program.as_text().partition("\nENTRY")[2]
        return " while(" in entry, bool(re.search(r' call\(.*xla_cpu_small_call="true"', entry))

    assert [dispatched(fn) for fn in (loop, hinted)] == [(True, False), (False, True)]


def test_the_ops_carry_the_hints_on_a_cpu_only():
    def fn(x):
        device = Device("ascend910b")
        return ops.matmul(ops.softmax(x, device=device), x, transpose_b=True, device=device)

    text = on_one_cpu(fn, 2, 300).as_text()
    assert '{inlineable = "false"}' in text
    assert 'xla_cpu_small_call = "true"' in text
    elsewhere = jax.jit(fn).trace(spec(2, 300)).lower(lowering_platforms=("cuda",))
    assert "inlineable" not in elsewhere.as_text()
