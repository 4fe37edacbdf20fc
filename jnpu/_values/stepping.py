"""Runs a JAX function piece by piece, with its loops in Python, and shows each op to a watcher."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import _compat
from .._dispatch.auto_sharding import cut_by_compiler, refuse_unknown_cuts
from .._dispatch.dispatch import Decision, Dispatched, dispatch
from .._dispatch.exact import EXACT, has_floats
from .._dispatch.launch import Launch
from .._dispatch.settings import Settings
from .._dtypes import as_operand
from .._emulate.cache import cached_program
from .._emulate.interpreter import Count, Interpreter, item_of, where_going
from .._emulate.pieces import Cutter, Values
from .._emulate.transform import trace_to_emulate
from .._errors import ArgumentError, UnmodelledOpError
from .._source import current_line
from .._walk.frames import CONTROL_FLOW
from .._walk.program import Program, Step, flatten
from .._walk.trace import Skeleton, as_jit_takes_it, split_call
from ..ops._op import op_p
from .executed import Executed, Site, Watcher

_LAG = 32  # Ops.


def _is_control_flow(step: Step) -> bool:
    return bool(step.programs) and step.node.name in CONTROL_FLOW


def _computes_floats(step: Step) -> bool:
    return not _is_control_flow(step) and step.node.name not in EXACT and has_floats(step.node)


def _are_numbers(x: Any) -> bool:
    return isinstance(getattr(x, "dtype", np.dtype(float)), np.dtype)


@jax.jit
def _items(sequences: list[Array], position: Any) -> list[Array]:
    return [item_of(sequence, position) for sequence in sequences]


@jax.tree_util.register_static
class _Stepped:
    """One trace of a function, with all that stays the same from call to call."""

    def __init__(self, dispatched: Dispatched, outputs: Skeleton) -> None:
        self.dispatched = dispatched
        self.outputs = outputs
        self._caller = current_line()
        self.pieces = functools.cache(Cutter(dispatched, _computes_floats, _is_control_flow).cut)
        self.describe = functools.cache(self._describe)
        self.shown = functools.cache(lambda piece: list(filter(_computes_floats, piece.steps)))

    def _describe(self, step: Step) -> tuple[Site, list[Launch]]:
        node = step.node
        kind = node.params["op"].name if node.eqn.primitive is op_p else node.name
        launches = list(self.dispatched.launches(Program([], [step], [])))
        return Site(kind, node.source, node.scope, node.backward).seen_from(self._caller), launches

    def size(self, program: Program, watcher: Watcher) -> int:
        """The least that a run shows: a `while` may take no pass, and a branch may not be taken."""
        shown = set()
        in_loops = 0
        for step in program.steps:
            if step.node.name == "scan" and step.programs:
                in_loops += step.node.params["length"] * self.size(step.programs[0], watcher)
            elif _computes_floats(step) and watcher.wants(step.node.scope):
                shown.update(step.outputs)
        return in_loops + sum(math.prod(x.aval.shape) * x.aval.dtype.itemsize for x in shown)


class _Run:
    def __init__(self, stepped: _Stepped, key: Array | None, watcher: Watcher) -> None:
        self._stepped = stepped
        self._key = key
        self._watcher = watcher
        self._races_run: Count = np.uint32(0)
        self._waiting: collections.deque[Executed] = collections.deque()

    def catch_up(self, lag: int = 0) -> None:
        """The watcher lags behind, since JAX would stand idle if it waited for each piece."""
        while len(self._waiting) > lag:
            self._watcher.see(self._waiting.popleft())

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        values = Values(zip(program.inputs, args, strict=True))
        for piece, run, last_read in self._stepped.pieces(program):
            if run is None:
                (step,) = piece.steps
                enter = {"cond": self._cond, "scan": self._scan, "while": self._while}
                values.update(
                    zip(step.outputs, enter[step.node.name](step, values.read(step.inputs)))
                )
            else:
                races_before = self._races_run
                self._races_run, outputs = run(self._key, races_before, *values.read(piece.inputs))
                values.update(zip(piece.outputs, outputs))
                for step in self._stepped.shown(piece):
                    self._show(step, values, races_before)
                self.catch_up(_LAG)
            values.drop(last_read)
        return values.read(program.outputs)

    def _show(self, step: Step, values: Values, races_run: Count) -> None:
        site, launches = self._stepped.describe(step)
        if not self._watcher.wants(site.scope):
            return
        inputs = values.read(step.inputs)

        def unsaturated() -> list[Any]:
            interpreter = Interpreter(self._stepped.dispatched, self._key, may_saturate=False)
            return interpreter.counted(
                Program(step.inputs, [step], step.outputs), races_run, *inputs
            )[1]

        outputs = list(filter(_are_numbers, values.read(step.outputs)))
        self._waiting.append(
            Executed(site, launches, list(filter(_are_numbers, inputs)), outputs, unsaturated)
        )

    def _cond(self, step: Step, inputs: list[Any]) -> list[Any]:
        index, *operands = inputs
        return self.run(step.programs[min(max(int(index), 0), len(step.programs) - 1)], operands)

    def _scan(self, step: Step, inputs: list[Any]) -> list[Any]:
        consts, carries, sequences = step.node.loop_inputs(inputs)
        direction = -1 if step.node.params["reverse"] else 1
        passes = []
        for position in range(step.node.params["length"])[::direction]:
            outputs = self.run(step.programs[0], [*consts, *carries, *_items(sequences, position)])
            carries = outputs[: len(carries)]
            passes.append(outputs[len(carries) :])
        if not passes:
            return carries + [
                jnp.zeros(x.shape, x.dtype) for x in step.node.outputs[len(carries) :]
            ]
        return carries + [as_operand(np.stack(items[::direction])) for items in zip(*passes)]

    def _while(self, step: Step, inputs: list[Any]) -> list[Any]:
        test, body = step.programs
        test_consts, body_consts, carries = step.node.loop_inputs(inputs)
        while np.any(going := as_operand(self.run(test, test_consts + carries)[0])):
            updated = self.run(body, body_consts + carries)
            carries = [
                where_going(going, *map(as_operand, pair)) if going.ndim else pair[0]
                for pair in zip(updated, carries)
            ]
        return carries


def _stepper(
    settings: Settings | None, cut_inputs: tuple[int, ...], current_call: Callable[[], Skeleton]
) -> Callable[..., _Stepped]:
    """The `jit` serves only as a cache of traces, by the arguments' types."""

    def prepare(arrays: list[Any]) -> _Stepped:
        frame, outputs = trace_to_emulate(current_call(), arrays)
        if any(_compat.is_reference(aval) for node in frame.walk() for aval in node.inputs):
            raise UnmodelledOpError("A function with mutable references cannot be run op by op.")
        if settings is None:
            program = flatten(frame, lambda node: False)
            return _Stepped(Dispatched(program, dict.fromkeys(program.walk(), Decision())), outputs)
        settings.check_names(frame)
        refuse_unknown_cuts(frame, settings, cut_inputs)
        return _Stepped(dispatch(frame, settings), outputs)

    return jax.jit(prepare)


def watch_jax(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    settings: Settings | None,
    key: Array | None,
    watcher: Watcher,
) -> Any:
    """What `fn` returns. Without settings, the arithmetic is the host's own."""
    if isinstance(fn, functools.partial) and not isinstance(fn, jax.tree_util.Partial):
        # Its parts are what a cache can recognise.
        args, kwargs = (*fn.args, *args), fn.keywords | kwargs
        fn = fn.func
    call, arrays = split_call(fn, args, kwargs)
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in (*arrays, key)):
        raise ArgumentError("This needs values, so it takes no shapes and cannot be transformed.")
    cut_inputs = cut_by_compiler(arrays)
    build = functools.partial(_stepper, settings, cut_inputs)
    arrays = [as_operand(as_jit_takes_it(x)) for x in arrays]
    # An object that could have changed is traced anew, since nothing owns this call.
    stepped = cached_program(call, ("stepped", settings, cut_inputs), watcher, build)(arrays)
    program = stepped.dispatched.program
    watcher.expect(stepped.size(program, watcher))
    run = _Run(stepped, key, watcher)
    results = run.run(program, arrays)
    run.catch_up()
    return stepped.outputs.fill(list(map(as_operand, results)))
