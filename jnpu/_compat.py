"""What differs between JAX versions, or lies outside JAX's documented interface."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from ._dtypes import Spec


def result_aval(spec: Spec, operands: Sequence[Any]) -> Any:
    """The type of a result that varies over the same `shard_map` axes as its operands."""
    widest = max(operands, key=lambda aval: len(aval.mat.varying))
    sharding = widest.sharding.update(spec=jax.P())
    return jax.core.ShapedArray(
        spec.shape, spec.dtype, sharding=sharding, manual_axis_type=widest.mat
    )


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carries, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carries)


def size_at(size: Any, **variables: Any) -> int:
    """The value of a possibly symbolic axis size."""
    return int(size._evaluate(variables)) if jax.export.is_symbolic_dim(size) else size


def high_level_body(eqn: JaxprEqn) -> Any:
    """The program that a high-level primitive stands for. JAX 0.12 traces `searchsorted` to one."""
    lowered: Any = eqn.primitive.to_lojax
    return jax.make_jaxpr(lambda *operands: lowered(*operands, **eqn.params))(
        *(atom.aval for atom in eqn.invars)
    )
