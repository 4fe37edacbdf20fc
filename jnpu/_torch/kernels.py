"""Compiles a rule once for each signature, and runs it on CPU tensors."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .. import _compat
from .._dispatch.dispatch import dispatch
from .._dispatch.launch import Launch
from .._dtypes import F64, I64, U32, Spec
from .._emulate.interpreter import Interpreter
from .._walk.frames import Frame
from ..ops._op import missing_key
from . import arrays, private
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
        self.structure = jax.tree.structure(shapes)
        self.launches: list[Launch] = list(self._dispatched.launches())
        racing = (each for each in self.launches if each.op and each.claims and each.plan.races)
        self.racing = next(racing, None)

    @functools.cached_property
    def _compiled(self) -> Callable[..., list[jax.Array]]:
        def run(key: jax.Array, *operands: jax.Array) -> list[jax.Array]:
            return Interpreter(self._dispatched, key).run(self._dispatched.program, operands)

        with torch_types(), jax.default_device(jax.devices("cpu")[0]), jax.disable_jit(False):
            return jax.jit(run).lower(_NO_KEY, *self._types).compile()

    def __call__(self, session: Session, operands: Sequence[Any]) -> list[jax.Array]:
        key = _NO_KEY
        if self.racing:
            if session.run is None:
                raise missing_key(self.racing.plan)
            key = session.next_key()
        compiled = self._compiled
        with jax.enable_x64(True):
            return compiled(key, *operands)


kernel_for = functools.lru_cache(maxsize=2**14)(Kernel)


class _Launcher(NamedTuple):
    """How one call is handed to a kernel.

    Attributes:
        shape: that of an elementwise result, if the kernel takes padded vectors of `padded_size`.
    """

    kernel: Kernel
    places: tuple[Slot | Number, ...]
    shape: tuple[int, ...] | None = None
    padded_size: int = 0


@functools.lru_cache(maxsize=2**14)
def _launcher(rule: Rule, signature: Signature, results: Results, target: Target) -> _Launcher:
    places = tuple(signature.places())
    if rule.pointwise and results and results[0].shape:
        shape = results[0].shape
        for size in _PADDED_SIZES:
            if math.prod(shape) <= size:
                flat_results = tuple(Spec((size,), result.dtype) for result in results)
                kernel = kernel_for(rule, signature.flattened(size), flat_results, target)
                return _Launcher(kernel, places, shape, size)
    return _Launcher(kernel_for(rule, signature, results, target), places)


def _staged(operand: Any, place: Slot | Number, launcher: _Launcher) -> Any:
    """JAX reads a contiguous, aligned array where it lies, so weights are not copied."""
    if isinstance(place, Number):
        return operand
    values = arrays.to_numpy(operand.mT if place.transposed else operand)
    if launcher.shape is None or not place.shape:
        return values if values.flags.c_contiguous else arrays.to_numpy(_contiguous(operand, place))
    # The padding is ones, so that no integer is divided by zero.
    padded = np.ones(launcher.padded_size, values.dtype)
    padded[: math.prod(launcher.shape)].reshape(launcher.shape)[...] = values
    return padded


def _contiguous(host: torch.Tensor, place: Slot) -> torch.Tensor:
    return (host.mT if place.transposed else host).contiguous()


def run(
    session: Session, op: private.Op, rule: Rule, signature: Signature, hosts: Sequence[Any]
) -> Any:
    """The rule's results as CPU tensors."""
    results = expected_results(op, rule, signature)
    launcher = _launcher(rule, signature, results, session.target(session.scope))
    staged = [_staged(host, place, launcher) for host, place in zip(hosts, launcher.places)]
    outputs = launcher.kernel(session, staged)
    if launcher.shape is None:
        tensors = list(map(_adopted, outputs))
    else:
        size = math.prod(launcher.shape)
        tensors = [arrays.copied(np.asarray(x)[:size].reshape(launcher.shape)) for x in outputs]
    return launcher.kernel.structure.unflatten(tensors)


def _adopted(result: jax.Array) -> torch.Tensor:
    """Nothing else holds a large result, so PyTorch may have its memory."""
    return torch.from_dlpack(result) if result.size > _PADDED_SIZES[-1] else arrays.copied(result)
