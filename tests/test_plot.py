import jax
import matplotlib
import numpy as np
import pytest
from helpers import BF16, F32
from test_races import reported_loop

import jnpu
from jnpu._levels import Column, LevelTable

matplotlib.use("agg")

BAD_FORMULA = "_card $1_$2"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    matplotlib.pyplot.close("all")


def texts(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.texts if text.get_text()]


def test_a_tree_has_a_line_for_each_operand():
    ax = jnpu.plot.tree(jnpu.Order(step=4), 8)
    assert len(ax.collections[0].get_segments()) == 4 + 5
    assert len(ax.collections[2].get_offsets()) == 2


def test_the_map_shows_ulps_where_outputs_changed():
    x = np.ones((2, 3), F32)
    ax = jnpu.plot.changes(x, x + np.eye(2, 3, dtype=F32) * 2.0**-21)
    assert ax.images[0].get_array().filled(0).tolist() == [[4, 0, 0], [0, 4, 0]]


def bar_heights(ax):
    ax.figure.canvas.draw()
    return [bar.get_height() for bar in ax.patches]


def test_the_histogram_has_a_bar_for_each_value():
    assert bar_heights(jnpu.plot.histogram([15, 15, 16, 18])) == [2, 1, 0, 1]


@pytest.mark.parametrize(
    ("runs", "heights", "title"),
    [
        ([1, 1, 2, np.nan, np.inf, -np.inf, np.nan], [2, 1], "not drawn: 2 NaN, 1 +inf, 1 -inf"),
        ([np.nan], [0], "not drawn: 1 NaN"),
        ([3e38, 3e38], [2], ""),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_the_histogram_counts_what_it_cannot_draw(runs, heights, title, dtype):
    ax = jnpu.plot.histogram(np.array(runs, dtype))
    assert bar_heights(ax) == heights
    assert ax.get_title() == title


def test_the_histogram_needs_a_run():
    with pytest.raises(jnpu.ArgumentError, match="no runs"):
        jnpu.plot.histogram([])


def test_a_chip_name_is_no_formula(tmp_path):
    file = tmp_path / "chip.toml"
    file.write_text(f'extends = "toy"\nname = "{BAD_FORMULA}"')
    soc = jnpu.load_soc(file)
    table = LevelTable(soc, (Column(BAD_FORMULA, "", "", (0.0,) * 4),))
    sweep = jnpu.sweep(lambda x: x / x, np.zeros(1, F32), devices=[jnpu.Device(soc)], runs=2)

    routing = jnpu.plot.routing("add", socs=[soc])
    levels = jnpu.plot.levels(table)
    histogram = jnpu.plot.histogram(sweep)
    for ax in (routing, levels, histogram):
        ax.figure.canvas.draw()
    assert BAD_FORMULA in routing.get_yticklabels()[0].get_text()
    assert BAD_FORMULA in levels.get_title()
    assert [text.get_text() for text in histogram.get_legend().texts] == [str(jnpu.Device(soc))]


def test_a_function_name_is_no_formula():
    def double(x):
        return x + x

    double.__name__ = BAD_FORMULA
    explanation = jnpu.races.explain(lambda x: jax.jit(double)(x), np.int32(1))
    (label,) = texts(jnpu.plot.dependencies(explanation))
    assert label.startswith(BAD_FORMULA)


def test_tables():
    table = LevelTable(jnpu.get_soc("toy"), (Column("run", "", "", (0.5, 0.0, None, None)),))
    assert texts(jnpu.plot.levels(table)) == ["50% change", "same bits", "n/a", "n/a"]
    ax = jnpu.plot.routing("real_div", ["i32", "bf16"], ["310p", "910b"])
    assert texts(ax) == ["AI CPU", "refused", "AI Core\n-> float32", "AI Core"]


def test_the_dependency_graph_dashes_the_missed_edge():
    ax = jnpu.plot.dependencies(jnpu.races.explain(reported_loop))
    assert len(texts(ax)) == 3
    arrows = [text.arrowprops for text in ax.texts if hasattr(text, "arrowprops")]
    assert sorted(arrow["ls"] for arrow in arrows) == ["-", "--"]
