"""Compiles a rule once for each signature, and runs it on JAX's default backend."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .. import _compat
from .._dispatch.dispatch import dispatch
from .._dispatch.launch import Launch
from .._dtypes import F64, I64, U32, Spec
from .._emulate.interpreter import Interpreter
from .._numerics.rounding import bits
from .._walk.frames import Frame
from ..ops._op import missing_key
from . import arrays, private, resident
from .rules.table import Call, Rule
from .session import Session, Target
from .signature import Number, Signature, Slot, stored_shape

# Small elementwise launches are padded to one of these sizes, so that all shapes share a kernel.
_PADDED_SIZES = (2048, 32768)
_NO_KEY = np.zeros(2, U32)

Results = tuple[Spec, ...] | None
"""What PyTorch says that an op gives, or None if the rule decides."""


@contextlib.contextmanager
def torch_types() -> Iterator[None]:
    """Rules are traced with true 64-bit types, whatever the user's settings for JAX."""
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def _on_meta(place: Slot | Number) -> Any:
    if isinstance(place, Number):
        return place.kind(3)
    return torch.empty(place.shape, dtype=place.dtype, device="meta")


@functools.lru_cache(maxsize=2**14)
def results_of(
    op: private.Op, signature: Signature, default_dtype: torch.dtype
) -> tuple[Spec, ...]:
    """PyTorch's own shapes and dtypes, and its errors for arguments that do not fit."""
    args, kwargs = signature.fill(list(map(_on_meta, signature.places())), wrap=False)
    return tuple(map(arrays.spec_of, private.tree_leaves(op(*args, **kwargs))))


def expected_results(op: private.Op, rule: Rule, signature: Signature) -> Results:
    return results_of(op, signature, torch.get_default_dtype()) if rule.typed_by_torch else None


def as_function(
    rule: Rule, signature: Signature, results: Results, target: Target
) -> Callable[..., Any]:
    """The rule as a JAX function of the signature's operands."""

    def kernel(*operands: jax.Array) -> Any:
        args, kwargs = signature.fill(operands)
        given = rule.compute(Call(target.device, target.compatible, results or ()), *args, **kwargs)
        if results is None:
            return given
        several = isinstance(given, tuple | list)
        fitted = list(map(_fitted, given if several else [given], results))
        return fitted if several else fitted[0]

    kernel.__name__ = rule.compute.__name__
    return kernel


def _fitted(result: Any, spec: Spec) -> jax.Array:
    result = jnp.asarray(result).astype(spec.dtype)
    if result.size == math.prod(spec.shape):
        return result.reshape(spec.shape)
    return jnp.broadcast_to(result, spec.shape)


def _type_of(place: Slot | Number) -> _compat.Aval:
    if isinstance(place, Number):
        return _compat.abstract(Spec((), I64 if place.kind is int else F64)).update(weak_type=True)
    return _compat.abstract(Spec(stored_shape(place), arrays.numpy_dtype(place.dtype)))


class Kernel:
    """A rule for one signature. It is compiled when it is first run."""

    def __init__(self, rule: Rule, signature: Signature, results: Results, target: Target) -> None:
        self._types = list(map(_type_of, signature.places()))
        function = as_function(rule, signature, results, target)
        with torch_types():
            program, shapes = jax.make_jaxpr(function, return_shape=True)(*self._types)
            self._dispatched = dispatch(Frame(program), target.settings)
        self.structure: Any = jax.tree.structure(shapes)
        self.dtypes = [arrays.torch_dtype(each.dtype) for each in jax.tree.leaves(shapes)]
        self._has_64_bits = any(each.dtype.itemsize >= 8 for each in self._types)
        self.launches: list[Launch] = list(self._dispatched.launches())
        racing = (each for each in self.launches if each.op and each.claims and each.plan.races)
        self.racing = next(racing, None)

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[jax.Array]]:
        def run(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
            results = Interpreter(self._dispatched, key).run(self._dispatched.program, operands)
            # NumPy reads its own dtypes straight from JAX's memory, and the others slowly.
            return [bits(x) if arrays.is_foreign(x.dtype) else x for x in results]

        with torch_types(), jax.disable_jit(False):
            return jax.jit(run).lower(_NO_KEY, *self._types).compile()

    def __call__(self, session: Session, operands: Sequence[Any]) -> list[jax.Array]:
        key = _NO_KEY
        if self.racing:
            if session.run is None:
                raise missing_key(self.racing.plan)
            key = session.next_key()
        compiled = self._compiled
        with jax.enable_x64(True) if self._has_64_bits else contextlib.nullcontext():
            return compiled(key, *operands)


kernel_for = functools.lru_cache(maxsize=2**14)(Kernel)


def _contiguous(host: torch.Tensor) -> np.ndarray:
    return arrays.to_numpy(host.contiguous())


class Launcher:
    """Hands the calls of one signature to their kernel."""

    def __init__(
        self, op: private.Op, rule: Rule, signature: Signature, target: Target, default: torch.dtype
    ) -> None:
        self._on_accelerator = resident.has_accelerator()
        self._places = tuple(signature.places())
        results = results_of(op, signature, default) if rule.typed_by_torch else None
        self._shape = results[0].shape if rule.pointwise and results else ()
        self._size = math.prod(self._shape)
        self._padded_size = next((size for size in _PADDED_SIZES if self._size <= size), 0)
        if results and self._shape and self._padded_size:
            signature = signature.flattened(self._padded_size)
            results = tuple(Spec((self._padded_size,), result.dtype) for result in results)
        else:
            self._padded_size = 0
        self.kernel = kernel_for(rule, signature, results, target)

    def _staged(self, session: Session, operand: Any, place: Slot | Number) -> Any:
        """JAX reads a contiguous, aligned array where it lies, so weights are not copied."""
        if isinstance(place, Number):
            return operand
        if not (self._padded_size and place.shape):
            stored = operand.mT if place.transposed else operand
            if self._on_accelerator:
                return session.resident.copy_of(stored, _contiguous)
            return _contiguous(stored)
        values = arrays.as_plain_numpy(operand)
        padded = np.empty(self._padded_size, values.dtype)
        padded[: self._size].reshape(self._shape)[...] = values
        padded[self._size :] = 1  # So that no integer is divided by zero.
        return padded.view(arrays.numpy_dtype(place.dtype))

    def _result(self, output: jax.Array, dtype: torch.dtype) -> torch.Tensor:
        values = np.asarray(output)
        if self._padded_size:
            values = values[: self._size].reshape(self._shape)
        # Nothing else holds a large result, so PyTorch may have its memory.
        is_large = values.size > _PADDED_SIZES[-1] and not self._on_accelerator
        tensor = torch.from_dlpack(output) if is_large else torch.from_numpy(values.copy())
        return tensor if tensor.dtype == dtype else tensor.view(dtype)

    def __call__(self, session: Session, hosts: Sequence[Any]) -> Any:
        kernel = self.kernel
        outputs = kernel(
            session, [self._staged(session, *pair) for pair in zip(hosts, self._places)]
        )
        return kernel.structure.unflatten(map(self._result, outputs, kernel.dtypes))


_launcher_for = functools.lru_cache(maxsize=2**14)(Launcher)


def launcher(session: Session, op: private.Op, rule: Rule, signature: Signature) -> Launcher:
    """Called with the session and CPU tensors, it gives the rule's results as CPU tensors."""
    target = session.target(session.scope)
    return _launcher_for(op, rule, signature, target, torch.get_default_dtype())
