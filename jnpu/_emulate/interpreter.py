"""Evaluates a dispatched program."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .. import _compat
from .._chips.device import without_saturation
from .._dispatch.dispatch import Dispatched
from .._dispatch.exact import has_floats
from .._dispatch.launch import Launch
from .._dtypes import BF16, I32, as_operand
from .._numerics.philox import derive_key
from .._numerics.rounding import bits, from_bits
from .._order.hints import read_slice
from .._source import with_line
from .._walk.frames import Node
from .._walk.program import Program, Step, Value
from ..ops._op import Context, missing_key

logger = logging.getLogger("jnpu")
_derive_key = jax.jit(derive_key)

Count = Any
"""How many racing ops have run: a uint32 that loops and branches carry."""


class Interpreter:
    """One pass over a program. It counts the racing ops, to give each its own key."""

    def __init__(
        self, dispatched: Dispatched, key: Array | None, may_saturate: bool = True
    ) -> None:
        self.may_saturate = may_saturate
        self.decisions = dispatched.decisions
        self.key = key
        self.races_run: Count = np.uint32(0)
        self.sharded = False
        self.rewriting: Node | None = None

    def run(self, program: Program, args: Sequence[Any]) -> list[Any]:
        values = dict(zip(program.inputs, args, strict=True))

        def read(wanted: Sequence[Value]) -> list[Any]:
            return [values.get(value, value.constant) for value in wanted]

        for step in program.steps:
            users_node = self.rewriting or step.node
            with _compat.source_context(step.names, users_node.traceback):
                results = self._take(step, read(step.inputs), users_node)
            values.update(zip(step.outputs, results, strict=True))
        return read(program.outputs)

    def _take(self, step: Step, inputs: list[Any], users_node: Node) -> Sequence[Any]:
        node = step.node
        launch, rewrite, _ = self.decisions[step]
        if step.programs:
            enter = {
                "cond": self._cond,
                "scan": self._scan,
                "while": self._while,
                "shard_map": self._shard_map,
            }
            self.races_run, outputs = enter[node.name](step, inputs)
            return outputs
        if rewrite:
            outer, self.rewriting = self.rewriting, users_node
            outputs = self.run(rewrite, inputs)
            self.rewriting = outer
            return outputs
        # Integers are exact wherever they run, so only `routes` minds that a chip refuses them.
        if launch and launch.error and (launch.engine == "unknown" or has_floats(node)):
            raise with_line(launch.error, users_node.source)
        if launch and launch.op:
            return [self._launch(launch, inputs, users_node)]
        if node.name == "pvary" and self.sharded:
            return inputs  # `_shard_map` does not track what varies between shards.
        return node.bind(inputs)

    def _launch(self, launch: Launch, inputs: list[Any], users_node: Node) -> Array:
        assert launch.op is not None
        if logger.isEnabledFor(logging.INFO):
            name = f"{users_node.scope}/{launch.name}".lstrip("/")
            level = launch.device.level
            message = "node %s: deterministic=%d, level=%d (%s)"
            logger.info(message, name, level > 0, level, users_node.source)
        operands = inputs[: len(launch.inputs)]
        key = inputs[-1] if len(inputs) > len(operands) else None
        if key is None and launch.op.takes_key and launch.plan.races:
            if self.key is None:
                raise with_line(missing_key(launch.plan), users_node.source)
            key = _derive_key(self.key, self.races_run)
            self.races_run = self.races_run + np.uint32(1)
        device = launch.device if self.may_saturate else without_saturation(launch.device)
        return launch.op.bind(Context(device, key=key), *operands)

    def counted(self, program: Program, races_run: Count, *args: Any) -> tuple[Count, list[Any]]:
        """Runs a nested program, with the count passed in and out."""
        self.races_run = races_run
        outputs = self.run(program, args)
        return self.races_run, outputs

    def _cond(self, step: Step, inputs: list[Any]) -> tuple[Count, Sequence[Any]]:
        index, *operands = inputs
        branches = [functools.partial(self.counted, program) for program in step.programs]
        return lax.switch(index, branches, self.races_run, *operands)

    def _scan(self, step: Step, inputs: list[Any]) -> tuple[Count, Sequence[Any]]:
        """On the CPU, a plain scan would convert each whole bfloat16 stack to float32 and back.

        So this one slices its inputs itself, and stacks bfloat16 outputs as integers.
        """
        consts, carries, sequences = step.node.loop_inputs(inputs)
        stacks = step.node.outputs[len(carries) :]
        length, reverse = step.node.params["length"], step.node.params["reverse"]
        if length == 0:
            return self.races_run, carries + [
                lax.full(aval.shape, 0, aval.dtype) for aval in stacks
            ]

        def body(state: tuple[Count, list[Any]], position: Array) -> Any:
            count, carries = state
            slices = [item_of(sequence, position) for sequence in sequences]
            count, outputs = self.counted(step.programs[0], count, *consts, *carries, *slices)
            items = map(as_operand, outputs[len(carries) :])
            stored = [bits(item) if item.dtype == BF16 else item for item in items]
            return (count, outputs[: len(carries)]), stored

        initial = (self.races_run, carries)
        (count, carries), stored = lax.scan(body, initial, lax.iota(I32, length), length, reverse)
        restored = [
            from_bits(stack, BF16) if aval.dtype == BF16 else stack
            for stack, aval in zip(stored, stacks)
        ]
        return count, carries + restored

    def _while(self, step: Step, inputs: list[Any]) -> tuple[Count, Sequence[Any]]:
        test, body = step.programs
        test_consts, body_consts, carries = step.node.loop_inputs(inputs)

        def tested(count: Count, carries: list[Any]) -> tuple[Array, Count, list[Any]]:
            count, (going,) = self.counted(test, count, *test_consts, *carries)
            return going, count, carries

        def iterate(state: tuple[Array, Count, list[Any]]) -> tuple[Array, Count, list[Any]]:
            going, count, carries = state
            count, updated = self.counted(body, count, *body_consts, *carries)
            return tested(
                count, [where_going(going, new, old) for new, old in zip(updated, carries)]
            )

        initial = tested(self.races_run, carries)
        _, count, carries = lax.while_loop(lambda state: state[0].any(), iterate, initial)
        return count, carries

    def _shard_map(self, step: Step, inputs: list[Any]) -> tuple[Count, Sequence[Any]]:
        arguments = _compat.shard_map_arguments(step.node.eqn)

        def body(races_run: Count, key: Array | None, *args: Any) -> tuple[Count, tuple[Any, ...]]:
            outer = self.key, self.sharded
            self.key = key
            self.sharded = True
            count, outputs = self.counted(step.programs[0], races_run, *args)
            self.key, self.sharded = outer
            return count, tuple(outputs)

        # JAX has already checked what varies between shards, and the rules need not repeat that.
        sharded = jax.shard_map(
            body,
            mesh=arguments.mesh,
            in_specs=(jax.P(), jax.P(), *arguments.in_specs),
            out_specs=(jax.P(), arguments.out_specs),
            axis_names=arguments.axis_names,
            check_vma=False,
        )
        return sharded(self.races_run, self.key, *inputs)


def item_of(sequence: Array, position: Array) -> Array:
    shape = sequence.shape[1:]
    return read_slice(sequence, [position, *[0] * len(shape)], (1, *shape)).reshape(shape)


def where_going(going: Array, new: Array, old: Array) -> Array:
    """Under an inner vmap a loop's test has batch axes, and finished samples keep their values."""
    if not going.ndim:
        return new
    return lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
