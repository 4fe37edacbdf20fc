"""Drives the machine: along random schedules, or along all of them."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from .._compare import as_numbers
from .._dtypes import I32, U32, Spec, as_operand
from .._errors import ArgumentError, EndlessLoopError, LimitError, whole_number
from .._numerics.philox import derive_key, philox
from .._walk.trace import Skeleton, as_jit_takes_it, split_call, trace
from ..ops._call import run_key
from ._machine import Machine, State
from ._program import Program, is_key

_STATES_BYTES = 2**25
MAX_RUNS = 10_000_000
MAX_STATES = 10_000_000
MAX_STEPS = 100_000

_REUSES = ("branch", "all", "none")
_MODES = ("parallel", "hazards", "sequential", "trace")
_EXPANDED_AT_ONCE = 128
_NO_STEP = -1
_PRINTED_OUTCOMES = 40

Outcome = tuple[Any, ...]
"""A function's flattened results, with arrays as nested tuples."""


def _keeping_64_bits(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with jax.enable_x64(True):
            return fn(*args)

    return call


class Compiled:
    """One function's machine, with its jitted drivers."""

    def __init__(self, call: Skeleton, shapes: Sequence[Spec], reuse: str, mode: str) -> None:
        frame, self.outputs, _ = trace(call, shapes)
        self.program = Program(frame, reuse)
        self.program.add_edges(mode)
        self.machine = Machine(self.program)
        run_each_key = jax.vmap(self._run, in_axes=(None, 0, None, None))
        self.run = _keeping_64_bits(jax.jit(run_each_key))
        self.start = _keeping_64_bits(jax.jit(self.machine.start))
        self.expand = _keeping_64_bits(jax.jit(jax.vmap(self._expand)))

    def _choose(self, state: State, key: Array, count: Array) -> Array:
        """The number of a step, drawn uniformly from those that are ready."""
        # ranks[i] counts the ready steps up to step i, so ready step number `pick` comes after
        # all those whose rank is at most `pick`.
        ready = self.machine.ready(state)
        ranks = list(itertools.accumulate(flag.astype(U32) for flag in ready))
        if not ranks:  # The function has no instructions.
            ranks = [jnp.zeros((), U32)]
        word = philox(tuple(key), (count, 2, 0, 0))[0]
        pick = lax.mulhi(word, ranks[-1])  # Scales the word to [0, ready steps).
        return functools.reduce(lax.add, ((rank <= pick).astype(I32) for rank in ranks))

    def _run(
        self, arguments: list[Array], key: Array, aliasing: Array, max_steps: Array
    ) -> tuple[list[Array], Array, Array]:
        """One random schedule: its results, whether it finished, and its number of steps."""

        def goes_on(carry: tuple[State, Array]) -> Array:
            state, count = carry
            return state.pending.any() & (count < max_steps)

        def take_step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, count = carry
            chosen = self._choose(state, key, count)
            return self.machine.advance(state, chosen), count + 1

        start = self.machine.start(arguments, aliasing)
        state, count = lax.while_loop(goes_on, take_step, (start, jnp.zeros((), I32)))
        return self.machine.results(state), ~state.pending.any(), count

    def _expand(self, state: State, chosen: Array) -> tuple[State, Array, list[Array]]:
        """The state after a step, which steps are then ready, and the results if none is."""
        state = self.machine.advance(state, chosen)
        ready = jnp.array(self.machine.ready(state), bool)
        return state, ready, self.machine.results(state)


class Setup(NamedTuple):
    compiled: Compiled
    arguments: list[Array]
    truth: Outcome
    max_steps: int


_compiled = functools.lru_cache(maxsize=32)(Compiled)


def _hashable(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if value != value:
        return np.nan  # One NaN object, so that sets merge them.
    return value


def _outcome(leaves: Sequence[np.ndarray], row: int) -> Outcome:
    """The outcome in one row of results that have a leading axis."""
    return tuple(_hashable(leaf[row].tolist()) for leaf in leaves)


def _with_array_results(fn: Callable[..., Any], *args: Any) -> Any:
    """A result that is a Python number belongs in the outcome too."""

    def as_array(leaf: Any) -> Any:
        return jnp.asarray(leaf) if isinstance(leaf, int | float) else leaf

    return jax.tree.map(as_array, fn(*args))


def set_up(
    fn: Callable[..., Any], args: Sequence[Any], reuse: str, mode: str, max_steps: int | None
) -> Setup:
    """Compiles `fn` and runs it once without aliases, for its true result and its length."""
    for name, value, allowed in (("reuse", reuse, _REUSES), ("mode", mode, _MODES)):
        if value not in allowed:
            raise ArgumentError(f"{name}={value!r} is not defined. Use one of {allowed}.")
    limit = MAX_STEPS
    if max_steps is not None:
        limit = whole_number("max_steps", max_steps, least=1, most=MAX_STEPS)

    split_call(fn, (), {})  # Refuses what is no function, before the wrapper hides it.
    call, arrays = split_call(_with_array_results, (fn, *args), {})
    arguments = [as_operand(as_jit_takes_it(x)) for x in arrays]
    if any(is_key(x.dtype) for x in arguments):
        raise ArgumentError("jnpu.races does not take PRNG keys. Pass the draws in.")
    compiled = _compiled(call, tuple(map(Spec.of, arguments)), reuse, mode)

    any_key = np.zeros((1, 2), U32)
    aliasing = False
    results, finished, steps = jax.device_get(compiled.run(arguments, any_key, aliasing, limit))
    if not finished[0]:
        raise EndlessLoopError(
            f"Even without a race, the function does not end within {limit:,} steps."
        )
    if max_steps is None:
        limit = min(MAX_STEPS, 10 * int(steps[0]) + 100)
    return Setup(compiled, arguments, truth=_outcome(results, 0), max_steps=limit)


def _successors(
    compiled: Compiled, states: State, parents: np.ndarray, steps: np.ndarray
) -> tuple[State, np.ndarray, list[np.ndarray]]:
    """Takes `steps[i]` from state `parents[i]`. Returns what `Compiled._expand` does, by row."""
    parts = []
    for begin in range(0, len(parents), _EXPANDED_AT_ONCE):
        # Repeats pad the last batch, so that one compilation serves.
        batch = slice(begin, begin + _EXPANDED_AT_ONCE)
        rows = np.resize(parents[batch], _EXPANDED_AT_ONCE)
        chosen = np.resize(steps[batch], _EXPANDED_AT_ONCE).astype(I32)
        starts = jax.tree.map(operator.itemgetter(rows), states)
        parts.append(compiled.expand(starts, chosen))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *jax.device_get(parts))


def _distinct_rows(states: State) -> np.ndarray:
    """One row number for each state that differs from the others in some bit."""
    columns = [x.reshape(len(x), -1).view(np.uint8) for x in jax.tree.leaves(states)]
    raw = np.concatenate(columns, axis=1)  # [states, bytes]
    records = raw.view(f"V{raw.shape[1]}").ravel()
    _, rows = np.unique(records, return_index=True)
    return rows


def search(setup: Setup, max_states: int) -> tuple[set[Outcome], bool]:
    """Every outcome, and whether some schedule did not end. Breadth first, merging equal states."""
    start = setup.compiled.start(setup.arguments, True)
    states = jax.tree.map(lambda x: np.asarray(x)[None], start)
    # The frontier is pairs of a row of `states` and a step to take from it.
    parents = np.array([0])
    steps = np.array([_NO_STEP])
    found: set[Outcome] = set()
    visited = 0
    for _ in range(setup.max_steps + 1):
        visited += len(parents)
        if visited > max_states:
            raise LimitError(
                f"The search needs more than max_states={max_states:,} states. "
                "Raise that, or use races.sample."
            )
        states, ready, results = _successors(setup.compiled, states, parents, steps)
        distinct = _distinct_rows(states)
        ready = ready[distinct]  # [distinct states, steps]
        ended = distinct[~ready.any(axis=1)]
        found.update(_outcome(results, row) for row in ended)

        rows, steps = np.nonzero(ready)
        parents = distinct[rows]
        if len(parents) == 0:
            return found, False
    return found, True


def outcomes(
    fn: Callable[..., Any],
    /,
    *args: Any,
    reuse: str = "branch",
    mode: str = "parallel",
    max_states: int = 1_000_000,
    max_steps: int | None = None,
) -> set[Outcome]:
    """Every result that some schedule gives.

    Args:
        fn: a JAX function that uses no PRNG keys.
        *args: its arguments, which may be any pytrees.
        reuse: which results keep their buffer: "branch", "all" or "none". See `jnpu.races`.
        mode: the executor: "parallel", "hazards", "sequential" or "trace".
        max_states: the most states that the search may visit.
        max_steps: the most steps in one schedule. By default, ten times the true run's, plus 100.

    Returns:
        A tuple of the flattened results for each outcome. Arrays become nested tuples.

    Raises:
        LimitError: if the search needs more than `max_states` states.
        EndlessLoopError: if some schedule is still running after `max_steps`.

    Example:
        If `i + 1` keeps its buffer, it may overwrite `i` before `2 * i` has read it.

        >>> import numpy as np
        >>> from jax import lax
        >>> from jnpu import races
        >>> def loop():
        ...     def step(carry, _):
        ...         i, total = carry
        ...         return (i + 1, total + 2 * i), None
        ...     return lax.scan(step, (np.int32(0), np.int32(0)), length=2)[0][1]
        >>> sorted(races.outcomes(loop, reuse="all"))
        [(2,), (4,)]
        >>> races.outcomes(loop, reuse="none")
        {(2,)}
    """
    max_states = whole_number("max_states", max_states, least=1, most=MAX_STATES)
    setup = set_up(fn, args, reuse, mode, max_steps)
    found, endless = search(setup, max_states)
    if endless:
        error = EndlessLoopError(
            f"Some schedule is still looping after {setup.max_steps:,} steps, though the true run "
            "ends. races.explain names the race, and this error's .outcomes holds the results of "
            "those that end."
        )
        error.outcomes = frozenset(found)
        raise error
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Samples:
    """The results of random schedules, as `jnpu.races.sample` returns them.

    Attributes:
        results: the function's results, each array with a leading axis of runs.
        finished: False for a run that hit the step limit; its results mean nothing.
        keys: `sample(fn, *args, keys=samples.keys[i : i + 1])` replays run `i`.

    Example:
        >>> import numpy as np
        >>> from jnpu import races
        >>> samples = races.sample(lambda x: x + x, np.int32(2), runs=3)
        >>> samples.results.tolist(), samples.counts
        ([4, 4, 4], Counter({(4,): 3}))
    """

    results: Any
    finished: np.ndarray
    keys: np.ndarray
    _leaves: list[np.ndarray]

    @property
    def counts(self) -> collections.Counter[Outcome]:
        """How often each outcome came up among the finished runs."""
        columns = [_hashable(leaf[self.finished].tolist()) for leaf in self._leaves]
        return collections.Counter(zip(*columns))

    def __repr__(self) -> str:
        counts = sorted(self.counts.items())
        header = f"{len(self.finished):,} schedules, {len(counts):,} outcomes"
        endless = np.count_nonzero(~self.finished)
        if endless:
            header += f", {endless:,} did not end"
        lines = [f"{count:8,}  {outcome}" for outcome, count in counts[:_PRINTED_OUTCOMES]]
        return "\n".join([header, *lines])


_derive_keys = jax.jit(derive_key)


def _in_chunks(setup: Setup, keys: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Each run's results, and whether it ended. Every run in a chunk holds a whole state."""
    aliasing = True

    def run(some_keys: np.ndarray) -> Any:
        return setup.compiled.run(setup.arguments, some_keys, aliasing, setup.max_steps)

    state = jax.tree.leaves(setup.compiled.start(setup.arguments, aliasing))
    chunk = max(1, _STATES_BYTES // sum(leaf.nbytes for leaf in state))
    parts = [jax.device_get(run(keys[i : i + chunk])[:2]) for i in range(0, len(keys) or 1, chunk)]
    return jax.tree.map(lambda *each: np.concatenate(each), *parts)


def sample(
    fn: Callable[..., Any],
    /,
    *args: Any,
    key: ArrayLike | None = 0,
    runs: int = 10_000,
    keys: ArrayLike | None = None,
    reuse: str = "branch",
    mode: str = "parallel",
    max_steps: int | None = None,
) -> Samples:
    """Runs random schedules side by side, in chunks, drawing each step evenly from those ready.

    The set of outcomes is what matters; their frequencies depend on the scheduler.

    Args:
        fn: a JAX function that uses no PRNG keys.
        *args: its arguments, which may be any pytrees.
        key: a JAX key or an integer, from which the schedules are drawn.
        runs: how many schedules to run.
        keys: rows of an earlier sample's `keys`, to replay those runs in place of `key` and `runs`.
        reuse: which results keep their buffer: "branch", "all" or "none". See `jnpu.races`.
        mode: the executor: "parallel", "hazards", "sequential" or "trace".
        max_steps: the most steps in one schedule. By default, ten times the true run's, plus 100.

    Example:
        >>> import numpy as np
        >>> from jax import lax
        >>> from jnpu import races
        >>> def loop():
        ...     def step(carry, _):
        ...         i, total = carry
        ...         return (i + 1, total + 2 * i), None
        ...     return lax.scan(step, (np.int32(0), np.int32(0)), length=2)[0][1]
        >>> sorted(races.sample(loop, reuse="all", runs=100).counts)
        [(2,), (4,)]
    """
    if keys is None:
        runs = whole_number("runs", runs, least=1, most=MAX_RUNS)
        root = run_key(0 if key is None else key)
        keys = _derive_keys(root, np.arange(runs, dtype=U32))
    keys = np.atleast_2d(as_numbers(keys))
    if keys.dtype != U32 or keys.shape[1:] != (2,):
        raise ArgumentError(
            "keys must come from an earlier sample's .keys: "
            f"uint32[runs, 2], not {keys.dtype}{list(keys.shape)}."
        )
    setup = set_up(fn, args, reuse, mode, max_steps)
    leaves, finished = _in_chunks(setup, keys)
    return Samples(setup.compiled.outputs.fill(leaves), finished, keys, leaves)
