"""Follows the samples, or the tokens, through one step.

Only the forms that have a rule here pass. Any other step that touches a growing axis is coupling.
"""

import dataclasses
from collections.abc import Callable, Sequence

from .._axes import Action, Axes, Label
from .._dispatch.exact import uses_host_generator
from .._walk.signatures import COPIES, ELEMENTWISE
from ..ops._op import op_p
from . import along_batch, along_length, constants, indexing, masks, pointers
from .divergence import plain_parameters
from .paired import PairedStep, PairedValue, Sizes
from .reshapes import elementwise_on_flattened, flat_value, reshaped, transposed
from .tracks import (
    Constant,
    Coupled,
    Coupling,
    Flattened,
    Integers,
    Layout,
    Layouts,
    Masking,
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
            return Track(dict.fromkeys(value.growing, Layout(1, 1)), blame, masking=Masking.MASKED)
        if self._cuts_across(value):
            return Track(blame=self.suspect(reader, Coupling.MIXES))
        (axis,) = value.growing
        if block := constants.repeating_block(value, self.sizes):
            return Track({axis: Layout(1, block)} if block > 1 else {})
        return self._numbered(value, axis, constants.counting_run(value, self.sizes), reader)

    def _numbered(
        self, value: PairedValue, axis: int, run: int | None, step: PairedStep | None
    ) -> Track:
        """An array that tells the samples apart: `arange // run` along `axis`, if known."""
        share = self.sizes.share(*value.sizes(axis))
        pending = self.suspect(step, Coupling.PLACE) if self.by_sample else 0
        if share is None:
            integers = Integers(value, natural=True)
            return Track({axis: Layout(1, 1)}, pending, integers, masking=Masking.POSITIONS)
        if share > 1 and not self.by_sample:
            return Track(fact=Positions(), masking=Masking.POSITIONS)
        fact = None
        if run and pointers.is_integer(value) and value.dtype.itemsize >= 4:
            is_vector = sum(size != 1 for size in value.small) == 1
            fact = Pointer(Layout(1, share // run), share // run, every=run == 1 and is_vector)
        return Track({axis: Layout(1, share)}, 0, fact, pending, Masking.POSITIONS)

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
            _check_parameters(step)
            results = rule()
            if step.programs and any(map(self._cuts_across, step.outputs)):
                raise Coupled
            return results, True
        except Coupled as coupled:
            blame = union(track.final_blame for track in tracks)
            # Whatever made an array that cuts across the samples has been blamed already.
            if not (blame and any(map(self._cuts_across, step.inputs))):
                blame |= self.suspect(step, coupled.how)
            return [Track(blame=blame, masking=Masking.MASKED)] * len(step.outputs), False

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
            blame = union(track.blame | track.pending for track in tracks)
            return [Track(blame=blame)] * len(step.outputs)
        if results := self._special(step, axes, tracks):
            return results
        if name.startswith("dynamic_") and not self.by_sample and step.inputs[0].growing:
            # The place of the last token follows the length, and changes no token's bits.
            operand, *others = tracks
            tracks = [operand, *map(_without_size_blame, others)]
        return self.with_fact(step, name, tracks, self._by_axes(step, axes, tracks))

    def _special(self, step: PairedStep, axes: Axes, tracks: list[Track]) -> list[Track] | None:
        """The forms that act along a growing axis and yet keep the samples apart."""
        name = step.name
        if name == "iota" and (axis := step.node.params["dimension"]) in step.outputs[0].growing:
            if self._cuts_across(step.outputs[0]):
                raise Coupled
            return [self._numbered(step.outputs[0], axis, 1, step)]
        if name == "sort" and step.node.params["dimension"] in step.inputs[0].growing:
            return indexing.sort(step, tracks, lambda: self.suspect(step, Coupling.MIXES))
        if Action.GROUPS in axes.actions.values():
            return self._grouped(step, axes, tracks)
        found = None
        if name == "gather" or name.startswith("scatter"):
            found = self._indexed(step, axes, tracks)
        elif name in ELEMENTWISE:
            found = elementwise_on_flattened(step, tracks)
        return [found] if found else None

    def _grouped(self, step: PairedStep, axes: Axes, tracks: list[Track]) -> list[Track] | None:
        rows, weights, group_sizes, *scales = tracks
        if not indexing.grouped_by_own_keys(step, rows, group_sizes):
            return None
        others = {label: how for label, how in axes.actions.items() if how is not Action.GROUPS}
        harmless_sizes = Track(blame=group_sizes.blame)
        operands = [rows, weights, harmless_sizes, *scales]
        return self._by_axes(step, axes._replace(actions=others), operands)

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
        if not self.by_sample and pointers.wraps_negative_indices(step):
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
            before = transposed(before, order)
            track = track.settled()
        if isinstance(track.fact, Flattened):
            before = flat_value(before)
            layouts = {0: track.fact.layout}
            track = Track(layouts, track.blame, masking=track.masking)
        try:
            moved = reshaped(layouts, before, after, self.sizes, whole=self.by_sample)
        except Coupled:
            if len(layouts) != 1 or len(before.growing) != 1:
                raise
            # Another reshape may yet put the samples back on one axis.
            flat = reshaped(layouts, before, flat_value(before), self.sizes, self.by_sample)
            pending = self.suspect(step, Coupling.MIXES)
            blame = track.blame | track.pending
            return Track({}, blame, Flattened(flat[0]), pending, track.masking)
        result = track.settled()._replace(layouts=moved)
        return self.with_fact(step, "reshape", [track], [result])[0]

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
            if not self.by_sample and along_length.may_look_ahead(step, axes, tracks):
                raise Coupled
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

        masking = masks.at_step(axes, tracks)
        if not self.by_sample and along_length.takes_the_last(step):
            blame |= self.suspect(step, Coupling.LAST_TOKEN)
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
                    step, action, label, first_axis[label], layouts, masking
                )

        results = []
        for number, (value, labels) in enumerate(zip(step.outputs, axes.outputs)):
            own = {axis: made[labels[axis]][number] for axis in value.growing}
            layouts_out = {axis: layout for axis, layout in own.items() if layout}
            self._check_overhang(value, layouts_out)
            masking_out = masks.of_result(step, axes, value, masking)
            results.append(Track(layouts_out, blame, masking=masking_out))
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


def _without_size_blame(track: Track) -> Track:
    return track._replace(pending=0) if isinstance(track.fact, Constant) else track


def _check_parameters(step: PairedStep) -> None:
    """A parameter that follows the size puts the size into the result."""
    if step.node.params == step.twin.params:
        return
    small, large = map(plain_parameters, (step.node, step.twin))
    for name, value in small.items():
        if value != large.get(name) and name not in _MAY_FOLLOW_THE_SIZE:
            raise Coupled(Coupling.ONE_KEY if _draws(step) else Coupling.SIZE)
    # A slice or a pad that moves along a fixed axis changes no shape.
    for name in small.keys() & {"start_indices", "padding_config"}:
        moving = {axis for axis, (a, b) in enumerate(zip(small[name], large[name])) if a != b}
        if not moving <= {*step.inputs[0].growing, *step.outputs[0].growing}:
            raise Coupled(Coupling.SIZE)
