"""Primitives that round nothing, and so run on the host as they are."""

import numpy as np
from jax.extend.core import jaxprs_in_params

from .._chips.device import Device
from .._dtypes import is_inexact
from .._plan.routing import Route, route_cast, route_op, route_real_div
from .._walk.frames import Frame, Node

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
    "debug_callback", "debug_print", "dim_as_value", "platform_index",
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


def exact_route(node: Node, device: Device) -> Route | None:
    """Where the chip would run an exact primitive, if its tables have a row for it."""
    name, params = node.name, node.params
    if not node.inputs:
        return None
    operand = node.inputs[-1 if name == "select_n" else 0]
    dtype = getattr(operand, "dtype", None)
    if not isinstance(dtype, np.dtype):  # A PRNG key or a token.
        return None
    if name == "convert_element_type":
        return route_cast(dtype, node.outputs[0].dtype, device.soc)
    if name == "div":
        return route_real_div(dtype, dtype, device.soc, mode=1, is_scalar=None)
    if name == "sort":
        axis = params["dimension"]
        return route_op("sort", dtype, device, operand.shape, axis, stable=params["is_stable"])
    if name == "top_k":
        return route_op("topk", dtype, device, operand.shape, k=params["k"])
    if name == "gather":
        elements = operand.ndim > 1 and all(size == 1 for size in params["slice_sizes"])
        return route_op("gather_elements" if elements else "gather", dtype, device)
    return route_op(_OPERATORS[name], dtype, device) if name in _OPERATORS else None
