"""Pictures of orders, differences and routes. Needs the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. Names of chips, ops and
files are drawn as they are: a `$` in one starts no formula.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ._chips.device import Device
from ._chips.files import get_soc, list_socs
from ._chips.soc import Soc
from ._compare import as_numbers, compare, ulps
from ._dtypes import as_dtype
from ._errors import ArgumentError, DtypeError, MissingExtraError
from ._levels import LEVELS, LevelTable
from ._order.tree import Tree
from ._plan.lookup import route
from ._sweep import Sweep
from ._values.divergence import Divergence
from .races import Explanation
from .races._explain import Graph

try:
    from matplotlib import collections, colors, pyplot, ticker
    from matplotlib.axes import Axes
except ImportError as error:
    raise MissingExtraError('jnpu.plot needs the plot extra: pip install ".[plot]".') from error

__all__ = ["changes", "dependencies", "drift", "histogram", "levels", "routing", "tree"]

_SAME = "#cfe6f5"
_SLOW = "#fbdc9a"
_BROKEN = "#f0a08a"
_ABSENT = "#eeeeee"
_INK = "#1f4e79"
_ALARM = "#c0392b"

_COMMON_DTYPES = ("float32", "float16", "bfloat16", "int8", "int32", "int64", "bool")


def _axes(ax: Axes | None, width: float = 8, height: float = 3.2) -> Axes:
    if ax is None:
        _, ax = pyplot.subplots(figsize=(width, height), layout="constrained")
    return ax


def tree(source: Any, terms: int | None = None, *, ax: Axes | None = None) -> Axes:
    """A reduction tree. Squares are steps that add more than two terms at once.

    Args:
        source: a `Tree`, the result of `jnpu.plan`, or an `Order`.
        terms: for an `Order`, how many terms it adds.
        ax: the axes to draw on.

    Example:
        >>> import jnpu
        >>> ax = jnpu.plot.tree(jnpu.Order(step=4), terms=16)
        >>> ax.get_xlabel()
        'term'
    """
    found = Tree.of(source, terms)
    ax = _axes(ax)

    # The terms lie on the ground. A step stands over the middle of its children, above them all.
    points = [(float(term), 0.0) for term in range(found.terms)]
    lines = []
    for step in found.steps:
        children = [points[child] for child in step]
        xs, ys = zip(*children)
        parent = float(np.mean(xs)), max(ys) + 1
        points.append(parent)
        lines += [(child, parent) for child in children]
    ax.add_collection(collections.LineCollection(lines, colors=_INK, linewidths=0.7, alpha=0.7))

    x, y = np.transpose(points)
    wide = np.array([False] * found.terms + [len(step) > 2 for step in found.steps])
    size = min(18, 900 / found.terms)
    ax.scatter(x[~wide], y[~wide], s=size, color=_INK)
    ax.scatter(x[wide], y[wide], s=2 * size + 10, color=_ALARM, marker="s", zorder=3)

    ax.set(xlabel="term", ylabel="roundings so far")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def changes(x: ArrayLike, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """A map of which elements differ, and by how many ulps. Equal ones are grey.

    Args:
        x: an array. Its last axis gives the columns, and all others the rows.
        y: an array of the same shape and dtype.
        ax: the axes to draw on.

    Example:
        >>> import numpy as np
        >>> import jnpu
        >>> ax = jnpu.plot.changes(np.float32([1, 2, 3, 4]), np.float32([1, 2.0000005, 3, 4]))
        >>> ax.get_title()
        '25.0% of outputs changed'
    """
    x = np.atleast_2d(as_numbers(x))
    y = np.atleast_2d(as_numbers(y))
    share = compare(x, y).changed
    if x.size == 0:
        raise ArgumentError("There are no elements to plot.")

    apart = ulps(x, y).reshape(-1, x.shape[-1]).astype(float)
    # A NaN is infinitely far from a number, and takes the top of the scale.
    top = apart[np.isfinite(apart)].max(initial=10.0)
    shown = np.ma.masked_equal(np.minimum(apart, top), 0)

    ax = _axes(ax)
    shades = pyplot.get_cmap("viridis").with_extremes(bad=_ABSENT)
    scale = colors.LogNorm(1, top)
    image = ax.imshow(shown, cmap=shades, norm=scale, aspect="auto", interpolation="nearest")
    ax.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.figure.colorbar(image, ax=ax, label="ulps apart")
    ax.set(xlabel="column", ylabel="row", title=f"{share:.1%} of outputs changed")
    return ax


def drift(divergence: Divergence, *, ax: Axes | None = None) -> Axes:
    """How the difference between two recordings grows from op to op. Equal ops lie on the floor.

    Args:
        divergence: what `jnpu.compare` gives for the recordings.
        ax: the axes to draw on.

    Example:
        >>> import jnpu, numpy as np
        >>> x, chips = np.float16([300]), map(jnpu.Device, ("950", "310p"))
        >>> runs = [jnpu.record(lambda x: (x + x) * x, x, device=chip) for chip in chips]
        >>> jnpu.plot.drift(jnpu.compare(*runs)).get_title().split()[:3]
        ['first', 'difference:', 'mul']
    """
    if not isinstance(divergence, Divergence):
        raise ArgumentError("drift takes the result of jnpu.compare(recording, recording).")
    errors = np.array([op.error for op in divergence.ops])
    numbers = np.arange(len(errors))
    is_finite = np.isfinite(errors)
    positive = errors[is_finite & (errors > 0)]

    ax = _axes(ax)
    ax.plot(numbers[is_finite], errors[is_finite], ".", color=_INK, markersize=3, clip_on=False)
    # What is NaN or infinite on one side only stands at the top.
    at_the_top: dict[str, Any] = {"transform": ax.get_xaxis_transform(), "clip_on": False}
    ax.plot(numbers[~is_finite], np.ones((~is_finite).sum()), "v", color=_ALARM, **at_the_top)
    ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min(initial=1e-3))))
    ax.set(xlabel="op", ylabel="relative error", ylim=(0, None))
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    title = "no op differs"
    if first := divergence.first:
        ax.axvline(divergence.ops.index(first), color=_ALARM, linewidth=0.7)
        title = f"first difference: {first.op} in {first.scope or first.source}"
    ax.set_title(title, parse_math=False)
    return ax


def _bins(finite: np.ndarray) -> list[float] | int:
    """One bar for each representable value, while they are few enough to tell apart."""
    values = np.unique(finite)
    if len(values) == 0:
        return 1
    lone_width = max(1.0, abs(values[0]) * 2.0**-23)  # A width of 1 vanishes at a huge value.
    gap = np.diff(values).min() if len(values) > 1 else lone_width
    if np.ptp(values) >= 100 * gap:
        return 50
    return np.arange(values[0] - gap / 2, values[-1] + gap, gap).tolist()


def histogram(runs: Sweep | ArrayLike | Sequence[float], *, ax: Axes | None = None) -> Axes:
    """How often each result came up. The title counts those that are NaN or infinite.

    Args:
        runs: one number for each run; or a `Sweep`, whose first output element is drawn for each
            device.
        ax: the axes to draw on.

    Example:
        >>> import jnpu
        >>> ax = jnpu.plot.histogram([15, 15, 16, float("nan")])
        >>> [int(bar.get_height()) for bar in ax.patches]
        [2, 1]
        >>> ax.get_title()
        'not drawn: 1 NaN'
    """
    if isinstance(runs, Sweep):
        results = runs.records["value"]  # [devices, runs]
    else:
        results = as_numbers(runs).astype(float).reshape(1, -1)
    if results.size == 0:
        raise ArgumentError("There are no runs to plot.")

    ax = _axes(ax)
    series = [row[np.isfinite(row)] for row in results]
    bins = _bins(np.concatenate(series))
    if isinstance(runs, Sweep):
        # A legend skips a label that starts with "_", so each starts with a space.
        labels = [f" {device}" for device in runs.devices]
        ax.hist(series, bins, label=labels, rwidth=0.9)
        for text in ax.legend().get_texts():
            text.set(text=text.get_text().removeprefix(" "), parse_math=False)
    else:
        ax.hist(series, bins, rwidth=0.9)

    not_finite = {"NaN": np.isnan(results), "+inf": results == np.inf, "-inf": results == -np.inf}
    notes = [f"{where.sum():,} {name}" for name, where in not_finite.items() if where.any()]
    if notes:
        ax.set_title(f"not drawn: {', '.join(notes)}")
    ax.set(xlabel="result", ylabel="runs")
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


class _Cell(NamedTuple):
    text: str
    colour: str


def _table(
    ax: Axes | None,
    cells: Sequence[Sequence[_Cell]],
    rows: Sequence[str],
    columns: Sequence[str],
    title: str,
) -> Axes:
    ax = _axes(ax, width=2 + 1.05 * max(len(columns), 4), height=1.1 + 0.42 * len(rows))
    ax.imshow([[colors.to_rgb(cell.colour) for cell in row] for row in cells], aspect="auto")
    for i, j in np.ndindex(len(rows), len(columns)):
        ax.text(j, i, cells[i][j].text, ha="center", va="center", fontsize=8.5)
    ax.set_xticks(range(len(columns)), columns, parse_math=False)
    ax.set_yticks(range(len(rows)), rows, parse_math=False)
    ax.set_title(title, parse_math=False)

    # White lines between the cells.
    ax.set_xticks(np.arange(len(columns)) - 0.5, minor=True)
    ax.set_yticks(np.arange(len(rows)) - 0.5, minor=True)
    ax.grid(which="minor", color="white", linewidth=2)
    ax.tick_params(which="both", length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return ax


def _share_cell(share: float | None) -> _Cell:
    if share is None:
        return _Cell("n/a", _ABSENT)
    if share == 0:
        return _Cell("same bits", _SAME)
    return _Cell(f"{share:.0%} change", _BROKEN)


def levels(table: LevelTable, *, ax: Axes | None = None) -> Axes:
    """A grid of what changes the bits at each level.

    Args:
        table: the result of `jnpu.measure_levels`.
        ax: the axes to draw on.

    Example:
        >>> import jnpu
        >>> ax = jnpu.plot.levels(jnpu.measure_levels("ascend910b"))
        >>> [label.get_text() for label in ax.get_xticklabels()]
        ['run', 'row position', 'batch size']
    """
    cells = [[_share_cell(column.shares[level]) for column in table.columns] for level in LEVELS]
    rows = [f"level {level}" for level in LEVELS]
    columns = [column.name for column in table.columns]
    return _table(ax, cells, rows, columns, title=str(table.soc))


def _route_cell(op: str, dtype: np.dtype, soc: Soc, options: dict[str, Any]) -> _Cell:
    try:
        found = route(op, dtype, device=Device(soc), **options).required()
    except DtypeError:
        return _Cell("refused", _BROKEN)
    conversion = "" if found.out_dtype == dtype else f"\n-> {found.out_dtype}"
    if found.engine == "aicore":
        return _Cell(f"AI Core{conversion}", _SAME)
    return _Cell(f"AI CPU{conversion}", _SLOW)


def routing(
    op: str,
    dtypes: Sequence[DTypeLike] = _COMMON_DTYPES,
    socs: Sequence[str | Soc] | None = None,
    *,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """An operator's engine on each chip, with the output dtype where it differs.

    Args:
        op: the operator's name, as for `jnpu.route`.
        dtypes: the operand dtypes, one for each column.
        socs: the chips, one for each row. By default, every real family.
        ax: the axes to draw on.
        **options: passed to `jnpu.route`.

    Example:
        >>> import jnpu
        >>> ax = jnpu.plot.routing("real_div", ["float32", "int32"], ["ascend310p"])
        >>> [text.get_text() for text in ax.texts]
        ['AI Core', 'AI CPU']
    """
    chips = [get_soc(soc) for soc in socs or list_socs()]
    if not socs:
        chips = [soc for soc in chips if soc.real]
    operands = [as_dtype(dtype) for dtype in dtypes]
    cells = [[_route_cell(op, dtype, soc, options) for dtype in operands] for soc in chips]
    rows = [soc.family if soc.real else str(soc) for soc in chips]
    columns = [str(dtype) for dtype in operands]
    settings = [f"{name}={value}" for name, value in options.items()]
    return _table(ax, cells, rows, columns, title=", ".join([op, *settings]))


def _layout(graph: Graph, left: int) -> list[tuple[int, int]]:
    """Puts each instruction one row below all that it waits for, filling each row from `left`."""
    depths: list[int] = []
    places = []
    for node in range(len(graph.labels)):
        depth = max((depths[early] + 1 for early, late in graph.edges if late == node), default=0)
        places.append((left + depths.count(depth), -depth))
        depths.append(depth)
    return places


def _draw_graph(ax: Axes, graph: Graph, places: Sequence[tuple[int, int]]) -> None:
    outline = {"boxstyle": "round", "fc": _SAME, "ec": _INK}
    boxes = []
    for (x, y), label in zip(places, graph.labels):
        text = label.replace(" (", "\n(")
        box = ax.text(
            x, y, text, ha="center", va="center", fontsize=9, bbox=outline, parse_math=False
        )
        boxes.append(box)

    def draw_arrow(early: int, late: int, colour: str, line_style: str) -> None:
        arrow = {
            "arrowstyle": "-|>",
            "color": colour,
            "ls": line_style,
            "patchA": boxes[early],
            "patchB": boxes[late],
            "shrinkA": 5,
            "shrinkB": 5,
        }
        ax.annotate("", places[late], places[early], arrowprops=arrow)

    for early, late in graph.edges:
        draw_arrow(early, late, _INK, "-")
    for early, late in graph.missed:
        draw_arrow(early, late, _ALARM, "--")


def dependencies(explanation: Explanation, *, ax: Axes | None = None) -> Axes:
    """The blocks of a race that miss an edge (dashed), or else the largest block.

    Args:
        explanation: the result of `jnpu.races.explain`.
        ax: the axes to draw on.

    Example:
        >>> import numpy as np
        >>> import jnpu
        >>> explanation = jnpu.races.explain(lambda x: (x + 1) * 2, np.int32(3))
        >>> ax = jnpu.plot.dependencies(explanation)
        >>> ax.get_title()
        'clean: the function'
    """
    graphs = [graph for graph in explanation.graphs if graph.missed]
    if not graphs:
        graphs = [max(explanation.graphs, key=lambda graph: len(graph.labels))]

    # The graphs stand side by side.
    ax = _axes(ax)
    free_column = 0
    lowest_row = 0
    for graph in graphs:
        places = _layout(graph, left=free_column)
        _draw_graph(ax, graph, places)
        free_column = 1 + max((x for x, _ in places), default=free_column)
        lowest_row = min([lowest_row, *(y for _, y in places)])
    ax.set(xlim=(-0.6, free_column - 0.4), ylim=(lowest_row - 0.5, 0.5))

    title = f"{explanation.verdict}: {graphs[0].title}"
    if explanation.missed:
        title += "\n(dashed: the missed edge)"
    ax.set_title(title, fontsize=10, parse_math=False)
    ax.set_axis_off()
    return ax
