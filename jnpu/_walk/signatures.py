"""Along which axes each of JAX's primitives acts. A primitive that is not listed is unknown."""

from collections.abc import Callable, Sequence
from typing import Any

from .._axes import Action, Axes, Label, Labels
from .._dtypes import Spec
from .._order.windows import Window
from ..ops._op import Call, op_p
from .frames import Node
from .stand_in import StandIn

Shapes = Sequence[tuple[int, ...]]
Signature = Callable[[Shapes, Shapes, dict[str, Any]], Axes]
"""Takes the shapes of the operands, those of the results, and the primitive's parameters."""

_SIGNATURES: dict[str, Signature] = {}

COLUMN = "column"
"""The label of the axis that holds the coordinates of an index."""

# fmt: off
ELEMENTWISE = frozenset({
    "abs", "neg", "sign", "floor", "ceil", "round", "rem", "nextafter", "reduce_precision",
    "is_finite", "max", "min", "clamp", "select_n", "eq", "ne", "lt", "le", "gt", "ge", "eq_to",
    "lt_to", "le_to", "and", "or", "xor", "not", "shift_left", "shift_right_logical",
    "shift_right_arithmetic", "clz", "population_count", "mulhi", "real", "imag", "complex", "conj",
    "add", "add_any", "sub", "mul", "div", "fma", "fmuladd", "pow", "integer_pow", "square",
    "one_minus_square", "polynomial", "sqrt", "rsqrt", "cbrt", "exp", "exp2", "expm1", "log",
    "log2", "log1p", "logistic", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh",
    "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma", "digamma",
    "polygamma", "igamma", "igammac", "zeta", "bessel_i0e", "bessel_i1e", "convert_element_type",
    "random_seed", "random_fold_in", "random_clone", "threefry2x32", "threefry4x32", "philox2x32",
    "philox4x32",
})
COPIES = frozenset({
    "copy", "stop_gradient", "name", "device_put", "sharding_constraint", "layout_constraint",
    "reshard", "optimization_barrier", "xla_metadata_value", "stage", "pvary",
})
"""Each result equals the operand at its position."""
# fmt: on


def axes_of(node: Node) -> Axes | None:
    """None if nothing is known of the primitive."""
    if node.eqn.primitive is op_p:
        return _of_op(node)
    signature = _SIGNATURES.get(node.name)
    if isinstance(node.eqn.primitive, StandIn):
        signature = None if node.params["along"] is None else _of_stand_in
    if signature is None:
        return None
    inputs, outputs = ([aval.shape for aval in avals] for avals in (node.inputs, node.outputs))
    return signature(inputs, outputs, node.params)


def _of_op(node: Node) -> Axes:
    op, context, operands = Call.of(node.inputs, node.params)
    axes = op.axes(list(map(Spec.of, operands)))
    if context.key is None:
        return axes
    key = (*axes.outputs[0][: context.key.ndim - 1], "run key")
    return Axes((*axes.inputs, key), axes.outputs, {**axes.actions, "run key": Action.OTHER})


def _of_stand_in(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, params["along"], Action.OTHER)


def _signature(*names: str) -> Callable[[Signature], Signature]:
    def register(signature: Signature) -> Signature:
        _SIGNATURES.update(dict.fromkeys(names, signature))
        return signature

    return register


def _numbered(shapes: Shapes) -> tuple[Labels, ...]:
    return tuple(tuple(range(len(shape))) for shape in shapes)


def _along(inputs: Shapes, outputs: Shapes, axes: Sequence[int], action: Action) -> Axes:
    """Axis `i` of every array has the label `i`."""
    return Axes(_numbered(inputs), _numbered(outputs), dict.fromkeys(axes, action))


def _without(rank: int, dropped: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in dropped)


