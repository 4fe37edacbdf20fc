"""Primitives that round nothing, and so run on the host as they are."""

import functools
from typing import Any

import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from .._chips.device import Device
from .._dtypes import is_inexact
from .._plan.precision import running_dtype
from .._plan.routing import Route, route_cast, route_op, route_real_div
from .._plan.size_rules import Sizes
from .._walk.frames import Frame, Node
from .._walk.stand_in import StandIn
from .site import Rule

# fmt: off
EXACT = frozenset({
    "abs", "neg", "sign", "floor", "ceil", "round", "rem", "nextafter", "reduce_precision",
    "is_finite", "max", "min", "clamp", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "eq_to",
    "lt_to", "le_to", "and", "or", "xor", "not", "shift_left", "shift_right_logical",
    "shift_right_arithmetic", "clz", "population_count", "mulhi", "real", "imag", "complex", "conj",
    "bitcast_convert_type", "copy", "stop_gradient", "name", "device_put", "sharding_constraint",
    "layout_constraint", "reshard", "optimization_barrier", "xla_metadata_value", "stage", "tie",
    "pvary", "random_seed", "random_wrap", "random_unwrap", "random_fold_in", "random_clone",
    "threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "broadcast_in_dim", "reshape",
    "squeeze", "transpose", "rev", "concatenate", "split", "stack", "unstack", "tile", "pad",
    "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter-min", "scatter-max",
    "iota", "empty", "empty2", "sort", "top_k", "argmax", "argmin", "cummax", "cummin",
    "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor", "reduce_window_max",
    "reduce_window_min", "select_and_gather_add", "all_gather", "all_gather_invariant",
    "all_to_all", "ppermute", "pmax", "pmin", "axis_index", "random_bits", "random_split",
    "debug_callback", "debug_print", "dim_as_value", "platform_index", "new_ref", "get", "swap",
    "freeze", "free_ref",
})
# fmt: on
_ROUNDS_IF_COMPLEX = ("abs", "sign")

FOREIGN = ("pure_callback", "io_callback", "ffi_call", "rng_bit_generator", "rng_uniform")
"""Primitives whose results are the host's own, even without floats."""

# The chip's operator for each primitive, where its route depends on the dtype alone.
_OPERATORS = {
    "add": "add",
    "add_any": "add",
    "sub": "sub",
    "mul": "mul",
    "neg": "neg",
    "abs": "abs",
    "pow": "pow",
    "integer_pow": "pow",
    "max": "maximum",
    "min": "minimum",
    "select_n": "select",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "reduce_sum": "reduce_sum",
    "reduce_max": "reduce_max",
    "reduce_min": "reduce_max",
    "argmax": "argmax",
    "argmin": "argmax",
    "cumsum": "cumsum",
    "scatter-add": "scatter_add",
    "dot_general": "matmul",
    "conv_general_dilated": "conv2d",
}
_SORTS = {"sort": "sort", "top_k": "topk"}
# fmt: off
_COMPUTING = frozenset({
    *_OPERATORS, *_SORTS, "sign", "floor", "ceil", "round", "rem", "nextafter", "is_finite",
    "clamp", "eq_to", "lt_to", "le_to", "cummax", "cummin", "reduce_window_max",
    "reduce_window_min",
})
# fmt: on


def has_floats(node: Node) -> bool:
    return any(is_inexact(getattr(aval, "dtype", bool)) for aval in (*node.inputs, *node.outputs))


def uses_host_generator(node: Node) -> bool:
    """Whether it draws from an rbg key. The host makes those bits, and under vmap from one key."""
    draws = node.name in ("random_bits", "random_split", "random_fold_in")
    return draws and "rbg" in str(node.inputs[0].dtype)


def is_exact(node: Node) -> bool:
    """Whether a primitive that has no rule gives the same bits on every host."""
    if uses_host_generator(node):
        return False
    if isinstance(node.eqn.primitive, StandIn):
        return True
    if node.name in EXACT:
        return node.name not in _ROUNDS_IF_COMPLEX or node.inputs[0].dtype.kind != "c"
    if node.name in FOREIGN:
        return False
    for jaxpr in jaxprs_in_params(node.params):
        for inner in Frame(jaxpr).walk():
            if has_floats(inner) and inner.name not in EXACT and not inner.frames:
                return False
    # These two compute only what their nested program does.
    return node.name in ("reduce", "reduce_window") or not has_floats(node)


def _gather_route(node: Node, device: Device) -> Route:
    operand, indices = node.inputs
    if operand.ndim < 2 or any(size != 1 for size in node.params["slice_sizes"]):
        return route_op("gather", operand.dtype, device)
    sizes = Sizes()
    axes = node.params["dimension_numbers"].start_index_map
    result_shape = node.outputs[0].shape
    if len(axes) == 1 and len(result_shape) == operand.ndim:  # As `take_along_axis` makes it.
        index_bytes = indices.dtype.itemsize
        sizes = Sizes(operand.shape, axes[0], index_shape=result_shape, index_bytes=index_bytes)
    return route_op("gather_elements", operand.dtype, device, sizes)


def _main_operand(node: Node) -> Any:
    return node.inputs[-1 if node.name == "select_n" else 0]


def exact_route(node: Node, device: Device) -> Route | None:
    """Where the chip would run an exact primitive, if its tables have a row for it."""
    name, params = node.name, node.params
    if not node.inputs:
        return None
    operand = _main_operand(node)
    dtype = getattr(operand, "dtype", None)
    if not isinstance(dtype, np.dtype):  # A PRNG key or a token.
        return None
    if name == "convert_element_type":
        return route_cast(dtype, node.outputs[0].dtype, device)
    if name == "div":
        return route_real_div(dtype, dtype, device.soc, mode=1, is_scalar=None)
    if name == "sort":
        sizes = Sizes(operand.shape, params["dimension"], stable=params["is_stable"])
        return route_op("sort", dtype, device, sizes)
    if name == "top_k":
        return route_op("topk", dtype, device, Sizes(operand.shape, k=params["k"]))
    if name == "gather":
        return _gather_route(node, device)
    return route_op(_OPERATORS[name], dtype, device) if name in _OPERATORS else None


def lowered_dtypes(node: Node, device: Device) -> dict[np.dtype, np.dtype]:
    """The dtypes that the precision mode replaces in an exact primitive. Copies keep theirs."""
    if device.precision is None or node.name not in _COMPUTING:
        return {}
    operator = _OPERATORS.get(node.name) or _SORTS.get(node.name, "other")
    route_in = functools.partial(route_op, operator, device=device)
    given = {aval.dtype for aval in node.inputs}
    running = {dtype: running_dtype(dtype, device, route_in) for dtype in given}
    return {dtype: lowered for dtype, lowered in running.items() if lowered != dtype}


def in_lowered_dtypes(node: Node, lowered: dict[np.dtype, np.dtype]) -> Rule:
    """The primitive between casts."""

    def between_casts(*operands: Array, **_: Any) -> list[Array]:
        results = node.bind([x.astype(lowered.get(x.dtype, x.dtype)) for x in operands])
        return [result.astype(aval.dtype) for result, aval in zip(results, node.outputs)]

    return between_casts
