"""Traces a function of any pytrees: array leaves are traced, and all other leaves stay static."""

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._errors import ArgumentError
from .frames import Frame


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | jax.ShapeDtypeStruct)


def _identity(leaf: Any) -> Any:
    """What makes two static leaves the same: 1, 1.0 and True are not, nor are 0.0 and -0.0."""
    try:
        return type(leaf), repr(leaf) if isinstance(leaf, float) else (hash(leaf), leaf)
    except TypeError:
        return object()  # It may have been changed in place, so it matches nothing.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays. Hashable, so it can key a cache or leave a `jit`."""

    treedef: Any
    identities: tuple[Any, ...]
    leaves: tuple[Any, ...] = dataclasses.field(compare=False)

    @property
    def holds_objects(self) -> bool:
        """Whether a leaf is an object that can change while it still compares equal."""
        unchanging = (types.FunctionType, types.NoneType, type, jax.stages.Wrapped)
        return any(
            type(leaf).__hash__ is object.__hash__ and not isinstance(leaf, unchanging)
            for leaf in self.leaves
        )

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.treedef.unflatten(
            [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        )


def split(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, treedef = jax.tree.flatten(tree)
    static = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    identities = tuple(None if leaf is None else _identity(leaf) for leaf in static)
    return Skeleton(treedef, identities, static), [leaf for leaf in leaves if is_array(leaf)]


def as_pytree(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method with its object made visible, so that the object's arrays are traced."""
    return (
        jax.tree_util.Partial(fn.__func__, fn.__self__) if isinstance(fn, types.MethodType) else fn
    )


def split_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Skeleton, list[Any]]:
    """`fn` is split too: a module's weights are arrays like any other."""
    if not callable(fn):
        raise ArgumentError(f"Expected a function, got {type(fn).__name__}.")
    return split((as_pytree(fn), tuple(args), kwargs))


def as_jit_takes_it(array: Any) -> Any:
    """A JAX function sees NumPy's 64-bit arrays as JAX's settings have them, but no integer may be lost."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    array = np.asarray(array)
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrowed is not array and not np.array_equal(narrowed, array):
        raise ArgumentError(
            f"An argument holds integers beyond {narrowed.dtype}. Pass it as jnpu.asarray(x)."
        )
    return narrowed


class Traced(NamedTuple):
    frame: Frame
    outputs: Skeleton
    loses_state: bool
    """Whether the call put a new array into one of its arguments and did not return it."""


def trace(call: Skeleton, arrays: Sequence[Any]) -> Traced:
    """Traces the call that `split_call` took apart. `arrays` need only shapes and dtypes."""
    skeletons = []

    def flat(*arrays: Any) -> list[Any]:
        fn, args, kwargs = call.fill(arrays)
        skeleton, outputs = split(fn(*args, **kwargs))
        known = set(map(id, (*arrays, *outputs)))
        skeletons.append((skeleton, any(id(x) not in known for x in split((fn, args, kwargs))[1])))
        return outputs

    # As abstract values, 64-bit arrays are not narrowed.
    avals = [
        jax.typeof(x) if isinstance(x, jax.Array) else jax.core.ShapedArray(x.shape, x.dtype)
        for x in arrays
    ]
    return Traced(Frame(jax.make_jaxpr(flat)(*avals)), *skeletons[0])
