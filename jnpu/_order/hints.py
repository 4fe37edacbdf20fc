"""Two hints to XLA's CPU compiler. They change speed and never bits.

Both are a call that XLA may not inline. Its operands and result travel in tuples, as in the calls
that XLA makes itself for small loops: JAX 0.10 aborts if a bare parameter turns out to be unused.
The attributes are XLA internals, so other platforms, sharded programs and untested JAX versions go
without.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

_TESTED = jax.__version_info__ < (0, 13)

_call_p = Primitive("jnpu_hinted_call")
_call_p.def_abstract_eval(lambda *_, program, one_kernel: program.out_avals[0])


def _lower_inline(context: Any, *values: Any, program: Any, one_kernel: bool) -> Any:
    return mlir.lower_fun(jaxpr_as_fun(program))(context, *values)


def _lower_as_call(context: Any, *values: Any, program: Any, one_kernel: bool) -> Any:
    module, (result,) = context.module_context, context.avals_out
    if getattr(module.axis_context, "num_devices", None) != 1:  # The partitioner takes no tuples.
        return _lower_inline(context, *values, program=program, one_kernel=one_kernel)
    operands = stablehlo.tuple(values)
    results = ir.TupleType.get_tuple(
        [ir.RankedTensorType.get(result.shape, mlir.dtype_to_ir_type(result.dtype))]
    )
    callee = func.FuncOp(
        "hinted", ir.FunctionType.get([operands.type], [results]), visibility="private", ip=module.ip
    )
    module.symbol_table.insert(callee)
    with ir.InsertionPoint(block := callee.add_entry_block()):
        arguments = [stablehlo.get_tuple_element(block.arguments[0], i) for i in range(len(values))]
        func.return_([stablehlo.tuple(_lower_inline(context, *arguments, program=program, one_kernel=False))])
    call = func.CallOp(callee, [operands])
    hints = {"inlineable": "false"} | ({"xla_cpu_small_call": "true"} if one_kernel else {})
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {k: ir.StringAttr.get(v) for k, v in hints.items()}
    )
    return [stablehlo.get_tuple_element(call.result, 0)]


mlir.register_lowering(_call_p, _lower_inline)
if _TESTED:
    mlir.register_lowering(_call_p, _lower_as_call, platform="cpu")


def _identity(x: Array) -> Array:
    return x


def materialize(x: Array) -> Array:
    """Has `x` written to memory, where XLA would fuse a copy of its computation into each consumer.

    `lax.optimization_barrier` does not do this on the CPU in JAX 0.10.
    """
    return _call_p.bind(x, program=jax.make_jaxpr(_identity)(x), one_kernel=False)


def as_one_kernel(fn: Callable[..., Array], *args: Any) -> Array:
    """Compiles `fn`, loops and all, into one single-threaded function.

    It pays where a loop's passes are too short to be worth dispatching. `fn` must not close over
    traced values, and may only slice, reshape and compute elementwise.
    """
    return _call_p.bind(*jax.tree.leaves(args), program=jax.make_jaxpr(fn)(*args), one_kernel=True)
