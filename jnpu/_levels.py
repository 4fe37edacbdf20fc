"""Measures what each level cures, on LLM-sized layers. `jnpu demo` prints the result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import ops
from ._chips.device import Device
from ._chips.files import get_soc
from ._chips.soc import Soc
from ._compare import compare
from ._dtypes import BF16, F16, F32, Spec
from ._errors import DtypeError
from ._inspect import plan


class Column(NamedTuple):
    """`shares[level]` is the share of outputs whose bits changed, or None if the chip cannot run that."""

    name: str
    workload: str
    cause: str
    shares: tuple[float | None, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class LevelTable:
    """Levels 0 to 3 against run, row position and batch size. `jnpu.plot.levels` draws it."""

    soc: Soc
    columns: tuple[Column, ...]

    def __repr__(self) -> str:
        def cell(share: float | None) -> str:
            return f"{'n/a' if share is None else f'{share:.1%}' if share else 'same':>14}"

        lines = [f"{self.soc}: share of float32 outputs whose bits change (emulated)", ""]
        lines.append(" " * 7 + "".join(f"{column.name:>14}" for column in self.columns))
        lines += [
            f"level {level}" + "".join(cell(c.shares[level]) for c in self.columns)
            for level in range(4)
        ]
        for column in self.columns:
            lines += ["", f"{column.name}: {column.workload}", f"  {column.cause}"]
        if self.soc.max_level < 3:
            lines += ["", f"{self.soc} has no level above {self.soc.max_level}."]
        return "\n".join(lines)


def _column(
    soc: Soc,
    name: str,
    workload: str,
    op: Callable[..., Any],
    args: Any,
    pair: Callable[[Any], Any],
) -> Column:
    """`pair(op)` gives the two results that the promise says are equal."""
    try:
        stage = plan(op, *args, device=Device(soc)).stages[0]
    except DtypeError as error:
        return Column(name, workload, str(error).splitlines()[0], (None,) * 4)
    shares = [
        compare(*pair(functools.partial(op, device=Device(soc, level)))).changed
        for level in range(soc.max_level + 1)
    ]
    return Column(
        name, workload, f"{stage.cause} ({stage.basis})", (*shares, *[None] * (3 - soc.max_level))
    )


def measure_levels(soc: str | Soc = "ascend910b") -> LevelTable:
    """Runs three layers at every level of a chip, and measures the share of outputs whose bits change."""
    chip, rng = get_soc(soc), np.random.default_rng(0)
    half = BF16 if chip.formats.bfloat16 else F16

    def normal(*shape: int, dtype: np.dtype = F32) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, F32).astype(dtype))

    scatter = normal(64, 512), rng.integers(64, size=2048, dtype=np.int32), normal(2048, 512)
    # Stream-K treats rows differently only once there are more output tiles than cores.
    rows = chip.matmul.tile[0] * (chip.cube_cores // 4 + 1) if chip.matmul.stream_min_k else 256
    copies, weights, logits = (
        jnp.tile(normal(1, 4096, dtype=half), (rows, 1)),
        normal(4096, 1024, dtype=half),
        normal(64, 128256),
    )
    run = _column(
        chip,
        "run",
        "index_add of 2048 rows into f32[64,512], two runs",
        ops.index_add,
        scatter,
        lambda op: [op(*scatter, key=key) for key in (0, 1)],
    )
    position = _column(
        chip,
        "row position",
        f"{Spec.of(copies)} @ {Spec.of(weights)} on copies of one row, first against last",
        functools.partial(ops.matmul, out_dtype=F32),
        (copies, weights),
        lambda op: np.asarray(op(copies, weights))[[0, -1]],
    )
    batch = _column(
        chip,
        "batch size",
        f"row sums of {Spec.of(logits)}, each row alone against in the batch",
        functools.partial(ops.sum, axis=-1),
        (logits[0],),
        lambda op: (jax.vmap(op)(logits), op(logits)),
    )
    return LevelTable(chip, (run, position, batch))
