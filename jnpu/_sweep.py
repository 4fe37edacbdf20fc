"""`jnpu.sweep`: many runs of one function on several devices, as compiled batches."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ._chips.device import Device, checked_device
from ._compare import as_numbers, ulps
from ._dtypes import U32, as_operand
from ._emulate.transform import emulate
from ._errors import ArgumentError, whole_number
from ._numerics.philox import derive_key
from ._order.order import cdiv
from ._walk.trace import as_jit_takes_it, split, split_call, trace
from .ops._call import run_key

if TYPE_CHECKING:
    import chex

MAX_RUNS = 10_000_000
_CHUNK_BYTES, _CHUNK_RUNS = 2**28, 512
RECORD = np.dtype([("digest", "<u8"), ("changed", "<f8"), ("max_ulps", "<f8"), ("value", "<f8")])


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """One record for each device and run. Outputs are not kept; `key` replays any run.

    Attributes:
        records: `[devices, runs]`, with the fields `digest` (a hash of all output bits), `changed`
            and `max_ulps` (against run 0 on the same device), and `value` (the first output element).
    """

    devices: tuple[Device, ...]
    records: np.ndarray
    root_key: jax.Array

    def key(self, run: int) -> jax.Array:
        """The key with which `jnpu.emulate` repeats a run."""
        return derive_key(self.root_key, np.uint32(whole_number("run", run, least=0)))

    @property
    def distinct(self) -> dict[Device, int]:
        """How many different results each device gave."""
        return {
            device: len(np.unique(row["digest"])) for device, row in zip(self.devices, self.records)
        }

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with one row for each device and run."""
        import pandas as pd

        runs = self.records.shape[1]
        labels = {
            "soc": np.repeat([str(device.soc) for device in self.devices], runs),
            "level": np.repeat([device.level for device in self.devices], runs),
            "device": np.repeat([str(device) for device in self.devices], runs),
            "run": np.tile(np.arange(runs), len(self.devices)),
        }
        return pd.DataFrame(
            labels | {name: self.records[name].ravel() for name in RECORD.names or ()}
        )

    def __repr__(self) -> str:
        width = max(len(str(device)) for device in self.devices)
        lines = [
            f"{'device':{width}}  {'runs':>8}  {'distinct':>8}  {'changed':>8}  {'max ulps':>8}  digest of run 0"
        ]
        for device, row in zip(self.devices, self.records):
            share = row["changed"][1:].mean() if len(row) > 1 else 0
            counts = f"{len(row):8}  {len(np.unique(row['digest'])):8}  {share:8.1%}  {row['max_ulps'].max():8.0f}"
            lines.append(f"{device!s:{width}}  {counts}  {row['digest'][0]:016x}")
        return "\n".join(lines)


def _records(outputs: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> np.ndarray:
    """Each output is [runs, elements]; each baseline, [1, elements]."""
    records = np.zeros(len(outputs[0]), RECORD)
    raw = np.concatenate([x.view(np.uint8) for x in outputs], 1)
    records["digest"] = [
        int.from_bytes(hashlib.blake2b(row, digest_size=8).digest()) for row in raw
    ]
    for x, first in zip(outputs, baseline):
        words = f"u{x.itemsize}"
        records["changed"] += np.count_nonzero(x.view(words) != first.view(words), 1)
        records["max_ulps"] = np.maximum(records["max_ulps"], ulps(x, first).max(1))
    records["changed"] /= sum(x.shape[1] for x in outputs)
    records["value"] = outputs[0][:, 0]
    return records


def _flat(output: Any) -> np.ndarray:
    array = as_numbers(output)
    return np.ascontiguousarray(array).reshape(len(array), -1).view(array.real.dtype)


def sweep(
    fn: Callable[..., Any],
    /,
    *args: Any,
    devices: Iterable[Device],
    runs: int = 1,
    key: chex.PRNGKey | int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Emulates `fn(*args)` `runs` times on each device, compiling once for each.

    Runs go in chunks of bounded memory. They are shared among JAX's local devices and, after
    `jax.distributed.initialize`, among processes; the records do not depend on how.

    Args:
        key: run `i` uses a key derived from this one and `i`, on every device.
        progress: whether to show a progress bar. By default, only in a terminal.
        options: `levels`, `host` and `rules`, as for `jnpu.emulate`.
    """
    from tqdm import tqdm

    chips = tuple(map(checked_device, [devices] if isinstance(devices, Device | str) else devices))
    runs, root = whole_number("runs", runs, least=1, most=MAX_RUNS), run_key(key)
    if not chips or root is None:
        raise ArgumentError("sweep needs at least one device, and a key.")
    call, given = split_call(fn, args, {})
    arrays = [as_operand(as_jit_takes_it(x)) for x in given]
    frame = trace(call, arrays).frame
    if not any(var.aval.size for var in frame.jaxpr.outvars):
        raise ArgumentError("The function returns no array elements to compare.")

    local, processes = jax.local_devices(), jax.process_count()
    bytes_per_run = sum(4 * math.prod(aval.shape) for node in frame.walk() for aval in node.outputs)
    share = cdiv(runs, processes)
    mine = np.arange(share, dtype=U32) + np.uint32(share * jax.process_index())
    # Every process needs run 0, as the baseline.
    numbers = np.concatenate([np.zeros(1, U32), mine]) if processes > 1 else mine
    per_device = max(1, min(_CHUNK_BYTES // max(bytes_per_run, 1), _CHUNK_RUNS))
    chunks = cdiv(len(numbers), per_device * len(local))
    batches = np.resize(numbers, (chunks, cdiv(len(numbers), chunks * len(local)) * len(local)))
    mesh = jax.sharding.Mesh(np.array(local), ("runs",))
    shared = jax.device_put(
        (root, arrays), jax.NamedSharding(mesh, jax.P()) if len(local) > 1 else local[0]
    )

    def records_on(device: Device, bar: Any) -> np.ndarray:
        def one(number: jax.Array, root: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
            fn, args, _ = call.fill(arrays)
            return [
                x
                for x in split(emulate(fn, device, derive_key(root, number), **options)(*args))[1]
                if x.size
            ]

        many, specs = jax.vmap(one, (0, None, None)), (jax.P("runs"), jax.P(), jax.P())
        if len(local) > 1:
            many = jax.shard_map(
                many, mesh=mesh, in_specs=specs, out_specs=specs[0], check_vma=False
            )
        many = jax.jit(many)
        parts, baseline = [], None
        for batch in batches:
            outputs = list(map(_flat, many(batch, *shared)))
            baseline = baseline or [x[:1].copy() for x in outputs]
            parts.append(_records(outputs, baseline))
            bar.update(min(len(batch), bar.total - bar.n))
        return np.concatenate(parts)[len(numbers) - share : len(numbers)]

    with tqdm(
        total=batches.size * len(chips),
        unit="run",
        disable=None if progress is None else not progress,
    ) as bar:
        records = np.stack([records_on(device, bar) for device in chips])
    if processes > 1:
        from jax.experimental.multihost_utils import process_allgather

        records = np.concatenate(np.asarray(process_allgather(records.view(U32))), 1).view(RECORD)
    return Sweep(chips, records[:, :runs], root)
