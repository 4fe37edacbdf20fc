"""Measures what each level cures, on LLM-sized layers. `jnpu demo` prints the result."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from . import ops
from ._chips.device import Device
from ._chips.files import get_soc
from ._chips.soc import Soc
from ._compare import compare
from ._dtypes import BF16, F16, F32, Spec
from ._errors import DtypeError
from ._inspect import plan

LEVELS = range(4)

Op = Callable[..., jax.Array]
Pair = tuple[ArrayLike, ArrayLike]


class Column(NamedTuple):
    """One property, measured at each level.

    Attributes:
        shares: for each level, the share of outputs whose bits changed, or None if the chip cannot
            run the workload at that level.
    """

    name: str
    workload: str
    cause: str
    shares: tuple[float | None, ...]


def _share_text(share: float | None) -> str:
    if share is None:
        return "n/a"
    if share == 0:
        return "same"
    return f"{share:.1%}"


def _table_row(label: str, cells: Sequence[str]) -> str:
    return f"{label:7}" + "".join(f"{cell:>14}" for cell in cells)


@dataclasses.dataclass(frozen=True, repr=False)
class LevelTable:
    """Levels 0 to 3 against run, row position and batch size. `jnpu.plot.levels` draws it."""

    soc: Soc
    columns: tuple[Column, ...]

    def __repr__(self) -> str:
        lines = [f"{self.soc}: share of float32 outputs whose bits change (emulated)", ""]
        lines.append(_table_row("", [column.name for column in self.columns]))
        for level in LEVELS:
            cells = [_share_text(column.shares[level]) for column in self.columns]
            lines.append(_table_row(f"level {level}", cells))
        for column in self.columns:
            lines += ["", f"{column.name}: {column.workload}", f"  {column.cause}"]
        if self.soc.max_level < max(LEVELS):
            lines += ["", f"{self.soc} has no level above {self.soc.max_level}."]
        return "\n".join(lines)


def _column(
    soc: Soc,
    name: str,
    workload: str,
    op: Op,
    args: Sequence[ArrayLike],
    pair: Callable[[Op], Pair],
) -> Column:
    """`pair(op)` gives two results that a level promises are equal. `op(*args)` gives the cause."""
    try:
        stage = plan(op, *args, device=Device(soc)).stages[0]
    except DtypeError as error:
        refusal = str(error).splitlines()[0]
        return Column(name, workload, refusal, shares=(None,) * len(LEVELS))

    def share_changed(level: int) -> float | None:
        if level > soc.max_level:
            return None
        first, second = pair(functools.partial(op, device=Device(soc, level)))
        return compare(first, second).changed

    cause = f"{stage.cause} ({stage.basis})"
    return Column(name, workload, cause, shares=tuple(map(share_changed, LEVELS)))


def _normal(rng: np.random.Generator, *shape: int, dtype: np.dtype = F32) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, F32).astype(dtype))


def _run_column(soc: Soc, rng: np.random.Generator) -> Column:
    table = _normal(rng, 64, 512)
    index = rng.integers(64, size=2048, dtype=np.int32)
    updates = _normal(rng, 2048, 512)

    def two_runs(index_add: Op) -> Pair:
        return index_add(table, index, updates, key=0), index_add(table, index, updates, key=1)

    workload = f"index_add of {len(updates)} rows into {Spec.of(table)}, two runs"
    return _column(soc, "run", workload, ops.index_add, (table, index, updates), two_runs)


def _position_column(soc: Soc, rng: np.random.Generator) -> Column:
    dtype = BF16 if soc.formats.bfloat16 else F16
    rows = 256
    if soc.matmul.stream_min_k:
        # Stream-K treats rows differently only once there are more output tiles than cores.
        rows = soc.matmul.tile[0] * (soc.cube_cores // 4 + 1)
    copies = jnp.tile(_normal(rng, 1, 4096, dtype=dtype), (rows, 1))
    weights = _normal(rng, 4096, 1024, dtype=dtype)

    def first_and_last_row(matmul: Op) -> Pair:
        product = np.asarray(matmul(copies, weights))
        return product[0], product[-1]

    workload = f"{Spec.of(copies)} @ {Spec.of(weights)} on copies of one row, first against last"
    op = functools.partial(ops.matmul, out_dtype=F32)
    return _column(soc, "row position", workload, op, (copies, weights), first_and_last_row)


def _batch_column(soc: Soc, rng: np.random.Generator) -> Column:
    logits = _normal(rng, 64, 128256)

    def alone_and_in_batch(row_sum: Op) -> Pair:
        return jax.vmap(row_sum)(logits), row_sum(logits)  # Under vmap, each row is a launch.

    workload = f"row sums of {Spec.of(logits)}, each row alone against in the batch"
    op = functools.partial(ops.sum, axis=-1)
    return _column(soc, "batch size", workload, op, (logits[0],), alone_and_in_batch)


def measure_levels(soc: str | Soc = "ascend910b") -> LevelTable:
    """Runs three layers at each level of a chip, and measures the share of outputs that change.

    Args:
        soc: a chip, or its name.

    Returns:
        A table that prints as `jnpu demo` does, and that `jnpu.plot.levels` draws.

    Example:
        >>> import jnpu
        >>> for column in jnpu.measure_levels("ascend910b").columns:
        ...     print(column.name, "stops mattering at level", column.shares.index(0))
        run stops mattering at level 1
        row position stops mattering at level 2
        batch size stops mattering at level 3
    """
    chip = get_soc(soc)
    rng = np.random.default_rng(0)
    run = _run_column(chip, rng)
    position = _position_column(chip, rng)
    batch = _batch_column(chip, rng)
    return LevelTable(chip, (run, position, batch))
