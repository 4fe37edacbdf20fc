"""`jnpu.sweep`: many runs of one function on several devices, as compiled batches."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from ._chips.device import Device, checked_device
from ._compare import as_numbers, ulps
from ._dtypes import U32, as_operand
from ._emulate.transform import emulate
from ._errors import ArgumentError, whole_number
from ._numerics.philox import derive_key
from ._order.order import cdiv
from ._walk.trace import Skeleton, as_jit_takes_it, split, split_call, trace
from .ops._call import run_key

MAX_RUNS = 10_000_000

# The most that one JAX device takes on at once.
_CHUNK_BYTES = 2**28
_CHUNK_RUNS = 512

RECORD = np.dtype([("digest", "<u8"), ("changed", "<f8"), ("max_ulps", "<f8"), ("value", "<f8")])


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """One record for each device and run, as `jnpu.sweep` returns them.

    Outputs are not kept; `key` replays any run.

    Attributes:
        devices: the devices, in the order of the rows of `records`.
        records: `[devices, runs]`, with the fields `digest` (a hash of all output bits), `changed`
            and `max_ulps` (against run 0 on the same device), and `value` (the first output
            element).
        root_key: the key from which that of each run is derived.

    Example:
        >>> import numpy as np
        >>> import jnpu
        >>> result = jnpu.sweep(np.sum, np.float32([1, 2]), devices=[jnpu.Device("toy")], runs=3)
        >>> result.records["value"].tolist()
        [[3.0, 3.0, 3.0]]
    """

    devices: tuple[Device, ...]
    records: np.ndarray
    root_key: jax.Array

    def key(self, run: int) -> jax.Array:
        """The key with which `jnpu.emulate` repeats a run.

        Args:
            run: the number of the run, from 0.
        """
        number = whole_number("run", run, least=0)
        return derive_key(self.root_key, np.uint32(number))

    @property
    def distinct(self) -> dict[Device, int]:
        """How many different results each device gave."""
        return {device: _count_distinct(row) for device, row in zip(self.devices, self.records)}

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
        fields = {name: self.records[name].ravel() for name in RECORD.names or ()}
        return pd.DataFrame(labels | fields)

    def __repr__(self) -> str:
        width = max(len(str(device)) for device in self.devices)
        lines = [f"{'device':{width}}      runs  distinct   changed  max ulps  digest of run 0"]
        for device, row in zip(self.devices, self.records):
            later_runs = row[1:]
            changed = later_runs["changed"].mean() if len(later_runs) else 0
            cells = (
                f"{device!s:{width}}",
                f"{len(row):8}",
                f"{_count_distinct(row):8}",
                f"{changed:8.1%}",
                f"{row['max_ulps'].max():8.0f}",
                f"{row['digest'][0]:016x}",
            )
            lines.append("  ".join(cells))
        return "\n".join(lines)


def _count_distinct(records: np.ndarray) -> int:
    return len(np.unique(records["digest"]))


def _digest(raw: np.ndarray) -> int:
    return int.from_bytes(hashlib.blake2b(raw.data, digest_size=8).digest())


def _records(outputs: Sequence[np.ndarray], baseline: Sequence[np.ndarray]) -> np.ndarray:
    """Each output is [runs, elements]; each baseline, [1, elements]."""
    records = np.zeros(len(outputs[0]), RECORD)
    raw = np.concatenate([x.view(np.uint8) for x in outputs], axis=1)  # [runs, bytes]
    records["digest"] = [_digest(run) for run in raw]
    for x, first in zip(outputs, baseline):
        words = f"u{x.itemsize}"
        records["changed"] += np.count_nonzero(x.view(words) != first.view(words), axis=1)
        records["max_ulps"] = np.maximum(records["max_ulps"], ulps(x, first).max(axis=1))
    records["changed"] /= sum(x.shape[1] for x in outputs)
    records["value"] = outputs[0][:, 0]
    return records


def _flat(output: jax.Array) -> np.ndarray:
    """[runs, ...] as [runs, elements], where a complex number is two elements."""
    array = np.ascontiguousarray(as_numbers(output))
    return array.reshape(len(array), -1).view(array.real.dtype)


def _batches(numbers: np.ndarray, bytes_per_run: int) -> np.ndarray:
    """Cuts run numbers into [batches, runs], where the local JAX devices share each batch evenly.

    All batches have one size, so that one compilation serves. The last is padded with repeats.
    """
    workers = jax.local_device_count()
    fitting = _CHUNK_BYTES // max(bytes_per_run, 1)
    most_per_worker = max(1, min(fitting, _CHUNK_RUNS))
    count = cdiv(len(numbers), most_per_worker * workers)
    per_worker = cdiv(len(numbers), count * workers)
    return np.resize(numbers, (count, per_worker * workers))


def _local_mesh() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(jax.local_devices()), ("runs",))


def _on_every_local_device(tree: Any) -> Any:
    if jax.local_device_count() == 1:
        return jax.device_put(tree, jax.local_devices()[0])
    return jax.device_put(tree, jax.NamedSharding(_local_mesh(), jax.P()))


def _batched(
    call: Skeleton, device: Device, options: dict[str, Any]
) -> Callable[..., list[jax.Array]]:
    """A function from (run numbers, root key, arrays) to outputs with a leading axis of runs."""

    def one(number: jax.Array, root: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        fn, args, _ = call.fill(arrays)
        emulated = emulate(fn, device, derive_key(root, number), **options)
        _, outputs = split(emulated(*args))
        return [x for x in outputs if x.size]

    many = jax.vmap(one, in_axes=(0, None, None))
    if jax.local_device_count() > 1:
        by_run = jax.P("runs")
        whole = jax.P()
        many = jax.shard_map(
            many,
            mesh=_local_mesh(),
            in_specs=(by_run, whole, whole),
            out_specs=by_run,
            check_vma=False,
        )
    return jax.jit(many)


def _from_every_process(records: np.ndarray) -> np.ndarray:
    """Joins each process's [devices, runs] along the runs."""
    from jax.experimental.multihost_utils import process_allgather

    # They travel as 32-bit words, which JAX does not narrow.
    words = np.asarray(process_allgather(records.view(U32)))  # [processes, devices, words]
    return np.concatenate(words, axis=1).view(RECORD)


