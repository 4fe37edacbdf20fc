"""`jnpu.emulate`."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from .._chips.device import Device
from .._dtypes import as_operand, is_inexact
from .._errors import ArgumentError
from .._source import located
from .._walk.frames import Frame, Node
from .._walk.trace import Skeleton, as_jit_takes_it, split_call, trace
from ..ops._call import run_key
from .interpreter import Interpreter, logger
from .policy import Settings
from .site import Rule

if TYPE_CHECKING:
    import chex

P = ParamSpec("P")
T = TypeVar("T")


def _may_have_gradient(const: Any) -> bool:
    return isinstance(const, jax.core.Tracer) or is_inexact(const.dtype)


def _inputs(frame: Frame, operands: list[Any]) -> tuple[list[Any], list[Any]]:
    """The frame's arguments and constants. Known integers stay in the frame, where they can prove indices unique."""
    remaining = iter(operands)
    consts = [next(remaining) if _may_have_gradient(const) else const for const in frame.consts]
    return list(remaining), consts


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(frame: Frame, settings: Settings, key: Array | None, operands: list[Any]) -> list[Any]:
    return Interpreter(settings, key).run(frame, *_inputs(frame, operands))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    flags: tuple[bool, ...]


def _forward(frame: Frame, settings: Settings, key: Any, operands: list[Any]) -> Any:
    key, values = key and key.value, [x.value for x in operands]
    perturbed = _Perturbed(tuple(x.perturbed and is_inexact(x.value.dtype) for x in operands))
    return _run(frame, settings, key, values), (key, values, perturbed)


def _backward(frame: Frame, settings: Settings, residuals: Any, cotangents: list[Any]) -> Any:
    """Emulates JAX's own backward program, forward pass included, so `grad` commutes with `emulate`."""
    key, values, perturbed = residuals
    varied = [i for i, flag in enumerate(perturbed.flags) if flag]
    live = [
        i
        for i, ct in enumerate(cotangents)
        if not isinstance(ct, SymbolicZero) and is_inexact(ct.dtype)
    ]

    def pull_back(values: list[Any], cotangents: list[Any]) -> list[Any]:
        def program(*changed: Any) -> list[Any]:
            by_position = dict(zip(varied, changed))
            args, consts = _inputs(
                frame, [by_position.get(i, value) for i, value in enumerate(values)]
            )
            outputs = frame.evaluate(args, Node.bind, consts)
            return [outputs[i] for i in live]

        return list(jax.vjp(program, *(values[i] for i in varied))[1](cotangents))

    call, arrays = split_call(
        pull_back, ([as_operand(x) for x in values], [cotangents[i] for i in live]), {}
    )
    gradients = dict(zip(varied, _run_traced(trace(call, arrays).frame, settings, key, arrays)))
    return None, [gradients.get(i) for i in range(len(values))]


_run.defvjp(_forward, _backward, symbolic_zeros=True)


def _run_traced(
    frame: Frame, settings: Settings, key: Array | None, arrays: Iterable[Any]
) -> list[Any]:
    return _run(frame, settings, key, [*filter(_may_have_gradient, frame.consts), *arrays])


def _typed_like(result: Array, var: Any) -> Array:
    """Ops return strong types, but a weak result must go on promoting as it does in plain JAX."""
    if not var.aval.weak_type:
        return result
    return lax.convert_element_type_p.bind(
        result, new_dtype=var.aval.dtype, weak_type=True, sharding=None
    )


@functools.lru_cache(maxsize=64)
def _compiled(
    call: Skeleton, settings: Settings, logging_on: bool, owner: object
) -> Callable[..., Any]:
    """One jitted program for each function and settings, so that a new key traces nothing.

    Nodes are logged while tracing, so turning the log on has to trace again. A call that holds a
    mutable object has an `owner`, so that a new `emulate` sees its changes, as a new `jit` would.
    """

    def emulated(key: Array | None, arrays: list[Any]) -> tuple[Skeleton, list[Any]]:
        frame, outputs, loses_state = trace(call, arrays)
        if loses_state:
            raise ArgumentError(
                "The function updates a module or an argument in place, and that update would be lost. "
                "Return the new state; for Flax NNX, use nnx.split and nnx.merge, or call model.eval()."
            )
        settings.check_scopes(frame)
        return outputs, list(
            map(_typed_like, _run_traced(frame, settings, key, arrays), frame.jaxpr.outvars)
        )

    return jax.jit(emulated)


def emulate(
    fn: Callable[P, T],
    device: Device,
    key: chex.PRNGKey | int | None = None,
    levels: Mapping[str, int] | None = None,
    host: Iterable[Any] = (),
    rules: Mapping[Any, Rule] | None = None,
) -> Callable[P, T]:
    """Returns `fn` with every float operation computed as `device` computes it, one kernel per primitive.

    Arguments and results may be any pytrees; leaves that are not arrays stay static. Like `jax.jit`,
    it traces `fn` once for each set of shapes, so `fn` should be pure.

    `grad(emulate(f))` equals `emulate(grad(f))`; forward mode must go inside. `vmap(emulate(f))` is many
    launches, while `emulate(vmap(f))` is one launch over a batch, whose size can change the order.

    Args:
        key: names the run. Needed only if an op races, which happens only at level 0.
        levels: levels for `jax.named_scope` names or paths, such as `{"attn": 3}`.
        host: names of primitives to run on the host as they are.
        rules: for each primitive or its name, a function `(device, *operands, **params)` that
            replaces it. Its body is emulated in turn.
    """
    split_call(fn, (), {})
    settings, words = Settings.of(device, levels, host, rules), run_key(key)

    @functools.wraps(fn, updated=())
    def emulated(*args: P.args, **kwargs: P.kwargs) -> T:
        with located():
            call, arrays = split_call(fn, args, kwargs)
            compiled = _compiled(
                call,
                settings,
                logger.isEnabledFor(logging.INFO),
                emulated if call.holds_objects else None,
            )
            outputs, results = compiled(words, list(map(as_jit_takes_it, arrays)))
        return outputs.fill(results)

    return emulated
