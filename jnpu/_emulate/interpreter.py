"""Evaluates a traced program on the emulated chip."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .._dtypes import BF16, I32, Spec, as_operand
from .._errors import DtypeError
from .._numerics.philox import derive_key
from .._numerics.rounding import bits, from_bits
from .._order.hints import read_slice
from .._source import located
from .._walk.frames import Frame, Node
from ..ops._primitive import Op, missing_key
from .exact import exact_route, has_floats
from .policy import Policy, Settings

logger = logging.getLogger("jnpu")
_derive_key = jax.jit(derive_key)


class Interpreter:
    """One pass over a program. It counts the racing ops that have run, and gives each its own key."""

    def __init__(self, settings: Settings, key: Array | None) -> None:
        self.policy, self.key = Policy(settings), key
        self.races_run: Any = np.uint32(0)
        self.sharded = False

    def run(
        self, frame: Frame, args: Sequence[Any], consts: Sequence[Any] | None = None
    ) -> list[Any]:
        return frame.evaluate(args, self._visit, consts)

    def _visit(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        with located():
            if isinstance(op := node.eqn.primitive, Op):
                return [self._launch(op, node, inputs)]
            if node.name == "pvary" and self.sharded:
                return inputs
            if not self.policy.overridden(node):
                if node.callee:
                    return self.run(node.callee, node.callee_inputs(inputs))
                if node.frames:
                    self.races_run, outputs = getattr(self, f"_{node.name}")(node, inputs)
                    return outputs
            if frame := self.policy.expand(node, [jax.typeof(x) for x in inputs]):
                return self.run(frame, inputs)
            if has_floats(node) and not self.policy.overridden(node):
                route = exact_route(node, self.policy.device(node))
                if route and route.refusal:
                    raise DtypeError(f"{node.name} of {Spec.of(node.inputs[-1])}: {route.refusal}")
            return node.bind(inputs)

    def _launch(self, op: Op, node: Node, inputs: list[Any]) -> Array:
        params = self.policy.op_params(node)
        plan = op.plan(node.inputs, params)
        if logger.isEnabledFor(logging.INFO):
            name, level = f"{node.scope}/{plan.op}".lstrip("/"), plan.device.level
            logger.info(
                "node %s: deterministic=%d, level=%d (%s)", name, level > 0, level, node.source
            )
        if plan.races and not params["keyed"]:
            if self.key is None:
                raise missing_key(plan)
            inputs, params["keyed"] = [*inputs, _derive_key(self.key, self.races_run)], True
            self.races_run = self.races_run + np.uint32(1)
        return op.bind(*inputs, **params)

    def _counted(self, frame: Frame, races_run: Any, *args: Any) -> tuple[Any, list[Any]]:
        """Runs a nested program, with the count passed in and out."""
        self.races_run = races_run
        outputs = self.run(frame, args)
        return self.races_run, outputs

    def _cond(self, node: Node, inputs: list[Any]) -> Any:
        branches = [functools.partial(self._counted, frame) for frame in node.frames]
        return lax.switch(inputs[0], branches, self.races_run, *inputs[1:])

    def _scan(self, node: Node, inputs: list[Any]) -> Any:
        consts, carries, sequences = node.loop_inputs(inputs)

        def body(state: Any, position: Array) -> Any:
            slices = [
                read_slice(x, [position, *[0] * (x.ndim - 1)], (1, *x.shape[1:])).reshape(
                    x.shape[1:]
                )
                for x in sequences
            ]
            count, outputs = self._counted(node.frames[0], state[0], *consts, *state[1], *slices)
            return (count, outputs[: len(carries)]), [
                bits(y) if y.dtype == BF16 else y for y in map(as_operand, outputs[len(carries) :])
            ]

        length, reverse = node.params["length"], node.params["reverse"]
        if length == 0:
            return self.races_run, carries + [
                lax.full(aval.shape, 0, aval.dtype) for aval in node.outputs[len(carries) :]
            ]
        # On the CPU, a plain scan would convert the whole of each bfloat16 stack to float32 and back.
        (count, carries), stacked = lax.scan(
            body, (self.races_run, carries), lax.iota(I32, length), length, reverse
        )
        restored = zip(stacked, node.outputs[len(carries) :])
        return count, carries + [
            from_bits(ys, BF16) if aval.dtype == BF16 else ys for ys, aval in restored
        ]

    def _while(self, node: Node, inputs: list[Any]) -> Any:
        (test, body), (test_consts, body_consts, carries) = node.frames, node.loop_inputs(inputs)

        def tested(count: Any, carries: list[Any]) -> Any:
            count, (going,) = self._counted(test, count, *test_consts, *carries)
            return going, count, carries

        def step(state: Any) -> Any:
            going, count, carries = state
            count, updated = self._counted(body, count, *body_consts, *carries)
            # Under an inner vmap the test has a batch axis, and finished samples keep their values.
            return tested(
                count, [_where_going(going, new, old) for new, old in zip(updated, carries)]
            )

        return lax.while_loop(lambda state: state[0].any(), step, tested(self.races_run, carries))[
            1:
        ]

    def _shard_map(self, node: Node, inputs: list[Any]) -> Any:
        params = node.params

        def body(races_run: Any, key: Array | None, *args: Any) -> Any:
            outer, self.key, self.sharded = (self.key, self.sharded), key, True
            count, outputs = self._counted(node.frames[0], races_run, *args)
            self.key, self.sharded = outer
            return count, tuple(outputs)

        # JAX has already checked what varies between shards, and the rules need not repeat that.
        sharded: Callable[..., Any] = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(jax.P(), jax.P(), *params["in_specs"]),
            out_specs=(jax.P(), tuple(params["out_specs"])),
            axis_names=params["newly_manual_axes"],
            check_vma=False,
        )
        return sharded(self.races_run, self.key, *inputs)


def _where_going(going: Array, new: Array, old: Array) -> Array:
    return (
        lax.select(lax.broadcast_in_dim(going, new.shape, range(going.ndim)), new, old)
        if going.ndim
        else new
    )
