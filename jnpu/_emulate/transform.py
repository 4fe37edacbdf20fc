"""`jnpu.emulate`."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from .. import _from_torch
from .._chips.device import Device
from .._compat import weakly_typed
from .._dispatch.auto_sharding import cut_by_compiler, refuse_unknown_cuts
from .._dispatch.dispatch import dispatch
from .._dispatch.settings import PrimitiveOrName, Settings, Sharding
from .._dispatch.site import Rule
from .._dtypes import as_operand, is_inexact
from .._errors import ArgumentError
from .._source import located
from .._walk.frames import Frame, Node
from .._walk.trace import Skeleton, as_jit_takes_it, split_call, trace
from ..ops._call import Key, run_key
from .cache import cached_program
from .interpreter import Interpreter, logger
from .pieces import Cutter, Piecewise

P = ParamSpec("P")
T = TypeVar("T")


def _may_have_gradient(const: Any) -> bool:
    return isinstance(const, jax.core.Tracer) or is_inexact(const.dtype)


def _arguments_and_constants(frame: Frame, operands: list[Any]) -> tuple[list[Any], list[Any]]:
    """Known integers are not among the operands: in the frame, they can prove indices unique."""
    remaining = iter(operands)
    consts = [next(remaining) if _may_have_gradient(const) else const for const in frame.consts]
    return list(remaining), consts


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _run(frame: Frame, settings: Settings, key: Array | None, operands: list[Any]) -> list[Any]:
    args, consts = _arguments_and_constants(frame, operands)
    dispatched = dispatch(frame, settings, consts)
    return Interpreter(dispatched, key).run(dispatched.program, args)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    """Which operands a gradient is asked for."""

    positions: tuple[int, ...]


def _forward(frame: Frame, settings: Settings, key: Any, operands: list[Any]) -> Any:
    words = None if key is None else key.value
    values = [x.value for x in operands]
    positions = (i for i, x in enumerate(operands) if x.perturbed and is_inexact(x.value.dtype))
    return _run(frame, settings, words, values), (words, values, _Perturbed(tuple(positions)))


def _backward(frame: Frame, settings: Settings, residuals: Any, cotangents: list[Any]) -> Any:
    """Emulates JAX's own backward program, forward pass included, so `grad` commutes with it."""
    key, values, perturbed = residuals
    used = [
        i
        for i, cotangent in enumerate(cotangents)
        if not isinstance(cotangent, SymbolicZero) and is_inexact(cotangent.dtype)
    ]

    def pull_back(values: list[Any], cotangents: list[Any]) -> list[Any]:
        def forward(*varied: Any) -> list[Any]:
            replaced = dict(zip(perturbed.positions, varied))
            operands = [replaced.get(i, value) for i, value in enumerate(values)]
            args, consts = _arguments_and_constants(frame, operands)
            outputs = frame.evaluate(args, Node.bind, consts)
            return [outputs[i] for i in used]

        _, vjp = jax.vjp(forward, *(values[i] for i in perturbed.positions))
        return list(vjp(cotangents))

    args = [as_operand(x) for x in values], [cotangents[i] for i in used]
    call, arrays = split_call(pull_back, args, {})
    results = _run_traced(trace(call, arrays).frame, settings, key, arrays)
    gradients = dict(zip(perturbed.positions, results))
    return None, [gradients.get(i) for i in range(len(values))]


_run.defvjp(_forward, _backward, symbolic_zeros=True)


def _run_traced(
    frame: Frame, settings: Settings, key: Array | None, arrays: Iterable[Any]
) -> list[Any]:
    return _run(frame, settings, key, [*filter(_may_have_gradient, frame.consts), *arrays])


def trace_to_emulate(call: Skeleton, arrays: list[Any]) -> tuple[Frame, Skeleton]:
    frame, outputs, loses_state = trace(call, arrays)
    if loses_state:
        raise ArgumentError(
            "The function updates a module or an argument in place, and that update would be "
            "lost. Return the new state; for Flax NNX, use nnx.split and nnx.merge, or call "
            "model.eval()."
        )
    return frame, outputs


def _weak_results(frame: Frame, results: list[Any]) -> list[Any]:
    """Ops return strong types, but a weak result must go on promoting as it does in plain JAX."""
    return [
        weakly_typed(as_operand(result)) if var.aval.weak_type else result
        for result, var in zip(results, frame.jaxpr.outvars)
    ]


