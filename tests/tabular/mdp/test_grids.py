import gymnasium as gym
import pytest
from numpy.testing import assert_allclose

import tabular as tb


def test_each_kind_of_cell():
    mdp = tb.grid_world([".G.", "XSC", ".#A"], step_reward=-0.5, rewards={"A": 7})
    assert mdp.reset() == 4
    assert [mdp.step(4, action) for action in range(4)] == [
        (1, 1, True),
        (4, -100, False),
        (4, -0.5, False),
        (3, -1, True),
    ]
    assert mdp.step(5, 2) == (8, 7, True)
    assert mdp.step(0, 0) == (0, -0.5, False)
    assert tb.grid_world(".#.G").start.tolist() == [0.5, 0, 0.5, 0]


def test_a_slippery_map_is_gymnasiums_frozen_lake():
    ours = tb.grid_world("S...\n.X.X\n...X\nX..G", rewards={"X": 0}, slip=2 / 3)
    theirs = tb.MDP.from_gymnasium(gym.make("FrozenLake-v1"))  # left, down, right, up
    assert_allclose(
        tb.value_iteration(ours, 0.9).q, tb.value_iteration(theirs, 0.9).q[:, ::-1], atol=1e-9
    )


@pytest.mark.parametrize("typed", ["\n    S.\n    #G\n  ", "S .\r\n# G\r\n", "\tS\t.\n\n#G "])
def test_a_map_may_be_typed_loosely(typed):
    assert tb.grid_world(typed).grid == ("S.", "#G")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("S..\n.G", {}, "row 1 of the map has 2 cells"),
        ("S.g", {}, "'g'"),
        ("#S  G#", {}, "write floor as"),
        ("", {}, "nowhere to start"),
        ("SG", {"rewards": {".": -1}}, "step_reward"),
        ("SG", {"slip": 2}, "slip"),
    ],
)
def test_bad_maps_are_refused(text, options, message):
    with pytest.raises(ValueError, match=message):
        tb.grid_world(text, **options)
