"""Everything that depends on JAX's version, or on XLA beyond its documented interface."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from ._dtypes import Spec


# The two hints below are XLA internals. They change speed only, so untested versions go without.
_HINTS_TESTED = jax.__version_info__ < (0, 13)


def _call_with_hints(call: Callable[..., Any], args: Sequence[Any], **hints: str) -> jax.Array:
    result = call(*args)[0]
    return set_xla_metadata(result, inlineable="false", **hints) if _HINTS_TESTED else result


def _as_call(fn: Callable[..., jax.Array]) -> Callable[..., Any]:
    """XLA can emit a call as one kernel only if its root is a tuple and it uses every parameter."""
    return jax.jit(lambda *args: jax.lax.optimization_barrier((fn(*args), *args)))


_identity_call = _as_call(lambda x: x)


def materialize(x: jax.Array) -> jax.Array:
    """Has `x` written to memory, where XLA would fuse a copy of its computation into each consumer.

    `lax.optimization_barrier` alone does not do this on the CPU in JAX 0.10.
    """
    return _call_with_hints(_identity_call, [x])


def as_one_kernel(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Compiles `fn`, loops and all, into one single-threaded CPU function.

    It pays where a loop's passes are too short to be worth dispatching. `fn` must not close over
    traced values, and may only slice, reshape and compute elementwise.
    """
    return _call_with_hints(_as_call(fn), args, xla_cpu_small_call="true")


def result_aval(spec: Spec, operands: Sequence[Any]) -> Any:
    """The type of a result that varies over the same `shard_map` axes as its operands."""
    widest = max(operands, key=lambda aval: len(aval.mat.varying))
    sharding = widest.sharding.update(spec=jax.P())
    return jax.core.ShapedArray(spec.shape, spec.dtype, sharding=sharding, manual_axis_type=widest.mat)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def size_at(size: Any, **variables: int) -> int:
    """The value of a possibly symbolic axis size."""
    return int(size._evaluate(variables)) if jax.export.is_symbolic_dim(size) else size