def _resized(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [axis for axis, (old, new) in enumerate(zip(before, after)) if old != new]


# One element at a time


@_signature(*ELEMENTWISE, "ppermute", "empty", "empty2", "axis_index")
def _elementwise(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, (), Action.OTHER)


@_signature(*COPIES)
def _copies(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    labels = tuple(tuple((i, axis) for axis in range(len(shape))) for i, shape in enumerate(inputs))
    return Axes(labels, labels, {})


@_signature("bitcast_convert_type", "random_wrap", "random_unwrap", "random_bits", "random_split")
def _with_trailing_axes(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    """Each element becomes several, or the reverse."""
    shorter, longer = sorted((len(inputs[0]), len(outputs[0])))
    return _along(inputs, outputs, range(shorter, longer), Action.OTHER)


@_signature("iota")
def _iota(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, [params["dimension"]], Action.PLACE)


# Movement


@_signature("broadcast_in_dim")
def _broadcast(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return Axes((tuple(params["broadcast_dimensions"]),), _numbered(outputs), {})


@_signature("transpose")
def _transpose(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return Axes(_numbered(inputs), (tuple(params["permutation"]),), {})


@_signature("squeeze")
def _squeeze(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return Axes(_numbered(inputs), (_without(len(inputs[0]), params["dimensions"]),), {})


@_signature("rev")
def _reverse(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, params["dimensions"], Action.OTHER)


@_signature("concatenate", "split")
def _join(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, [params.get("dimension", params.get("axis", 0))], Action.JOIN)


@_signature("tile")
def _tile(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, _resized(inputs[0], outputs[0]), Action.JOIN)


@_signature("stack")
def _stack(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    part = _without(len(outputs[0]), [params["axis"]])
    return Axes((part,) * len(inputs), _numbered(outputs), {params["axis"]: Action.OTHER})


@_signature("unstack")
def _unstack(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    stacked = _stack(outputs, inputs, params)
    return Axes(stacked.outputs, stacked.inputs, stacked.actions)


@_signature("pad")
def _pad(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    padded = [axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)]
    return _along(inputs, outputs, padded, Action.PAD)


@_signature("slice")
def _slice(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, _resized(inputs[0], outputs[0]), Action.SLICE)


@_signature("dynamic_slice")
def _dynamic_slice(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    # The start of a whole axis is clamped to 0, whatever its value.
    return _along(inputs, outputs, _resized(inputs[0], outputs[0]), Action.INDEX)


@_signature("dynamic_update_slice")
def _dynamic_update(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, _resized(inputs[0], inputs[1]), Action.INDEX)


def _indexed(
    operand: tuple[int, ...], indices: tuple[int, ...], numbers: Any, sizes: Sequence[int]
) -> tuple[Labels, Labels, Labels, dict[Label, Action]]:
    """The labels of a gather's operand, indices and result, which are a scatter's updates.

    Operand axis `i` has the label `i`. `sizes` are those of one window, along each of its axes.
    """
    window_axes, dropped, addressed, operand_batching, index_batching = numbers
    shared = dict(zip(index_batching, operand_batching))
    index_labels = [shared.get(axis, ("index", axis)) for axis in range(len(indices) - 1)]
    windows = _without(len(operand), (*dropped, *operand_batching))
    result = list(index_labels)
    for axis, label in zip(window_axes, windows):
        result.insert(axis, label)

    partial = [axis for axis, size in zip(windows, sizes) if size != operand[axis]]
    actions: dict[Label, Action] = {COLUMN: Action.OTHER}
    for axis in (*dropped, *partial):
        actions[axis] = Action.INDEX if axis in addressed else Action.OTHER
    return tuple(range(len(operand))), (*index_labels, COLUMN), tuple(result), actions


@_signature("gather")
def _gather(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    numbers = params["dimension_numbers"]
    sizes = [outputs[0][axis] for axis in numbers.offset_dims]
    operand, indices, result, actions = _indexed(inputs[0], inputs[1], numbers, sizes)
    return Axes((operand, indices), (result,), actions)


@_signature("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    numbers = params["dimension_numbers"]
    sizes = [inputs[2][axis] for axis in numbers.update_window_dims]
    operand, indices, updates, actions = _indexed(inputs[0], inputs[1], numbers, sizes)
    actions |= {label: Action.SCATTER for label in indices[:-1] if label not in operand}
    return Axes((operand, indices, updates), (operand,), actions)


# Reductions


def _reduction(action: Action) -> Signature:
    def signature(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
        axes = params.get("axes", params.get("dimensions", ()))
        positional = [axis for axis in axes if isinstance(axis, int)]  # psum has named ones too.
        result = _without(len(inputs[0]), positional)
        return Axes(_numbered(inputs), (result,) * len(outputs), dict.fromkeys(positional, action))

    return signature


_signature("reduce_sum", "psum", "psum_invariant")(_reduction(Action.SUM))
_signature("reduce_prod", "reduce_xor", "reduce")(_reduction(Action.OTHER))
_signature("reduce_max", "reduce_min", "reduce_and", "reduce_or")(_reduction(Action.SELECT))
_signature("argmax", "argmin", "pmax", "pmin")(_reduction(Action.SELECT))


@_signature("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _cumulative(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    action = Action.OTHER if params["reverse"] else Action.PREFIX
    return _along(inputs, outputs, [params["axis"]], action)


@_signature("sort")
def _sort(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, [params["dimension"]], Action.OTHER)


@_signature("top_k")
def _top_k(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    return _along(inputs, outputs, [params.get("axis", -1) % len(inputs[0])], Action.OTHER)


def _contraction(
    ranks: Sequence[int], numbers: Any
) -> tuple[list[Label], list[Label], list[Label]]:
    """The labels of a `dot_general`'s operands and result. Summed ones are `("k", i)`."""
    summed, batched = numbers
    operands = []
    for side, rank in enumerate(ranks):
        labels: list[Label] = [(side, axis) for axis in range(rank)]
        for kind, axes in (("k", summed[side]), ("batch", batched[side])):
            for i, axis in enumerate(axes):
                labels[axis] = (kind, i)
        operands.append(labels)
    left, right = operands
    shared = [left[axis] for axis in batched[0]]
    free = [label for label in left + right if label not in left or label not in right]
    return left, right, shared + free


@_signature("dot_general")
def _dot(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    left, right, result = _contraction(list(map(len, inputs)), params["dimension_numbers"])
    actions = {label: Action.SUM for label in left if label not in result}
    return Axes((tuple(left), tuple(right)), (tuple(result),), actions)


@_signature("ragged_dot_general")
def _ragged_dot(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    """Only the usual form, `[M, K] @ [groups, K, N]`, keeps any of its axes apart."""
    numbers = params["ragged_dot_dimension_numbers"]
    form = (
        numbers.dot_dimension_numbers,
        numbers.lhs_ragged_dimensions,
        numbers.rhs_group_dimensions,
    )
    if form != ((((1,), (1,)), ((), ())), (0,), (0,)) or len(outputs[0]) != 2:
        everything = range(max(map(len, (*inputs, *outputs))))
        return _along(inputs, outputs, everything, Action.OTHER)
    actions: dict[Label, Action] = {"m": Action.GROUPS, "k": Action.SUM, "g": Action.OTHER}
    return Axes((("m", "k"), ("g", "k", "n"), ("g",)), (("m", "n"),), actions)


# Windows


def windows_of(params: dict[str, Any]) -> list[Window]:
    """The window along each axis, from the parameters of a pooling primitive."""
    names = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return list(map(Window, *(params[name] for name in names if name in params)))


@_signature("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min")
def _pool(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    pooled = [axis for axis, window in enumerate(windows_of(params)) if window != Window(1)]
    return _along(inputs, outputs, pooled, Action.WINDOW)


@_signature("select_and_scatter_add", "select_and_gather_add")
def _pool_derivative(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    pooled = _pool(inputs, outputs, params)
    return pooled._replace(actions=dict.fromkeys(pooled.actions, Action.OTHER))


@_signature("conv_general_dilated")
def _conv(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    numbers = params["dimension_numbers"]
    space = [("space", i) for i in range(len(inputs[0]) - 2)]
    window = [("window", i) for i in range(len(space))]

    def placed(axes: Sequence[int], labels: Sequence[Label]) -> Labels:
        return tuple(label for _, label in sorted(zip(axes, labels), key=lambda pair: pair[0]))

    x = placed(numbers.lhs_spec, ["n", "c", *space])
    w = placed(numbers.rhs_spec, ["o", "c", *window])
    result = placed(numbers.out_spec, ["n", "o", *space])
    actions: dict[Label, Action] = {"c": Action.SUM}
    actions |= dict.fromkeys(space, Action.WINDOW) | dict.fromkeys(window, Action.OTHER)
    # Groups tie each output feature to some of the input's features, or to some of its samples.
    if params["feature_group_count"] > 1:
        actions |= {"c": Action.OTHER, "o": Action.OTHER}
    if params["batch_group_count"] > 1:
        actions |= {"n": Action.OTHER, "o": Action.OTHER}
    return Axes((x, w), (result,), actions)


# Collectives that move data


@_signature("all_gather", "all_gather_invariant")
def _all_gather(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    axis = params["all_gather_dimension"]
    if params["tiled"]:
        return _along(inputs, outputs, [axis], Action.OTHER)
    return _stack(inputs, outputs, {"axis": axis})


@_signature("reduce_scatter")
def _reduce_scatter(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    axis = params["scatter_dimension"]
    if params["tiled"]:
        return _along(inputs, outputs, [axis], Action.OTHER)
    return _unstack(inputs, outputs, {"axis": axis})


# What users may leave to the host


@_signature("fft")
def _fft(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    rank = len(inputs[0])
    return _along(inputs, outputs, range(rank - len(params["fft_lengths"]), rank), Action.OTHER)


@_signature("cholesky", "triangular_solve", "lu", "qr", "eigh", "svd")
def _matrices(inputs: Shapes, outputs: Shapes, params: dict[str, Any]) -> Axes:
    rank = len(inputs[0])
    return _along(inputs, outputs, [rank - 2, rank - 1], Action.OTHER)