def _run_eagerly(
    frame: Frame, settings: Settings, key: Array | None, arrays: list[Any]
) -> list[Any] | Piecewise:
    """Nothing will differentiate it. If its kernels repeat, as in unrolled layers, it is cut."""
    dispatched = dispatch(frame, settings)
    cutter = Cutter(dispatched)
    has_weak_results = any(var.aval.weak_type for var in frame.jaxpr.outvars)
    if not has_weak_results and cutter.is_repetitive(dispatched.program):
        return Piecewise(dispatched.program, cutter)
    return _weak_results(frame, Interpreter(dispatched, key).run(dispatched.program, arrays))


def _jitted(
    settings: Settings,
    cut_inputs: tuple[int, ...],
    eager: bool,
    current_call: Callable[[], Skeleton],
) -> Callable[..., Any]:
    def emulated(key: Array | None, arrays: list[Any]) -> tuple[Skeleton, list[Any] | Piecewise]:
        frame, outputs = trace_to_emulate(current_call(), arrays)
        settings.check_names(frame)
        refuse_unknown_cuts(frame, settings, cut_inputs)
        if eager and not any(isinstance(const, jax.core.Tracer) for const in frame.consts):
            return outputs, _run_eagerly(frame, settings, key, arrays)
        return outputs, _weak_results(frame, _run_traced(frame, settings, key, arrays))

    return jax.jit(emulated)


def emulate(
    fn: Callable[P, T],
    device: Device,
    key: Key | None = None,
    levels: Mapping[str, int] | None = None,
    host: Iterable[PrimitiveOrName] = (),
    rules: Mapping[PrimitiveOrName, Rule] | None = None,
    sharding: Sharding = "ranks",
) -> Callable[P, T]:
    """Returns `fn` with every float primitive computed as one kernel of `device`.

    `grad(emulate(f))` equals `emulate(grad(f))`; forward mode must go inside. `vmap(emulate(f))` is
    many launches, while `emulate(vmap(f))` is one launch over a batch, whose size can change the
    order.

    Args:
        fn: a pure function of any pytrees. As under `jax.jit`, it is traced once for each set of
            shapes. Leaves that are not arrays stay static. Or a PyTorch module, or a function from
            `from_torch`: the result then takes and gives arrays, and cannot be transformed.
        device: the chip and its level.
        key: names the run. Needed only if an op races, which happens only at level 0.
        levels: levels for `jax.named_scope` names or paths, such as `{"attn": 3}`.
        host: primitives, or their names, to run on the host as they are.
        rules: for each primitive or its name, a function `(device, *operands, **params)` that
            replaces it. Its body is emulated in turn.
        sharding: "ranks" if the shards of an array stand for chips; Auto shardings, whose cuts are
            not known, are then refused. "host" if they only spread the emulation over the host.

    Example:
        >>> import jnpu, numpy as np
        >>> x = np.float16([300])
        >>> [jnpu.emulate(lambda x: x * x, jnpu.Device(chip))(x).item() for chip in ("950", "310p")]
        [inf, 65504.0]
    """
    split_call(fn, (), {})  # Refuses what cannot be called.
    settings = Settings.of(device, levels, host, rules, sharding)
    words = run_key(key)
    if function := _from_torch.torch_function(fn):
        return _from_torch.emulated(function, settings, words)

    @functools.wraps(fn, updated=())
    def emulated(*args: P.args, **kwargs: P.kwargs) -> T:
        with located():
            _from_torch.refuse_torch_tensors((args, kwargs))
            call, arrays = split_call(fn, args, kwargs)
            cut_inputs = cut_by_compiler(arrays)
            # Launches are logged while tracing, so turning the log on has to trace again.
            logs = logger.isEnabledFor(logging.INFO)
            eager = not logs and not any(isinstance(x, jax.core.Tracer) for x in (words, *arrays))
            build = functools.partial(_jitted, settings, cut_inputs, eager)
            program = cached_program(call, (settings, cut_inputs, logs, eager), owner, build)
            arrays = list(map(as_jit_takes_it, arrays))
            outputs, results = program(words, arrays)
            if isinstance(results, Piecewise):
                results = results(words, arrays)
        return outputs.fill(results)

    owner = _Owner()
    return emulated


class _Owner:
    """Lives as long as one emulated function, which could not hold itself without a cycle."""
