"""Walks a traced program, carrying the batch's lane and the findings so far to its outputs."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from .._dtypes import Spec
from .._emulate.policy import Policy
from .._routes import Placement
from .._source import located
from .._walk.frames import Frame, Node
from .._walk.indices import index_parts
from ..ops._primitive import Op
from . import lanes
from .judge import Scope, assumptions, judge
from .lanes import Lane
from .orders import Use
from .report import Finding
from .tracing import BatchTrace

_BREAKS = {
    lanes.POSITION: ("position", "batch"),
    lanes.ONE_KEY: ("position", "batch"),
    lanes.SIZE: ("batch",),
}


class Track(NamedTuple):
    """What is known of one value. `blame` has a bit for each finding that can affect it."""

    lane: Lane | None = None
    blame: int = 0


def _blame(tracks: Sequence[Track]) -> int:
    return functools.reduce(operator.or_, (track.blame for track in tracks), 0)


class Flow:
    """Only findings that reach an output are reported: a batch index that merely picks a sample's own row is not."""

    def __init__(self, traced: BatchTrace, policy: Policy, scope: Scope) -> None:
        self.traced, self.policy, self.scope = traced, policy, scope
        self.host: dict[Placement, None] = {}
        self.assumed: dict[str, dict[str, None]] = {}
        self._found: dict[Any, tuple[int, Finding, set[Any]]] = {}
        self._verdicts: dict[Any, list[Finding]] = {}
        self._inputs: dict[Node, list[Track]] = {}
        self._rewritten: Node | None = None
        self._readers = {
            v: node for node in traced.frame.nodes for v in node.eqn.invars if isinstance(v, Var)
        }

    def findings(self, batched: Sequence[int | None]) -> list[Finding]:
        frame = self.traced.frame
        consts = [self._constant(var) for var in frame.jaxpr.constvars]
        blame = _blame(
            self._run(
                frame, [Track(None if axis is None else Lane(axis, 1)) for axis in batched], consts
            )
        )
        reaching = [
            dataclasses.replace(f, count=len(nodes))
            for bit, f, nodes in self._found.values()
            if blame & bit
        ]
        coupled: dict[Any, Finding] = {}
        # A mean over the batch also divides by its size; one finding says enough about that line.
        for finding in sorted(
            (f for f in reaching if f.basis == "program"), key=lambda f: f.cause != lanes.MIXES
        ):
            coupled.setdefault(finding.source, finding)
        return [f for f in reaching if f.basis != "program" or coupled[f.source] is f]

    def _constant(self, var: Any) -> Track:
        reader = self._readers.get(var)
        if reader is None:
            return Track()
        lane = lanes.default_lane(reader.inputs[reader.eqn.invars.index(var)])
        cause = (lanes.POSITION if lane else lanes.SIZE) if var in self.traced.sized else None
        return Track(lane, self._coupling(reader, cause))

    def _run(
        self, frame: Frame, tracks: Sequence[Track], consts: Sequence[Track] | None = None
    ) -> list[Track]:
        return frame.evaluate(
            tracks, self._visit, consts or [Track()] * len(frame.consts), lambda _: Track()
        )

    def _record(self, node: Node, finding: Finding) -> int:
        key = node.source, finding.axis, finding.op, finding.shapes, finding.cause, finding.cure
        placed = dataclasses.replace(finding, source=node.source, scope=node.scope)
        bit, _, nodes = self._found.setdefault(key, (1 << len(self._found), placed, set()))
        nodes.add(self._rewritten or node)
        return bit

    def _coupling(self, node: Node, cause: str | None) -> int:
        axes = [
            axis
            for axis in _BREAKS.get(cause or "", ("batch", "position"))
            if axis in self.scope.check
        ]
        if (
            cause is None
            or not axes
            or (self._rewritten and not self.policy.overridden(self._rewritten))
        ):
            return 0
        shapes = " ".join(str(Spec.of(aval)) for aval in node.inputs or node.outputs)
        name = dict(node.params.get("options", ())).get("name", node.name.removeprefix("jnpu_"))
        return self._record(
            node, Finding(axes[0], name, node.source, shapes, cause, "program", None)
        )

    def _visit(self, node: Node, tracks: list[Track]) -> list[Track]:
        self._inputs[node] = tracks
        if node.frames and not self.policy.overridden(node):
            return self._nested(node, tracks)
        given = [track.lane for track in tracks]
        outputs, cause = lanes.follow(node, given)
        blame = self._inherited(node, tracks) | self._coupling(node, cause)
        if node in self.traced.sized:
            blame |= self._coupling(node, lanes.SIZE)
        with located():
            if isinstance(op := node.eqn.primitive, Op):
                blame |= self._op(op, node, [*given, outputs[0]], cause is None)
            elif expansion := self.policy.expand(node):
                outer, self._rewritten = self._rewritten, self._rewritten or node
                blame |= _blame(self._run(expansion, [Track(lane) for lane in given]))
                self._rewritten = outer
            elif self.policy.overridden(node):
                self.host[
                    Placement(
                        node.name,
                        tuple(str(aval.dtype) for aval in node.inputs),
                        "host",
                        node.source,
                    )
                ] = None
        return [Track(lane, blame) for lane in outputs]

    def _inherited(self, node: Node, tracks: list[Track]) -> int:
        column = (
            lanes.own_sample_column(node, [track.lane for track in tracks])
            if lanes.indexes(node)
            else None
        )
        if column is None:
            return _blame(tracks)
        parts = index_parts(node)
        others = (
            [track for i, track in enumerate(self._inputs[parts]) if i != column] if parts else []
        )
        return _blame([tracks[0], *others, *tracks[2:]])

    def _op(self, op: Op, node: Node, op_lanes: list[Lane | None], separate: bool) -> int:
        params = self.policy.op_params(node)
        follows = separate and op_lanes[-1] is not None and op.name != "jnpu_scatter"
        key = op, tuple(params.items()), tuple(node.inputs), tuple(op_lanes), follows
        if key not in self._verdicts:
            use = Use(op, params, node.inputs, node.outputs[0], op_lanes)
            reduces = bool(use.stages(self.scope.example_size))
            self._verdicts[key] = judge(use, self.scope, follows) if reduces else []
            for sentence in assumptions(use, self._verdicts[key], self.scope) if reduces else ():
                self.assumed.setdefault(sentence, {})[use.name] = None
        return functools.reduce(
            operator.or_, (self._record(node, finding) for finding in self._verdicts[key]), 0
        )

    def _joined(self, node: Node, left: Sequence[Track], right: Sequence[Track]) -> list[Track]:
        """Values that may come from either side: two branches, or two iterations."""
        joined = []
        for a, b in zip(left, right):
            clash = (
                a.lane and b.lane and None not in (a.lane.inner, b.lane.inner) and a.lane != b.lane
            )
            lane = a.lane if a.lane and a.lane.inner else b.lane
            joined.append(
                Track(
                    lane, a.blame | b.blame | self._coupling(node, lanes.MIXES if clash else None)
                )
            )
        return joined

    def _nested(self, node: Node, tracks: list[Track]) -> list[Track]:
        if node.callee:
            return self._run(node.callee, node.callee_inputs(tracks))
        if node.name == "shard_map":
            return self._sharded(node, tracks)
        if node.name == "cond":
            branches = [self._run(frame, tracks[1:]) for frame in node.frames]
            outputs = functools.reduce(functools.partial(self._joined, node), branches)
            return [Track(track.lane, track.blame | tracks[0].blame) for track in outputs]
        return self._scan(node, tracks) if node.name == "scan" else self._while(node, tracks)

    def _sharded(self, node: Node, tracks: list[Track]) -> list[Track]:
        outputs = self._run(node.frames[0], tracks)
        specs = zip(tracks, node.params["in_specs"])
        split = any(t.lane and t.lane.axis < len(spec) and spec[t.lane.axis] for t, spec in specs)
        talks = any(
            ("axes" in n.params and n.name.startswith(("psum", "pm"))) or "axis_name" in n.params
            for n in node.frames[0].walk()
        )
        blame = self._coupling(node, lanes.MIXES if split and talks else None)
        return [
            Track(lanes.default_lane(aval, t.lane and t.lane.inner), t.blame | blame)
            for aval, t in zip(node.outputs, outputs)
        ]

    def _while(self, node: Node, tracks: list[Track]) -> list[Track]:
        test_consts, body_consts, carries = node.loop_inputs(tracks)
        while True:
            (test,) = self._run(node.frames[0], test_consts + carries)
            updated = [
                Track(t.lane, t.blame | test.blame)
                for t in self._run(node.frames[1], body_consts + carries)
            ]
            if (joined := self._joined(node, carries, updated)) == carries:
                return carries
            carries = joined

    def _scan(self, node: Node, tracks: list[Track]) -> list[Track]:
        consts, carries, sequences = node.loop_inputs(tracks)
        over_batch = [t.lane for t in sequences if t.lane and t.lane.axis == 0]
        # A loop over the samples keeps them apart only if it carries nothing from one to the next.
        if node in self.traced.sized or not isinstance(node.params["length"], int):
            apart = not carries and len({lane.inner for lane in over_batch} - {None}) <= 1
            blame = self._coupling(node, None if apart else lanes.MIXES)
        else:
            blame = 0
        slices = [
            Track(
                t.lane._replace(axis=t.lane.axis - 1) if t.lane and t.lane.axis else None, t.blame
            )
            for t in sequences
        ]
        while True:
            outputs = self._run(node.frames[0], consts + carries + slices)
            if (joined := self._joined(node, carries, outputs)) == carries:
                break
            carries = joined
        inner = next((lane.inner for lane in over_batch if lane.inner), None)
        results = zip(node.outputs, carries + outputs[len(carries) :])
        if any(lanes.layout(tuple(aval.shape)) is True for aval in node.outputs):
            blame |= self._coupling(node, lanes.MIXES)
        return [
            Track(lanes.default_lane(aval, t.lane.inner if t.lane else inner), t.blame | blame)
            for aval, t in results
        ]
