"""Primitives that round nothing, and so run on the host as they are."""

from .._chips.device import Device
from .._dtypes import is_inexact
from .._plan.routing import Route, route_cast, route_op, route_real_div
from .._walk.frames import Node

# fmt: off
EXACT = frozenset({
    "abs", "neg", "sign", "floor", "ceil", "round", "rem", "nextafter", "reduce_precision", "is_finite",
    "max", "min", "clamp", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to",
    "and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic", "clz",
    "population_count", "mulhi", "real", "imag", "complex", "conj", "bitcast_convert_type",
    "copy", "stop_gradient", "name", "device_put", "sharding_constraint", "layout_constraint", "reshard",
    "optimization_barrier", "xla_metadata_value", "stage", "tie", "pvary",
    "random_seed", "random_wrap", "random_unwrap", "random_fold_in", "random_clone",
    "threefry2x32", "threefry4x32", "philox2x32", "philox4x32",
    "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "concatenate", "split", "stack", "unstack",
    "tile", "pad", "slice", "dynamic_slice", "dynamic_update_slice", "gather", "scatter-min", "scatter-max",
    "iota", "empty", "empty2", "sort", "top_k", "argmax", "argmin", "cummax", "cummin",
    "reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_xor",
    "reduce_window_max", "reduce_window_min", "select_and_gather_add",
    "all_gather", "all_gather_invariant", "all_to_all", "ppermute", "pmax", "pmin", "axis_index",
    "random_bits", "random_split", "debug_callback", "debug_print", "dim_as_value", "platform_index",
})
# fmt: on
ROUNDS_IF_COMPLEX = ("abs", "sign")

_OPERATORS = {
    **{name: name for name in ("add", "sub", "mul", "neg", "abs", "pow", "reduce_sum", "cumsum")},
    **{
        "add_any": "add",
        "integer_pow": "pow",
        "max": "maximum",
        "min": "minimum",
        "select_n": "select",
    },
    **{
        "eq": "equal",
        "ne": "not_equal",
        "lt": "less",
        "le": "less_equal",
        "gt": "greater",
        "ge": "greater_equal",
    },
    **{
        "reduce_max": "reduce_max",
        "reduce_min": "reduce_max",
        "argmax": "argmax",
        "argmin": "argmax",
    },
    **{"scatter-add": "scatter_add", "dot_general": "matmul", "conv_general_dilated": "conv2d"},
}


def has_floats(node: Node) -> bool:
    return any(is_inexact(getattr(aval, "dtype", bool)) for aval in (*node.inputs, *node.outputs))


def exact_route(node: Node, device: Device) -> Route | None:
    """Where the chip would run an exact primitive, if its tables have a row for it."""
    name, params = node.name, node.params
    if not node.inputs or not hasattr(getattr(node.inputs[-1], "dtype", None), "kind"):
        return None
    operand = node.inputs[-1 if name == "select_n" else 0]
    if not hasattr(operand.dtype, "kind"):  # A PRNG key.
        return None
    if name == "convert_element_type":
        return route_cast(operand.dtype, node.outputs[0].dtype, device.soc)
    if name == "div":
        return route_real_div(operand.dtype, operand.dtype, device.soc, 1, None)
    if name == "sort":
        return route_op(
            "sort",
            operand.dtype,
            device,
            operand.shape,
            params["dimension"],
            stable=params["is_stable"],
        )
    if name == "top_k":
        return route_op("topk", operand.dtype, device, operand.shape, k=params["k"])
    if name == "gather":
        elements = all(size == 1 for size in params["slice_sizes"]) and operand.ndim > 1
        return route_op("gather_elements" if elements else "gather", operand.dtype, device)
    return route_op(_OPERATORS[name], operand.dtype, device) if name in _OPERATORS else None
