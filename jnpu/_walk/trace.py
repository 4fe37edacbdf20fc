"""Traces a function of any pytrees: array leaves are traced, and all other leaves stay static."""

import dataclasses
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._compat import Aval, abstract
from .._dtypes import Spec
from .._errors import ArgumentError
from .frames import Frame


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_ | jax.ShapeDtypeStruct)


def identity(leaf: Any) -> object:
    """What makes two static leaves the same: 1, 1.0 and True are not, nor are 0.0 and -0.0."""
    if isinstance(leaf, float):
        return type(leaf), repr(leaf)
    try:
        hash(leaf)
    except TypeError:
        return object()  # It may have been changed in place, so it matches nothing.
    return type(leaf), leaf


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays, which are None in `leaves`. It can leave a `jit`."""

    treedef: Any
    identities: tuple[Hashable, ...]
    leaves: tuple[Any, ...] = dataclasses.field(compare=False)

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        return self.treedef.unflatten(leaves)


def split(tree: Any) -> tuple[Skeleton, list[Any]]:
    leaves, treedef = jax.tree.flatten(tree)
    static = tuple(None if is_array(leaf) else leaf for leaf in leaves)
    identities = tuple(None if leaf is None else identity(leaf) for leaf in static)
    return Skeleton(treedef, identities, static), [leaf for leaf in leaves if is_array(leaf)]


def as_pytree(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method with its object made visible, so that the object's arrays are traced."""
    if isinstance(fn, types.MethodType):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


def split_call(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Skeleton, list[Any]]:
    """`fn` is split too: a module's weights are arrays like any other."""
    if not callable(fn):
        raise ArgumentError(f"Expected a function, got {type(fn).__name__}.")
    return split((as_pytree(fn), tuple(args), kwargs))


def as_jit_takes_it(array: Any) -> Any:
    """NumPy's 64-bit arrays are narrowed as JAX's settings say, but no integer may be lost."""
    if not isinstance(array, np.ndarray | np.generic):
        return array
    array = np.asarray(array)
    narrowed = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype.kind in "iu" and narrowed is not array and not np.array_equal(narrowed, array):
        raise ArgumentError(
            f"An argument holds integers beyond {narrowed.dtype}. Pass it as jnpu.asarray(x)."
        )
    return narrowed


def aval_of(array: Any) -> Aval:
    """The type of an array or of a stand-in for one, with its sharding and its 64 bits."""
    if isinstance(array, jax.Array):
        return jax.typeof(array)
    if isinstance(array, jax.ShapeDtypeStruct) and array.sharding is not None:
        return jax.typeof(array).update(dtype=array.dtype)
    if is_array(array) or isinstance(array, Spec):
        return abstract(Spec.of(array))
    return array


class Traced(NamedTuple):
    frame: Frame
    outputs: Skeleton
    loses_state: bool
    """Whether the call put a new array into one of its arguments and did not return it."""


def trace(call: Skeleton, arrays: Sequence[Any]) -> Traced:
    """Traces the call that `split_call` took apart. `arrays` need only shapes and dtypes."""
    seen: list[tuple[Skeleton, bool]] = []

    def flat(*arrays: Any) -> list[Any]:
        fn, args, kwargs = call.fill(arrays)
        skeleton, outputs = split(fn(*args, **kwargs))
        known = set(map(id, (*arrays, *outputs)))
        _, held_afterwards = split((fn, args, kwargs))
        seen.append((skeleton, any(id(x) not in known for x in held_afterwards)))
        return outputs

    program = jax.make_jaxpr(flat)(*map(aval_of, arrays))
    return Traced(Frame(program), *seen[0])
