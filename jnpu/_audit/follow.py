"""Follows the samples, or the tokens, through one step.

Only the forms that have a rule here pass. Any other step that touches a growing axis is coupling.
"""

import dataclasses
from collections.abc import Callable, Sequence

from .._axes import Action, Axes, Label
from .._dispatch.exact import uses_host_generator
from .._walk.signatures import COPIES, ELEMENTWISE
from ..ops._op import op_p
from . import along_batch, along_length, constants, indexing, pointers
from .divergence import plain_parameters
from .paired import PairedStep, PairedValue, Sizes
from .reshapes import flat_value, reshaped
from .tracks import (
    Constant,
    Coupled,
    Coupling,
    Flattened,
    Integers,
    Layout,
    Layouts,
    Pointer,
    Positions,
    Track,
    common,
    union,
)

Suspect = Callable[[PairedStep | None, Coupling], int]
"""Notes that a step may couple the samples, and gives the bit that stands for that finding."""

# Parameters that only restate shapes, or that the rule for their primitive looks at.
# fmt: off
_MAY_FOLLOW_THE_SIZE = frozenset({
    "shape", "new_sizes", "sizes", "slice_sizes", "reps", "k", "length", "limit_indices",
    "start_indices", "padding_config",
})
# fmt: on


@dataclasses.dataclass(frozen=True)
class Follower:
    """The rules for one dimension.

    Attributes:
        sizes: how many samples there are in the two traces; in a shard, how many it holds.
        by_sample: True along the batch, where nothing may meet. False along a length.
        longest: along a length, the longest marked axis in the small trace.
        mesh_axes: those over which the samples are spread.
    """

    sizes: Sizes
    by_sample: bool
    suspect: Suspect
    longest: int = 0
    mesh_axes: frozenset[str] = frozenset()

    def constant(self, value: PairedValue, reader: PairedStep | None) -> Track:
        if not value.growing:
            if not constants.same_bits(*value.constants):
                fact = Constant(None) if value.small == () else None
                return Track(fact=fact, pending=self.suspect(reader, Coupling.SIZE))
            if value.small == () and getattr(value.dtype, "kind", "") in ("b", "i", "u", "f", "V"):
                return Track(fact=Constant(constants.scalar(value.constants[0])))
            return Track()
        if not self.by_sample:
            blame = 0 if constants.only_extends(value) else self.suspect(reader, Coupling.SIZE)
            return Track(dict.fromkeys(value.growing, Layout(1, 1)), blame, maskable=True)
        if self._cuts_across(value):
            return Track(blame=self.suspect(reader, Coupling.MIXES))
        (axis,) = value.growing
        if block := constants.repeating_block(value, self.sizes):
            return Track({axis: Layout(1, block)} if block > 1 else {})
        return self._numbered(value, axis, constants.counting_run(value, self.sizes), reader)

    def _numbered(
        self, value: PairedValue, axis: int, run: int | None, step: PairedStep | None
    ) -> Track:
        """An array that tells the samples apart: `arange // run` along `axis`, if `run` is known."""
        share = self.sizes.share(*value.sizes(axis))
        pending = self.suspect(step, Coupling.PLACE) if self.by_sample else 0
        if share is None:
            return Track(
                {axis: Layout(1, 1)}, pending, Integers(value, natural=True), maskable=True
            )
        if share > 1 and not self.by_sample:
            return Track(fact=Positions(), maskable=True)
        fact = None
        if run and pointers.is_integer(value) and value.dtype.itemsize >= 4:
            is_vector = sum(size != 1 for size in value.small) == 1
            fact = Pointer(Layout(1, share // run), share // run, every=run == 1 and is_vector)
        return Track({axis: Layout(1, share)}, 0, fact, pending)

    def _cuts_across(self, value: PairedValue) -> bool:
        """Whether an array of the batch has no axis along which each sample has its own share."""
        if not value.growing or not self.by_sample:
            return False
        return len(value.growing) > 1 or not self.sizes.share(*value.sizes(value.growing[0]))

    def step(self, step: PairedStep, tracks: Sequence[Track]) -> tuple[list[Track], bool]:
        """The tracks of the results, and whether the step keeps the samples apart."""
        return self.guarded(step, tracks, lambda: self._rule(step, list(tracks)))

    def guarded(
        self, step: PairedStep, tracks: Sequence[Track], rule: Callable[[], list[Track]]
    ) -> tuple[list[Track], bool]:
        """Runs a rule for `step`. If that finds coupling, every result takes the blame."""
        try:
            self._check_parameters(step)
            results = rule()
            if step.programs and any(map(self._cuts_across, step.outputs)):
                raise Coupled
            return results, True
        except Coupled as coupled:
            blame = union(track.final_blame for track in tracks)
            # Whatever made an array that cuts across the samples has been blamed already.
            if not (blame and any(map(self._cuts_across, step.inputs))):
                blame |= self.suspect(step, coupled.how)
            return [Track(blame=blame, maskable=True)] * len(step.outputs), False

    def _check_parameters(self, step: PairedStep) -> None:
        params, others = step.node.params, step.twin.params
        if params is others or params == others:
            return
        plain_others = plain_parameters(step.twin)
        for name, value in plain_parameters(step.node).items():
            if value != plain_others.get(name) and name not in _MAY_FOLLOW_THE_SIZE:
                raise Coupled(Coupling.ONE_KEY if _draws(step) else Coupling.SIZE)
        # A slice or a pad that moves along a fixed axis changes no shape.
        for name in ("start_indices", "padding_config"):
            for axis, (small, large) in enumerate(zip(params.get(name, ()), others.get(name, ()))):
                if small != large and axis not in (
                    *step.inputs[0].growing,
                    *step.outputs[0].growing,
                ):
                    raise Coupled(Coupling.SIZE)

    def _rule(self, step: PairedStep, tracks: list[Track]) -> list[Track]:
        name = step.name
        if name in COPIES and len(tracks) == len(step.outputs):
            return tracks
        if name == "select_n" and (chosen := self._chosen(step, tracks)):
            return [chosen]
        if name == "reshape":
            return [self._reshape(step, tracks[0])]
        if self._talks_to_other_samples(step):
            raise Coupled(Coupling.PLACE if name == "axis_index" else Coupling.MIXES)
        axes = step.axes
        if axes is None or uses_host_generator(step.node):
            if step.grows:
                raise Coupled(Coupling.UNKNOWN)
            return [Track(blame=union(t.blame | t.pending for t in tracks))] * len(step.outputs)
        if name == "iota" and (axis := step.node.params["dimension"]) in step.outputs[0].growing:
            if self._cuts_across(step.outputs[0]):
                raise Coupled
            return [self._numbered(step.outputs[0], axis, 1, step)]
        if name == "sort" and step.node.params["dimension"] in step.inputs[0].growing:
            return indexing.sort(step, tracks, lambda: self.suspect(step, Coupling.MIXES))
        if name == "ragged_dot_general" and indexing.grouped_by_own_keys(tracks[0], tracks[2]):
            actions = {
                label: action
                for label, action in axes.actions.items()
                if action is not Action.GROUPS
            }
            return self._by_axes(
                step, axes._replace(actions=actions), [*tracks[:2], Track(blame=tracks[2].blame)]
            )
        if (name == "gather" or name.startswith("scatter")) and (
            found := self._indexed(step, axes, tracks)
        ):
            return [found]
        if name in ELEMENTWISE and (flattened := _flattened(step, tracks)):
            return [flattened]
        if name.startswith("dynamic_") and not self.by_sample and step.inputs[0].growing:
            # The place of the last token follows the length, and changes no token's bits.
            tracks = [
                t._replace(pending=0) if isinstance(t.fact, Constant) and i else t
                for i, t in enumerate(tracks)
            ]
        return self.with_fact(step, name, tracks, self._by_axes(step, axes, tracks))

    def with_fact(
        self, step: PairedStep, name: str, tracks: Sequence[Track], results: list[Track]
    ) -> list[Track]:
        """`results`, with what is known of their integers. A fact keeps blame pending."""
        blame = union(track.blame for track in tracks)
        if name == "top_k":
            return [results[0], results[1]._replace(fact=Integers(step.outputs[1], natural=True))]
        if len(results) != 1:
            return results
        (result,) = results
        if pointers.drops_the_sample(name, tracks):
            return [result._replace(blame=blame, fact=Integers(step.outputs[0], natural=True))]
        fact = pointers.fact_of(step, name, tracks)
        if fact is None:
            if pointers.is_integer(step.outputs[0]):
                return [result._replace(fact=Integers(step.outputs[0]))]
            return results
        if name == "lt":
            return [Track(fact=fact)]  # False whatever the sample.
        pending = union(track.pending for track in tracks)
        return [result._replace(blame=blame, fact=fact, pending=pending)]

    def _chosen(self, step: PairedStep, tracks: Sequence[Track]) -> Track | None:
        """The operand that a select always takes."""
        test, *cases = tracks
        if isinstance(test.fact, Constant) and test.fact.value is False and not test.pending:
            return cases[0]._replace(blame=cases[0].blame | test.blame)
        if not self.by_sample and _wraps_negative_indices(step):
            return cases[0]
        return None

    def _reshape(self, step: PairedStep, track: Track) -> Track:
        before, after = step.inputs[0], step.outputs[0]
        layouts = track.layouts
        if not before.growing or isinstance(track.fact, Constant):
            return self.with_fact(step, "reshape", [track], [track.settled()])[0]
        if step.node.params["dimensions"] is not None:
            order = list(step.node.params["dimensions"])
            layouts = {order.index(axis): layout for axis, layout in layouts.items()}
            before = _transposed(before, order)
            track = track.settled()
        if isinstance(track.fact, Flattened):
            before = flat_value(before)
            layouts = {0: track.fact.layout}
            track = Track(layouts, track.blame, maskable=track.maskable)
        try:
            moved = reshaped(layouts, before, after, self.sizes, whole=self.by_sample)
        except Coupled:
            if len(layouts) != 1 or len(before.growing) != 1:
                raise
            # Another reshape may yet put the samples back on one axis.
            flat = reshaped(layouts, before, flat_value(before), self.sizes, self.by_sample)
            pending = self.suspect(step, Coupling.MIXES)
            return Track(
                {}, track.blame | track.pending, Flattened(flat[0]), pending, track.maskable
            )
        return self.with_fact(step, "reshape", [track], [track.settled()._replace(layouts=moved)])[
            0
        ]

    def _talks_to_other_samples(self, step: PairedStep) -> bool:
        if not self.mesh_axes or step.name == "pvary":
            return False
        params = step.node.params
        named = params.get("axis_name", params.get("axes", ()))
        crosses = not self.mesh_axes.isdisjoint(named if isinstance(named, tuple) else [named])
        return crosses and (step.grows or step.name == "axis_index")

    def _indexed(self, step: PairedStep, axes: Axes, tracks: list[Track]) -> Track | None:
        if counts := indexing.counts(step, tracks):
            blame = union(track.blame for track in tracks)
            return Track({}, blame, counts, self.suspect(step, Coupling.MIXES))
        found = indexing.own_rows(step, tracks)
        if found is None:
            return None
        axis, layout, indices = found
        operand, given_indices, *updates = tracks
        operand = operand._replace(layouts={**operand.layouts, axis: layout})
        axes = indexing.without_actions(axes, axis)
        order = indexing.sorting_order(given_indices)
        if step.name == "scatter" and order and indexing.is_arange(updates[0]):
            blame = indices.blame | updates[0].blame
            return Track(operand.layouts, blame, indexing.undoing(order), updates[0].pending)
        (result,) = self._by_axes(step, axes, [operand, indices, *updates])
        if step.name == "gather" and isinstance(operand.fact, Pointer):
            fact = Pointer(operand.fact.target, operand.fact.reach)
            return Track(result.layouts, operand.blame | indices.blame, fact, operand.pending)
        if step.name == "gather" and isinstance(operand.fact, Integers) and order:
            return result._replace(fact=operand.fact)  # Every element, once.
        return result

    def _by_axes(self, step: PairedStep, axes: Axes, tracks: Sequence[Track]) -> list[Track]:
        """The general rule: layouts pass along the labels, unless the step acts along them."""
        blame = union(track.blame | track.pending for track in tracks)
        if not step.grows:
            return [Track(blame=blame)] * len(step.outputs)
        if any(map(self._cuts_across, (*step.inputs, *step.outputs))):
            raise Coupled
        given: dict[Label, list[Layout | None]] = {}
        first_axis: dict[Label, int] = {}
        for value, labels in zip((*step.inputs, *step.outputs), (*axes.inputs, *axes.outputs)):
            for axis in value.growing:
                given.setdefault(labels[axis], [])
                first_axis.setdefault(labels[axis], axis)
        for track, labels in zip(tracks, axes.inputs):
            for axis, layout in track.layouts.items():
                given[labels[axis]].append(layout)

        maskable = any(track.maskable for track in tracks) or Action.PLACE in axes.actions.values()
        made: dict[Label, Sequence[Layout | None]] = {}
        for label, layouts in given.items():
            action = axes.actions.get(label)
            if action is None:
                made[label] = [common(layouts)] * len(step.outputs)
            elif _draws(step):
                raise Coupled(Coupling.ONE_KEY)
            elif self.by_sample:
                made[label] = along_batch.act(step, action, first_axis[label], layouts, self.sizes)
            else:
                made[label] = along_length.act(
                    step, action, label, first_axis[label], layouts, maskable
                )

        results = []
        for number, (value, labels) in enumerate(zip(step.outputs, axes.outputs)):
            own = {axis: made[labels[axis]][number] for axis in value.growing}
            layouts_out = {axis: layout for axis, layout in own.items() if layout}
            self._check_overhang(value, layouts_out)
            results.append(
                Track(layouts_out, blame, maskable=_stays_maskable(step, axes, value, maskable))
            )
        return results

    def _check_overhang(self, value: PairedValue, layouts: Layouts) -> None:
        """Padding may follow the tokens, but must not take the place of one."""
        for axis, layout in layouts.items():
            if layout.overhang and value.small[axis] <= self.longest * layout.outer * layout.inner:
                raise Coupled


def _draws(step: PairedStep) -> bool:
    if step.node.eqn.primitive is op_p:
        return bool(step.node.params["op"].random)
    return step.name in ("random_bits", "random_split")


def _stays_maskable(step: PairedStep, axes: Axes, result: PairedValue, maskable: bool) -> bool:
    """A comparison makes a mask, and padding acts as one. A product or a lookup ends its effect."""
    if result.dtype == bool or step.name in ("pad", "dynamic_update_slice", "scatter"):
        return True
    if step.name == "gather" and not step.inputs[0].growing:
        return False
    summed = (label for label, action in axes.actions.items() if action is Action.SUM)
    return maskable and all(label in axes.outputs[0] for label in summed)


def _flattened(step: PairedStep, tracks: Sequence[Track]) -> Track | None:
    """An elementwise step on arrays whose samples cut across their axes in one and the same way."""
    facts = {track.fact for track in tracks if isinstance(track.fact, Flattened)}
    if len(facts) != 1 or len(step.outputs) != 1:
        return None
    blame = pending = 0
    for track, value in zip(tracks, step.inputs):
        if track.fact in facts and value.small == step.outputs[0].small:
            pending |= track.pending
        elif isinstance(track.fact, Constant) or set(value.small) <= {1}:
            blame |= track.pending
        else:
            return None
        blame |= track.blame
    return Track({}, blame, facts.pop(), pending, any(track.maskable for track in tracks))


def _wraps_negative_indices(select: PairedStep) -> bool:
    """Recognises `where(i < 0, i + size, i)`, which indexing applies to every index."""
    if len(select.inputs) != 3:
        return False
    test, index, wrapped = select.inputs
    if not (test.maker and wrapped.maker) or (test.maker.name, wrapped.maker.name) != ("lt", "add"):
        return False
    zero, size = test.maker.inputs[1], wrapped.maker.inputs[1]
    if not (zero.constants and size.constants) or constants.as_numpy(zero.constants[0]).any():
        return False
    return all(
        value is index or bool(value.constants and index.constants)
        for value in (test.maker.inputs[0], wrapped.maker.inputs[0])
    )


def _transposed(value: PairedValue, order: Sequence[int]) -> PairedValue:
    small, large = (tuple(shape[axis] for axis in order) for shape in (value.small, value.large))
    growing = tuple(sorted(order.index(axis) for axis in value.growing))
    return PairedValue(small, large, value.dtype, growing, ())
