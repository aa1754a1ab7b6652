import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import tabular as tb

MAZE = tb.grid_world("S.\n#G")


def test_a_grid_shows_each_value_and_arrow_in_its_own_cell():
    ax = tb.plot_values(MAZE, [0.25, 7, 0, 0], Figure().subplots())
    assert_array_equal(ax.images[-1].get_array().filled(-1), [[0.25, 7], [-1, -1]])
    cells = {text.get_text(): np.round(text.get_position()).tolist() for text in ax.texts}
    assert (cells["0.25"], cells["7"], cells["3 G"]) == ([0, 0], [1, 0], [1, 1])
    arrows = tb.plot_policy(MAZE, [1, 2, 0, 0], ax).collections[-1]
    assert_allclose(
        np.sign([arrows.X, arrows.Y, arrows.U, arrows.V]).T, [[0, 0, 1, 0], [1, 0, 0, 1]]
    )
    assert ax.yaxis_inverted()


def test_any_other_mdp_has_its_actions_written_out():
    ax = tb.plot_policy(tb.envs.puterman_two_states(), [[0.25, 0.75], [1, 0]], Figure().subplots())
    assert [text.get_text() for text in ax.texts][-2:] == ["a=1: 75%\na=0: 25%", "a=0"]


def test_values_of_another_mdp_are_refused():
    with pytest.raises(ValueError, match=r"shape \(4,\)"):
        tb.plot_values(MAZE, [1, 2, 3])
