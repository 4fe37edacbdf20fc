"""Hints to XLA's CPU compiler. They change speed and never bits.

`materialize` and `as_one_kernel` are a call that XLA may not inline. Its operands and result travel
in tuples, as in the calls that XLA makes itself for small loops: JAX 0.10 aborts if a bare parameter
turns out to be unused. The attributes are XLA internals, so other platforms, sharded programs and
untested JAX versions go without.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func as func_dialect
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from .._dtypes import BF16, I32, Spec
from .._numerics.rounding import bits, from_bits

func: Any = func_dialect  # Its type stubs lack the constructors that it has.
_TESTED = jax.__version_info__ < (0, 13)

_call_p = Primitive("jnpu_hinted_call")
_call_p.def_abstract_eval(lambda *_, fn, result: jax.core.ShapedArray(*result))


def _lower_inline(context: Any, *values: Any, fn: Any, result: Spec) -> Any:
    return values if fn is None else mlir.lower_fun(fn, multiple_results=False)(context, *values)


def _lower_as_call(context: Any, *values: Any, fn: Any, result: Spec) -> Any:
    module = context.module_context
    if getattr(module.axis_context, "num_devices", None) != 1:  # The partitioner takes no tuples.
        return _lower_inline(context, *values, fn=fn, result=result)
    operands = stablehlo.tuple(values)
    results = ir.TupleType.get_tuple(
        [ir.RankedTensorType.get(result.shape, mlir.dtype_to_ir_type(result.dtype))]
    )
    callee = func.FuncOp(
        "hinted",
        ir.FunctionType.get([operands.type], [results]),
        visibility="private",
        ip=module.ip,
    )
    module.symbol_table.insert(callee)
    with ir.InsertionPoint(block := callee.add_entry_block()):
        arguments = [stablehlo.get_tuple_element(block.arguments[0], i) for i in range(len(values))]
        func.return_([stablehlo.tuple(_lower_inline(context, *arguments, fn=fn, result=result))])
    call = func.CallOp(callee, [operands])
    hints = {"inlineable": "false"} | ({"xla_cpu_small_call": "true"} if fn else {})
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
        {k: ir.StringAttr.get(v) for k, v in hints.items()}
    )
    return [stablehlo.get_tuple_element(call.result, 0)]


mlir.register_lowering(_call_p, _lower_inline)
if _TESTED:
    mlir.register_lowering(_call_p, _lower_as_call, platform="cpu")


def materialize(x: Array) -> Array:
    """Has `x` written to memory, where XLA would fuse a copy of its computation into each consumer.

    `lax.optimization_barrier` does not do this on the CPU in JAX 0.10.
    """
    return _call_p.bind(x, fn=None, result=Spec.of(x))


def as_one_kernel(fn: Callable[..., Array], result: Spec, *args: Any) -> Array:
    """Compiles `fn`, loops and all, into one single-threaded function.

    It pays where a loop's passes are too short to be worth dispatching. `fn` must not close over
    traced values, and may only slice, reshape and compute elementwise.
    """
    return _call_p.bind(*args, fn=fn, result=result)


def read_slice(x: Array, corner: Sequence[Any], sizes: Sequence[int]) -> Array:
    """`lax.dynamic_slice` for use in a loop."""
    corner = [jnp.asarray(index, I32) for index in corner]
    if x.dtype != BF16:
        return lax.dynamic_slice(x, corner, sizes, allow_negative_indices=False)
    # XLA would widen all of a bfloat16 array before the loop. Tied to the index, it is read in place.
    x, corner = lax.optimization_barrier((x, corner))
    return from_bits(lax.dynamic_slice(bits(x), corner, sizes, allow_negative_indices=False), BF16)