def sweep(
    fn: Callable[..., Any],
    /,
    *args: Any,
    devices: Iterable[Device],
    runs: int = 1,
    key: ArrayLike = 0,
    progress: bool | None = None,
    **options: Any,
) -> Sweep:
    """Emulates `fn(*args)` `runs` times on each device, compiling once for each.

    Runs go in chunks of bounded memory. They are shared among JAX's local devices and, after
    `jax.distributed.initialize`, among processes; the records do not depend on how.

    Args:
        fn: a pure JAX function.
        *args: its arguments, which may be any pytrees.
        devices: the `jnpu.Device`s to run it on.
        runs: how many runs to make on each device.
        key: a JAX key or an integer. Run `i` uses a key derived from it and `i`, on every device.
        progress: whether to show a progress bar. By default, only in a terminal.
        **options: `levels`, `host` and `rules`, as for `jnpu.emulate`.

    Example:
        A scatter races at level 0, so every run gives other bits. At level 1 all agree.

        >>> import jax
        >>> import numpy as np
        >>> import jnpu
        >>> def totals(rows):
        ...     return jax.ops.segment_sum(rows, np.arange(64) % 4, num_segments=4)
        >>> rows = np.random.default_rng(0).standard_normal((64, 8), np.float32)
        >>> devices = [jnpu.Device("ascend910b", level) for level in (0, 1)]
        >>> result = jnpu.sweep(totals, rows, devices=devices, runs=10)
        >>> list(result.distinct.values())
        [10, 1]
    """
    from tqdm import tqdm

    if isinstance(devices, Device | str):
        devices = [devices]
    devices = tuple(map(checked_device, devices))
    runs = whole_number("runs", runs, least=1, most=MAX_RUNS)
    root = run_key(key)
    if not devices or root is None:
        raise ArgumentError("sweep needs at least one device, and a key.")

    call, given = split_call(fn, args, {})
    arrays = [as_operand(as_jit_takes_it(x)) for x in given]
    frame = trace(call, arrays).frame
    if not any(var.aval.size for var in frame.jaxpr.outvars):
        raise ArgumentError("The function returns no array elements to compare.")

    # Each process takes `share` consecutive runs, after run 0, which all need as the baseline.
    processes = jax.process_count()
    share = cdiv(runs, processes)
    numbers = np.arange(share, dtype=U32) + np.uint32(share * jax.process_index())
    if processes > 1:
        numbers = np.concatenate([np.zeros(1, U32), numbers])
    own_runs = slice(len(numbers) - share, len(numbers))

    elements_per_run = sum(math.prod(aval.shape) for node in frame.walk() for aval in node.outputs)
    batches = _batches(numbers, bytes_per_run=4 * elements_per_run)
    shared = _on_every_local_device((root, arrays))

    def records_on(device: Device, bar: tqdm) -> np.ndarray:
        run_batch = _batched(call, device, options)
        baseline = None
        parts = []
        for batch in batches:
            outputs = [_flat(x) for x in run_batch(batch, *shared)]
            if baseline is None:
                baseline = [x[:1].copy() for x in outputs]
            parts.append(_records(outputs, baseline))
            bar.update(len(batch))
        return np.concatenate(parts)[own_runs]

    hidden = None if progress is None else not progress  # With None, tqdm looks for a terminal.
    with tqdm(total=batches.size * len(devices), unit="run", disable=hidden) as bar:
        records = np.stack([records_on(device, bar) for device in devices])
    if processes > 1:
        records = _from_every_process(records)
    return Sweep(devices, records[:, :runs], root)
