"""Drives the machine: along random schedules, or along all of them."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._compare import as_numbers
from .._dtypes import I32, U32, Spec, as_operand
from .._errors import ArgumentError, EndlessLoopError, LimitError, whole_number
from .._numerics.philox import derive_key, philox
from .._walk.trace import Skeleton, as_jit_takes_it, split_call, trace
from ..ops._call import run_key
from ._machine import Machine, State
from ._program import Program

MAX_RUNS, MAX_STATES, MAX_STEPS = 10_000_000, 10_000_000, 100_000
_REUSES, _MODES = ("branch", "all", "none"), ("parallel", "hazards", "sequential", "trace")
_EXPANDED_AT_ONCE = 128

Outcome = tuple[Any, ...]


def _keeping_64_bits(fn: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with jax.enable_x64(True):
            return fn(*args)

    return call


class Compiled:
    """One function's machine, with its jitted drivers."""

    def __init__(self, call: Skeleton, shapes: Sequence[Any], reuse: str, mode: str) -> None:
        frame, self.outputs, _ = trace(call, shapes)
        self.program = Program(frame, reuse)
        self.program.add_edges(mode)
        self.machine = Machine(self.program)
        self.run = _keeping_64_bits(jax.jit(jax.vmap(self._run, (None, 0, None, None))))
        self.start = _keeping_64_bits(jax.jit(self.machine.start))
        self.expand = _keeping_64_bits(jax.jit(jax.vmap(self._expand)))

    def _run(
        self, arguments: list[Array], key: Array, aliasing: Array, max_steps: Array
    ) -> tuple[list[Array], Array, Array]:
        """One schedule, which picks uniformly among the ready steps."""

        def take_step(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, count = carry
            ready = self.machine.ready(state)
            ranks = list(itertools.accumulate(flag.astype(U32) for flag in ready)) or [
                jnp.zeros((), U32)
            ]
            pick = lax.mulhi(philox(tuple(key), (count, 2, 0, 0))[0], ranks[-1])
            chosen = functools.reduce(lax.add, ((rank <= pick).astype(I32) for rank in ranks))
            return self.machine.advance(state, chosen), count + 1

        start = self.machine.start(arguments, aliasing), jnp.zeros((), I32)
        state, count = lax.while_loop(
            lambda carry: carry[0].pending.any() & (carry[1] < max_steps), take_step, start
        )
        return self.machine.results(state), ~state.pending.any(), count

    def _expand(self, state: State, chosen: Array) -> tuple[State, Array, list[Array]]:
        state = self.machine.advance(state, chosen)
        return state, jnp.array(self.machine.ready(state), bool), self.machine.results(state)


class Setup(NamedTuple):
    compiled: Compiled
    arguments: list[Array]
    truth: Outcome
    max_steps: int


_compiled = functools.lru_cache(maxsize=32)(Compiled)


def _outcome(leaves: Sequence[Any]) -> Outcome:
    def frozen(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(frozen, value))
        return value if value == value else np.nan  # One NaN object, so that sets merge them.

    return tuple(frozen(np.asarray(leaf).tolist()) for leaf in leaves)


def _with_array_results(fn: Callable[..., Any], *args: Any) -> Any:
    """A result that is a Python number belongs in the outcome too."""
    return jax.tree.map(
        lambda leaf: jnp.asarray(leaf) if isinstance(leaf, int | float) else leaf, fn(*args)
    )


def set_up(
    fn: Callable[..., Any], args: Sequence[Any], reuse: str, mode: str, max_steps: int | None
) -> Setup:
    """Compiles `fn` and runs it once without aliases, for its true result and its length."""
    for name, value, allowed in (("reuse", reuse, _REUSES), ("mode", mode, _MODES)):
        if value not in allowed:
            raise ArgumentError(f"{name}={value!r} is not defined. Use one of {allowed}.")
    limit = (
        MAX_STEPS
        if max_steps is None
        else whole_number("max_steps", max_steps, least=1, most=MAX_STEPS)
    )
    split_call(fn, (), {})
    call, arrays = split_call(_with_array_results, (fn, *args), {})
    arguments = [as_operand(as_jit_takes_it(x)) for x in arrays]
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended) for x in arguments):
        raise ArgumentError("jnpu.races does not take PRNG keys. Pass the draws in.")
    compiled = _compiled(call, tuple(map(Spec.of, arguments)), reuse, mode)
    results, finished, steps = jax.device_get(
        compiled.run(arguments, np.zeros((1, 2), U32), False, limit)
    )
    if not finished[0]:
        raise EndlessLoopError(
            f"Even without a race, the function does not end within {limit:,} steps."
        )
    truth = _outcome([leaf[0] for leaf in results])
    return Setup(compiled, arguments, truth, max_steps or min(MAX_STEPS, 10 * int(steps[0]) + 100))


