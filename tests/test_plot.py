import matplotlib
import numpy as np
import pytest
from helpers import F32
from test_races import reported_loop

import jnpu
from jnpu._levels import Column, LevelTable

matplotlib.use("agg")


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


def test_the_histogram_has_a_bar_for_each_value():
    assert [bar.get_height() for bar in jnpu.plot.histogram([15, 15, 16, 18]).patches] == [
        2,
        1,
        0,
        1,
    ]


def test_tables():
    table = LevelTable(jnpu.get_soc("toy"), (Column("run", "", "", (0.5, 0.0, None, None)),))
    assert texts(jnpu.plot.levels(table)) == ["50% change", "same bits", "n/a", "n/a"]
    assert texts(jnpu.plot.routing("real_div", ["i32", "bf16"], ["310p", "910b"])) == [
        "AI CPU",
        "refused",
        "AI Core\n-> float32",
        "AI Core",
    ]


def test_the_dependency_graph_dashes_the_missed_edge():
    ax = jnpu.plot.dependencies(jnpu.races.explain(reported_loop))
    assert len(texts(ax)) == 3
    assert sorted(text.arrowprops["ls"] for text in ax.texts if hasattr(text, "arrowprops")) == [
        "-",
        "--",
    ]
