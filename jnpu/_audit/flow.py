"""Walks a program, carrying the samples' layout and the blame so far to its results.

Only what reaches a result is reported.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import _compat
from .._dispatch.explicit_sharding import mesh_axes
from . import masks
from .follow import Follower
from .paired import PairedProgram, PairedStep, PairedValue, Sizes
from .tracks import Coupled, Coupling, Layout, Layouts, Masking, Track, common, union
from .uses import Use


class Suspect(NamedTuple):
    """A step that couples the samples, or a reduction that is still to be judged.

    Attributes:
        step: the first of the `steps` that share its line and its cause.
    """

    cause: Coupling | Use
    step: PairedStep
    bit: int
    steps: set[PairedStep]


class Flow:
    """One walk along the batch, or along the length."""

    def __init__(self, sizes: Sizes, by_sample: bool, longest: int = 0) -> None:
        self.sizes = sizes
        self._follower = Follower(sizes, by_sample, self._suspect, longest)
        self._suspects: dict[Hashable, Suspect] = {}
        self._uses_in: dict[Hashable, list[Use]] = {}
        self._through_references = 0
        self.returns_the_size = False
        """Whether the program has no step, and returns a constant that follows the size."""

    def suspects(self, program: PairedProgram) -> list[Suspect]:
        """Those that reach a result, given that the growing axes of the inputs hold the samples."""
        inputs = [
            Track(dict.fromkeys(value.growing, Layout(1, 1)), masking=masks.of_input(value))
            for value in program.inputs
        ]
        results = self._run(program, inputs)
        found = self._suspects.values()
        takes_the_last = union(each.bit for each in found if each.cause is Coupling.LAST_TOKEN)
        blame = self._through_references
        for value, track in zip(program.outputs, results):
            # A result without tokens may be the last one's, as the next token's logits are.
            blame |= track.final_blame if value.growing else track.final_blame & ~takes_the_last
        return [suspect for suspect in found if suspect.bit & blame]

    def _suspect(self, step: PairedStep | None, cause: Coupling | Use) -> int:
        if step is None:
            self.returns_the_size = True
            return 0
        key = step.node.source, step.name, cause
        if key not in self._suspects:
            self._suspects[key] = Suspect(cause, step, 1 << len(self._suspects), set())
        self._suspects[key].steps.add(step)
        return self._suspects[key].bit

    def _run(
        self, program: PairedProgram, inputs: Sequence[Track], caller: PairedStep | None = None
    ) -> list[Track]:
        """The tracks of the results. A constant among them is blamed on the last step."""
        tracks = dict(zip(program.inputs, inputs, strict=True))

        def read(values: Iterable[PairedValue], reader: PairedStep | None) -> list[Track]:
            for value in values:
                if value not in tracks:
                    tracks[value] = self._follower.constant(value, reader)
            return [tracks[value] for value in values]

        for step in program.steps:
            operands = read(step.inputs, step)
            results = self._nested(step, operands) if step.programs else self._step(step, operands)
            for value, track in zip(step.outputs, results, strict=True):
                if division := value.division:
                    name, call = division
                    (track,) = self._follower.with_fact(
                        call, name, read(call.inputs, step), [track]
                    )
                tracks[value] = track
            if any(map(_compat.is_reference, step.node.inputs)):
                # What is written to a reference can come out anywhere.
                self._through_references |= union(t.final_blame for t in (*operands, *results))
        return read(program.outputs, program.steps[-1] if program.steps else caller)

    def _step(self, step: PairedStep, operands: list[Track]) -> list[Track]:
        if step.rewrite and step.by_users_rule:
            return self._run(step.rewrite, operands, step)
        results, apart = self._follower.step(step, operands)
        uses = []
        if step.launches and step.launches[0].claims:
            uses.append(Use.of(step, self.sizes, results[0].layouts, operands, apart))
        if step.rewrite:
            uses += self._uses_of_rule(step.rewrite, operands, apart)
        if not uses:
            return results
        blame = union(self._suspect(step, use) for use in uses)
        return [track._replace(blame=track.blame | blame) for track in results]

    def _uses_of_rule(
        self, rewrite: PairedProgram, operands: list[Track], apart: bool
    ) -> list[Use]:
        """The reductions in a built-in rule. Its own data movement couples nothing."""
        if not rewrite.has_claims:
            return []
        layouts = tuple(tuple(track.layouts.items()) for track in operands)
        key = rewrite, layouts, apart, self._follower
        if key not in self._uses_in:
            inner = Flow(self.sizes, self._follower.by_sample)
            inner._follower = dataclasses.replace(self._follower, suspect=lambda step, how: 0)
            inner._run(
                rewrite, [Track(track.layouts, masking=Masking.MASKED) for track in operands]
            )
            uses = [each.cause for each in inner._suspects.values() if isinstance(each.cause, Use)]
            self._uses_in[key] = [dataclasses.replace(use, apart=apart) for use in uses]
        return self._uses_in[key]

    # Control flow

    def _nested(self, step: PairedStep, operands: list[Track]) -> list[Track]:
        enter = {
            "cond": self._cond,
            "while": self._while,
            "scan": self._scan,
            "shard_map": self._shard_map,
        }
        results, _ = self._follower.guarded(
            step, operands, lambda: enter[step.name](step, operands)
        )
        return results

    def _joined(
        self, step: PairedStep, left: Sequence[Track], right: Sequence[Track]
    ) -> list[Track]:
        """Values that may come from either side: two branches, or two iterations."""
        joined = []
        for a, b in zip(left, right):
            blame = a.blame | a.pending | b.blame | b.pending
            layouts = {**b.layouts, **a.layouts}
            if any(layouts[axis] != layout for axis, layout in b.layouts.items()):
                blame |= self._follower.suspect(step, Coupling.MIXES)
            joined.append(Track(layouts, blame, masking=max(a.masking, b.masking)))
        return joined

    def _cond(self, step: PairedStep, operands: list[Track]) -> list[Track]:
        index, *arguments = operands
        results = [Track(blame=index.final_blame)] * len(step.outputs)
        for branch in step.programs:
            results = self._joined(step, results, self._run(branch, arguments, step))
        return results

    def _while(self, step: PairedStep, operands: list[Track]) -> list[Track]:
        test_program, body = step.programs
        test_constants, body_constants, carries = step.node.loop_inputs(operands)
        carries = [track.settled() for track in carries]
        while True:
            (test,) = self._run(test_program, test_constants + carries, step)
            updated = self._joined(step, carries, self._run(body, body_constants + carries, step))
            # Under vmap each sample has its own test, along the leading axes of every carry.
            updated = self._joined(step, updated, [test] * len(carries))
            if updated == carries:
                return carries
            carries = updated

    def _scan(self, step: PairedStep, operands: list[Track]) -> list[Track]:
        constants, carries, sequences = step.node.loop_inputs(operands)
        carries = [track.settled() for track in carries]
        layout = common(track.layouts.get(0) for track in sequences)
        small, large = step.parameter("length")
        if small != large:
            # Only a loop over tokens in their order may carry something from one to the next.
            in_order = layout in (None, Layout(1, 1)) and not step.node.params["reverse"]
            if self._follower.by_sample or not in_order:
                blame = self._follower.suspect(step, Coupling.MIXES)
                carries = [track._replace(blame=track.blame | blame) for track in carries]
        items = [
            track.settled()._replace(layouts=_shifted(track.layouts, -1)) for track in sequences
        ]
        while True:
            results = self._run(step.programs[0], constants + carries + items, step)
            updated = self._joined(step, carries, results)
            if updated == carries:
                break
            carries = updated
        stacked = {0: layout} if layout else {}
        stacks = [
            track.settled()._replace(layouts={**stacked, **_shifted(track.layouts, 1)})
            for track in results[len(carries) :]
        ]
        return carries + stacks

    def _shard_map(self, step: PairedStep, operands: list[Track]) -> list[Track]:
        """If the samples are spread over the shards, each shard has a smaller batch of its own."""
        mesh, _, in_specs, out_specs = _compat.shard_map_arguments(step.node.eqn)
        spread = _spread_over(step.inputs, in_specs)
        outer = self._follower
        if spread:
            shards = math.prod(mesh.shape[name] for name in spread)
            layouts = [layout for track in operands for layout in track.layouts.values()]
            if any(layout.outer != 1 or layout.shuffle for layout in layouts):
                raise Coupled
            if any(size % shards for size in outer.sizes):
                raise Coupled
            sizes = Sizes(*(size // shards for size in outer.sizes))
            mesh_axes = outer.mesh_axes | set(spread)
            self._follower = dataclasses.replace(
                outer, sizes=sizes, by_sample=True, mesh_axes=mesh_axes
            )
        results = self._run(step.programs[0], [track.settled() for track in operands], step)
        self._follower = outer
        if any(value.growing for value in step.outputs):
            layouts = [layout for track in results for layout in track.layouts.values()]
            if _spread_over(step.outputs, out_specs) != spread:
                raise Coupled
            if spread and any(layout.outer != 1 or layout.shuffle for layout in layouts):
                raise Coupled
        return [track.settled() for track in results]


def _shifted(layouts: Layouts, by: int) -> Layouts:
    return {axis + by: layout for axis, layout in layouts.items() if axis + by >= 0}


def _spread_over(values: Sequence[PairedValue], specs: Sequence[Any]) -> tuple[str, ...]:
    """The mesh axes over which the growing axes are cut. All must be cut alike."""
    found = set()
    for value, spec in zip(values, specs):
        for axis in value.growing:
            found.add(mesh_axes(spec[axis] if axis < len(spec) else None))
    if len(found) > 1:
        raise Coupled
    return next(iter(found), ())
