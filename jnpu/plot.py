"""Pictures of orders, differences and routes. Needs the `plot` extra.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._chips.device import Device
from ._chips.files import get_soc, list_socs
from ._chips.soc import Soc
from ._compare import as_numbers, compare, ulps
from ._dtypes import as_dtype
from ._errors import ArgumentError, DtypeError, MissingExtraError
from ._levels import LevelTable
from ._order.tree import Tree
from ._plan.routing import route
from ._sweep import Sweep
from .races import Explanation

try:
    from matplotlib import collections, colors, pyplot, ticker
except ImportError as error:
    raise MissingExtraError('jnpu.plot needs the plot extra: pip install ".[plot]".') from error

__all__ = ["changes", "dependencies", "histogram", "levels", "routing", "tree"]

_SAME, _SLOW, _BROKEN, _ABSENT = "#cfe6f5", "#fbdc9a", "#f0a08a", "#eeeeee"
_INK, _ALARM = "#1f4e79", "#c0392b"


def _axes(ax: Any, width: float, height: float) -> Any:
    return ax or pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def tree(source: Any, terms: int | None = None, *, ax: Any = None) -> Any:
    """A reduction tree, from a `Tree`, a plan, or an `Order` with its `terms`. Squares are wide steps."""
    found, ax = Tree.of(source, terms), _axes(ax, 8, 3.2)
    points, lines = [(float(term), 0) for term in range(found.terms)], []
    for step in found.steps:
        children = [points[child] for child in step]
        points.append((float(np.mean([x for x, _ in children])), 1 + max(y for _, y in children)))
        lines += [(child, points[-1]) for child in children]
    ax.add_collection(collections.LineCollection(lines, colors=_INK, linewidths=0.7, alpha=0.7))
    wide, size = (
        np.array([False] * found.terms + [len(step) > 2 for step in found.steps]),
        min(18, 900 / found.terms),
    )
    ax.scatter(*np.array(points)[~wide].T, s=size, color=_INK)
    ax.scatter(*np.array(points)[wide].T, s=2 * size + 10, color=_ALARM, marker="s", zorder=3)
    ax.set(xlabel="term", ylabel="roundings so far")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def changes(x: Any, y: Any, *, ax: Any = None) -> Any:
    """A map of which elements differ, and by how many ulps. Equal ones are grey; leading axes become rows."""
    x, y = np.atleast_2d(as_numbers(x), as_numbers(y))
    share, ax = compare(x, y).changed, _axes(ax, 8, 3.2)
    if x.size == 0:
        raise ArgumentError("There are no elements to plot.")
    apart = ulps(x, y).reshape(-1, x.shape[-1]).astype(float)
    top = max(10.0, apart[np.isfinite(apart)].max(initial=0))
    shades = pyplot.get_cmap("viridis").with_extremes(bad=_ABSENT)
    shown = np.ma.masked_equal(np.minimum(apart, top), 0)
    image = ax.imshow(
        shown, cmap=shades, norm=colors.LogNorm(1, top), aspect="auto", interpolation="nearest"
    )
    ax.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.figure.colorbar(image, ax=ax, label="ulps apart")
    ax.set(xlabel="column", ylabel="row", title=f"{share:.1%} of outputs changed")
    return ax


def histogram(runs: Any, *, ax: Any = None) -> Any:
    """How often each value came up: in an array with one for each run, or as a `Sweep`'s first output element."""
    ax, series = (
        _axes(ax, 8, 3.2),
        {"": np.ravel(runs)}
        if not isinstance(runs, Sweep)
        else dict(zip(map(str, runs.devices), runs.records["value"])),
    )
    values = np.unique(np.concatenate(list(series.values())).astype(float))
    gap = np.diff(values).min() if len(values) > 1 else 1.0
    # One bar for each representable value, while they are few enough to tell apart.
    bins = (
        np.arange(values[0] - gap / 2, values[-1] + gap, gap) if np.ptp(values) < 100 * gap else 50
    )
    ax.hist(list(series.values()), bins, label=list(series), rwidth=0.9)
    ax.set(xlabel="result", ylabel="runs")
    ax.ticklabel_format(axis="x", useOffset=False)
    ax.spines[["top", "right"]].set_visible(False)
    if isinstance(runs, Sweep):
        ax.legend()
    return ax


