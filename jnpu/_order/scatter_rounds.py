"""A scatter on a GPU: round `r` applies the `r`-th update of every row at once.

At most `count / r` rows have more than `r` updates, so later rounds take fewer rows.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from .._dtypes import I32

_ROUNDS_IN_A_KERNEL = 8

Update = Callable[[Array, Array], Array]


def in_rounds(update: Update, out: Array, index: Array, updates: Array, sequence: Array) -> Array:
    """One launch. `index` is -1 for an update that is skipped, and `sequence` is their order."""
    rows, count = len(out), len(index)
    targets = jnp.where(index < 0, rows, index)[sequence]
    targets, items = lax.sort((targets, sequence), is_stable=True, num_keys=1)
    edges = jnp.searchsorted(targets, lax.iota(I32, rows + 1), method="scan_unrolled").astype(I32)
    loads = jnp.diff(edges)
    busiest = jnp.argsort(-loads, stable=True)[: min(rows, count)]
    firsts, loads = edges[busiest], loads[busiest]

    def up_to(limit: int, done: int, values: Array) -> Array:
        """Rounds `done` to `limit`, for the first `len(values)` of the busiest rows."""
        own_firsts, own_loads = firsts[: len(values)], loads[: len(values), None]

        def some_rounds(state: tuple[Array, Array]) -> tuple[Array, Array]:
            turn, values = state
            for _ in range(_ROUNDS_IN_A_KERNEL):
                next_updates = updates[items.at[own_firsts + turn].get(mode="clip")]
                values = jnp.where(turn < own_loads, update(values, next_updates), values)
                turn += 1
            return turn, values

        end = jnp.minimum(limit, loads[0])
        return lax.while_loop(lambda state: state[0] < end, some_rounds, (jnp.int32(done), values))[
            1
        ]

    values, done = out[busiest], 0
    while done < count:
        active = min(len(busiest), count // (done + 1))
        limit = _ROUNDS_IN_A_KERNEL * max(done, 1)
        values = values.at[:active].set(up_to(limit, done, values[:active]))
        done = limit
    return out.at[busiest].set(values, unique_indices=True)