def search(setup: Setup, max_states: int) -> tuple[set[Outcome], bool]:
    """Breadth first, merging equal states. Returns the outcomes, and whether some schedule did not end."""
    compiled, found, visited = setup.compiled, set(), 0
    states = jax.tree.map(lambda x: np.asarray(x)[None], compiled.start(setup.arguments, True))
    parents, choices = np.zeros(1, int), np.array([-1])
    for _ in range(setup.max_steps + 1):
        if (visited := visited + len(parents)) > max_states:
            raise LimitError(
                f"The search needs more than max_states={max_states:,} states. Raise that, or use races.sample."
            )
        parts = []
        for begin in range(0, len(parents), _EXPANDED_AT_ONCE):
            rows, steps = (
                np.resize(x[begin : begin + _EXPANDED_AT_ONCE], _EXPANDED_AT_ONCE)
                for x in (parents, choices)
            )
            parts.append(
                compiled.expand(
                    jax.tree.map(lambda x, rows=rows: x[rows], states), steps.astype(I32)
                )
            )
        states, ready, results = jax.tree.map(
            lambda *xs: np.concatenate(xs), *jax.device_get(parts)
        )
        raw = np.concatenate(
            [x.reshape(len(x), -1).view(np.uint8) for x in jax.tree.leaves(states)], 1
        )
        distinct = np.unique(raw.view(f"V{raw.shape[1]}").ravel(), return_index=True)[1]
        found |= {
            _outcome([leaf[i] for leaf in results]) for i in distinct[~ready[distinct].any(1)]
        }
        rows, choices = np.nonzero(ready[distinct])
        if not len(parents := distinct[rows]):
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
    """Every result that some schedule gives, as tuples of the flattened results. Arrays become nested tuples.

    `max_steps` bounds one schedule; by default it is ten times the length of the true run, plus 100.

    Raises:
        LimitError: if the search needs more than `max_states` states.
        EndlessLoopError: if some schedule is still running after `max_steps`.
    """
    max_states = whole_number("max_states", max_states, least=1, most=MAX_STATES)
    setup = set_up(fn, args, reuse, mode, max_steps)
    found, endless = search(setup, max_states)
    if endless:
        error = EndlessLoopError(
            f"Some schedule is still looping after {setup.max_steps:,} steps, though the true run ends. "
            "races.explain names the race, and this error's .outcomes holds the results of those that end."
        )
        error.outcomes = frozenset(found)
        raise error
    return found


@dataclasses.dataclass(frozen=True, repr=False)
class Samples:
    """The results of random schedules.

    Attributes:
        results: the function's results, each array with a leading axis of runs.
        finished: False for a run that hit the step limit; its results mean nothing.
        keys: `sample(fn, *args, keys=samples.keys[i : i + 1])` replays run `i`.
    """

    results: Any
    finished: np.ndarray
    keys: np.ndarray
    _leaves: list[np.ndarray]

    @property
    def counts(self) -> collections.Counter[Outcome]:
        """How often each outcome came up among the finished runs."""
        leaves = [leaf[self.finished] for leaf in self._leaves]
        return collections.Counter(zip(*(_outcome([leaf])[0] for leaf in leaves)))

    def __repr__(self) -> str:
        lines = [f"{count:8,}  {outcome}" for outcome, count in sorted(self.counts.items())[:40]]
        endless = np.count_nonzero(~self.finished)
        header = (
            f"{len(self.finished):,} schedules, {len(self.counts):,} outcomes"
            + f", {endless:,} did not end" * bool(endless)
        )
        return "\n".join([header, *lines])


_derive_keys = jax.jit(derive_key)


def sample(
    fn: Callable[..., Any],
    /,
    *args: Any,
    key: Any = 0,
    runs: int = 10_000,
    keys: Any = None,
    reuse: str = "branch",
    mode: str = "parallel",
    max_steps: int | None = None,
) -> Samples:
    """Runs random schedules as one `jit(vmap(...))`. Each step is drawn uniformly from those that are ready.

    The set of outcomes is what matters; their frequencies depend on the scheduler. `keys` replays the
    given runs of an earlier sample, in place of `key` and `runs`.
    """
    if keys is None:
        numbers = np.arange(whole_number("runs", runs, least=1, most=MAX_RUNS), dtype=U32)
        keys = _derive_keys(run_key(0 if key is None else key), numbers)
    keys = np.atleast_2d(as_numbers(keys))
    if keys.dtype != U32 or keys.shape[1:] != (2,):
        raise ArgumentError(
            f"keys must come from an earlier sample's .keys: uint32[runs, 2], not {keys.dtype}{list(keys.shape)}."
        )
    compiled, arguments, _, limit = set_up(fn, args, reuse, mode, max_steps)
    leaves, finished, _ = jax.device_get(compiled.run(arguments, keys, True, limit))
    return Samples(compiled.outputs.fill(leaves), finished, keys, leaves)