def _table(
    ax: Any,
    cells: Sequence[Sequence[tuple[str, str]]],
    rows: Sequence[str],
    columns: Sequence[str],
    title: str,
) -> Any:
    """Each cell is a text and a colour."""
    ax = _axes(ax, 2 + 1.05 * max(len(columns), 4), 1.1 + 0.42 * len(rows))
    ax.imshow([[colors.to_rgb(colour) for _, colour in row] for row in cells], aspect="auto")
    for i, j in np.ndindex(len(rows), len(columns)):
        ax.text(j, i, cells[i][j][0], ha="center", va="center", fontsize=8.5)
    ax.set(
        xticks=range(len(columns)),
        xticklabels=columns,
        yticks=range(len(rows)),
        yticklabels=rows,
        title=title,
    )
    ax.set_xticks(np.arange(len(columns)) - 0.5, minor=True)
    ax.set_yticks(np.arange(len(rows)) - 0.5, minor=True)
    ax.grid(which="minor", color="white", linewidth=2)
    ax.tick_params(which="both", length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    return ax


def levels(table: LevelTable, *, ax: Any = None) -> Any:
    """The level-by-property grid that `jnpu.measure_levels` returns."""

    def cell(share: float | None) -> tuple[str, str]:
        return (
            ("n/a", _ABSENT)
            if share is None
            else (f"{share:.0%} change", _BROKEN)
            if share
            else ("same bits", _SAME)
        )

    cells = [[cell(column.shares[level]) for column in table.columns] for level in range(4)]
    return _table(
        ax,
        cells,
        [f"level {level}" for level in range(4)],
        [c.name for c in table.columns],
        str(table.soc),
    )


def routing(
    op: str,
    dtypes: Sequence[Any] = ("float32", "float16", "bfloat16", "int8", "int32", "int64", "bool"),
    socs: Sequence[str | Soc] | None = None,
    *,
    ax: Any = None,
    **options: Any,
) -> Any:
    """An operator's engine on each chip, with the output dtype where it differs. `options` go to `jnpu.route`."""
    chips = [get_soc(soc) for soc in socs or list_socs() if socs or get_soc(soc).real]
    columns = [as_dtype(dtype) for dtype in dtypes]

    def cell(soc: Soc, dtype: np.dtype) -> tuple[str, str]:
        try:
            found = route(op, dtype, device=Device(soc), **options).required()
        except DtypeError:
            return "refused", _BROKEN
        text, colour = ("AI Core", _SAME) if found.engine == "aicore" else ("AI CPU", _SLOW)
        return text + f"\n-> {found.out_dtype}" * (found.out_dtype != dtype), colour

    title = op + "".join(f", {name}={value}" for name, value in options.items())
    cells = [[cell(soc, dtype) for dtype in columns] for soc in chips]
    return _table(
        ax,
        cells,
        [soc.family if soc.real else str(soc) for soc in chips],
        list(map(str, columns)),
        title,
    )


def dependencies(explanation: Explanation, *, ax: Any = None) -> Any:
    """The blocks of a race that miss an edge (dashed), or else the largest block."""
    graphs = [g for g in explanation.graphs if g.missed] or [
        max(explanation.graphs, key=lambda g: len(g.labels))
    ]
    ax, left, deepest = _axes(ax, 8, 3.2), 0, 0
    for graph in graphs:
        depths: list[int] = []
        for node in range(len(graph.labels)):
            depths.append(max((depths[a] + 1 for a, b in graph.edges if b == node), default=0))
        places = [(left + depths[:node].count(depth), -depth) for node, depth in enumerate(depths)]
        style = {
            "ha": "center",
            "va": "center",
            "fontsize": 9,
            "bbox": {"boxstyle": "round", "fc": _SAME, "ec": _INK},
        }
        boxes = [
            ax.text(*place, label.replace(" (", "\n("), **style)
            for place, label in zip(places, graph.labels)
        ]
        for edges, colour, line in ((graph.edges, _INK, "-"), (graph.missed, _ALARM, "--")):
            for a, b in edges:
                arrow = {
                    "arrowstyle": "-|>",
                    "color": colour,
                    "ls": line,
                    "patchA": boxes[a],
                    "patchB": boxes[b],
                    "shrinkA": 5,
                    "shrinkB": 5,
                }
                ax.annotate("", places[b], places[a], arrowprops=arrow)
        left, deepest = 1 + max((x for x, _ in places), default=left), max(deepest, *depths, 0)
    ax.set(xlim=(-0.6, left - 0.4), ylim=(-deepest - 0.5, 0.5))
    ax.set_title(
        f"{explanation.verdict}: {graphs[0].title}"
        + "\n(dashed: the missed edge)" * bool(explanation.missed),
        fontsize=10,
        parse_math=False,
    )
    ax.set_axis_off()
    return ax
