"""Everything that lies outside JAX's documented interface, or differs between its versions.

Nothing here falls back quietly: tests/test_compat.py fails when one of these stops working.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func as func_dialect
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir, partial_eval

from ._dtypes import Spec

Aval = Any
"""JAX's abstract value: the shape, dtype and sharding of an array."""

# Types


def abstract(spec: Spec) -> Aval:
    """Unlike a `jax.ShapeDtypeStruct`, this keeps its 64 bits while a function is traced."""
    return jax.core.ShapedArray(spec.shape, spec.dtype)


def result_aval(spec: Spec, operands: Sequence[Aval]) -> Aval:
    """The type of a result that varies over the same `shard_map` axes as its operands."""
    widest = max(operands, key=lambda aval: len(aval.mat.varying))
    sharding = widest.sharding.update(spec=jax.P())
    return jax.core.ShapedArray(
        spec.shape, spec.dtype, sharding=sharding, manual_axis_type=widest.mat
    )


def without_variance(aval: Aval) -> Aval:
    """The type that a value has in a `shard_map` that does not track what varies between shards."""
    if not getattr(aval, "mat", None) or not aval.mat.varying:
        return aval
    return aval.update(manual_axis_type=aval.mat.update(varying=frozenset()))


def weakly_typed(x: Array) -> Array:
    """`x`, promoting as a Python number does."""
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


# Equations


def bind_with(eqn: JaxprEqn, inputs: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Runs an equation's primitive here, with these parameters."""
    primitive = eqn.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> list[Any]:
    """Runs an equation in the mesh, and with the settings, that it was traced with."""
    with eqn.ctx.manager:
        return bind_with(eqn, inputs, eqn.params)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def without_dead_code(program: Any) -> Any:
    """A closed jaxpr without what reaches none of its results. It keeps all its inputs."""
    jaxpr = program.jaxpr
    pruned, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return ClosedJaxpr(pruned, program.consts)


def is_reference(aval: Aval) -> bool:
    """Whether this is the type of a mutable `jax.Ref`."""
    return isinstance(aval, jax.ref.AbstractRef)


def high_level_body(eqn: JaxprEqn) -> Any:
    """The program that a high-level primitive stands for. JAX 0.12 traces `searchsorted` to one."""
    lowered: Any = eqn.primitive.to_lojax
    avals = [atom.aval for atom in eqn.invars]
    return jax.make_jaxpr(lambda *operands: lowered(*operands, **eqn.params))(*avals)


class Sharded(NamedTuple):
    """The arguments of the `jax.shard_map` call that made an equation."""

    mesh: Any
    axis_names: frozenset[str]
    in_specs: tuple[jax.P, ...]
    out_specs: tuple[jax.P, ...]


def shard_map_arguments(eqn: JaxprEqn) -> Sharded:
    params = eqn.params
    return Sharded(
        params["mesh"],
        frozenset(params["newly_manual_axes"]),
        tuple(params["in_specs"]),
        tuple(params["out_specs"]),
    )


def trace_beside(
    eqn: JaxprEqn, fn: Callable[..., Any], avals: Sequence[Aval], axes: dict[str, int]
) -> Any:
    """Traces `fn` in the mesh in which `eqn` was traced, with the named `axes` of these sizes."""
    if axes:  # jnpu runs a `shard_map` that it has entered without tracking what varies.
        avals = list(map(without_variance, avals))
    with eqn.ctx.manager:
        return jax.make_jaxpr(fn, axis_env=list(axes.items()))(*avals)


# Source lines and scopes


class Names(NamedTuple):
    """What encloses an equation: `jax.named_scope` names, and transformations such as "jvp"."""

    scopes: tuple[str, ...] = ()
    transformations: tuple[str, ...] = ()


def enclosing_names(eqn: JaxprEqn) -> Names:
    stack = eqn.source_info.name_stack.stack
    return Names(
        tuple(entry.name for entry in stack if type(entry).__name__ == "Scope"),
        tuple(entry.name for entry in stack if type(entry).__name__ == "Transform"),
    )


def name_stack(eqn: JaxprEqn, outer: Any = None) -> Any:
    """JAX's record of the names round an equation, within the `outer` one of its caller."""
    own = eqn.source_info.name_stack
    return own if outer is None else outer + own


def source_context(names: Any, traceback: Any) -> contextlib.AbstractContextManager[Any]:
    """What is bound in this context has that `name_stack`, and the lines of `traceback`."""
    stack = source_info_util.current_name_stack() + names
    return source_info_util.user_context(traceback, name_stack=stack)


def first_frame(traceback: Any, wanted: Callable[[str], bool]) -> tuple[CodeType, int] | None:
    """The code and the line of the innermost frame whose file is `wanted`."""
    for code, offset in zip(*traceback.raw_frames()):
        if wanted(code.co_filename):
            return code, traceback.code_addr2line(code, offset)
    return None


# Lowering


def lower_inline(context: Any, fn: Callable[..., Array], values: Sequence[Any]) -> Any:
    """Lowers `fn` on each device's own shard, where it need not track what varies between them."""
    plain = [abstract(Spec.of(aval)) for aval in context.avals_in]
    lower = mlir.lower_fun(fn, multiple_results=False)
    return lower(context.replace(avals_in=plain), *values)


def runs_on_one_device(context: Any) -> bool:
    return getattr(context.module_context.axis_context, "num_devices", None) == 1


@contextlib.contextmanager
def _function(context: Any, argument: Any, result: Any) -> Iterator[tuple[Any, Any]]:
    """Adds a private function to the module, and emits its body from its one argument."""
    func: Any = func_dialect  # Its type stubs lack the constructors that it has.
    module = context.module_context
    signature = ir.FunctionType.get([argument], [result])
    callee = func.FuncOp("hinted", signature, visibility="private", ip=module.ip)
    module.symbol_table.insert(callee)
    block = callee.add_entry_block()
    with ir.InsertionPoint(block):
        yield callee, block.arguments[0]


def lower_as_call(context: Any, fn: Callable[..., Array] | None, values: Sequence[Any]) -> Any:
    """Lowers to a call that XLA may not inline on a CPU: of `fn`, as one kernel, or of nothing.

    The operands and the result travel in tuples, as in the calls that XLA makes itself for small
    loops: JAX 0.10 aborts if a bare parameter turns out to be unused.
    """
    func: Any = func_dialect
    (aval,) = context.avals_out
    result = ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))
    operands = stablehlo.tuple(values)
    with _function(context, operands.type, ir.TupleType.get_tuple([result])) as (callee, packed):
        unpacked = [stablehlo.get_tuple_element(packed, i) for i in range(len(values))]
        results = unpacked if fn is None else lower_inline(context, fn, unpacked)
        func.return_([stablehlo.tuple(results)])
    hints: dict[str, ir.Attribute] = {"inlineable": ir.StringAttr.get("false")}
    if fn is not None:
        hints["xla_cpu_small_call"] = ir.StringAttr.get("true")
    call = func.CallOp(callee, [operands])
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(hints)
    return [stablehlo.get_tuple_element(call.result, 0)]
