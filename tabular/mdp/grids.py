"""Grid worlds. The state is row·width + column, and the actions are up, right, down and left."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .. import checks
from .process import MDP

MOVES = (-1, 0), (0, 1), (1, 0), (0, -1)  # (down, right)
START, FLOOR, WALL, CLIFF = "S", ".", "#", "C"
REWARDS = {"G": 1.0, "X": -1.0, CLIFF: -100.0}

Landing = tuple[int, float, float]  # next state, probability, reward


def grid_world(
    text_map: str | Iterable[str],
    *,
    step_reward: float = 0.0,
    rewards: Mapping[str, float] | None = None,
    slip: float = 0.0,
) -> MDP:
    """An MDP from a map, one line a row. A move into a wall or off the edge stays where it is.

    S  start (by default, any floor)    G  goal: pays 1 and ends the episode
    .  floor                            X  pit: pays −1 and ends it
    #  wall                             C  cliff: pays −100 and leads back to the start

    step_reward   what any other move pays
    rewards       other payments, as {"G": 10}; a new letter is one more way to end
    slip          the probability of moving at right angles instead, to either side equally
    """
    pays = REWARDS | {k: checks.number(f"rewards[{k!r}]", r) for k, r in (rewards or {}).items()}
    if any(len(symbol) != 1 or symbol in (START, FLOOR, WALL) for symbol in pays):
        raise ValueError("rewards takes single letters; S, . and # pay step_reward")
    step_reward = checks.number("step_reward", step_reward)
    rows = _rows(text_map, START + FLOOR + WALL + "".join(pays))
    cells = "".join(rows)
    starts = _starts(cells)

    def land(_: int, to: int) -> list[Landing]:
        places = starts if cells[to] == CLIFF else [to]
        return [(place, 1 / len(places), pays.get(cells[to], step_reward)) for place in places]

    return on_grid(rows, land, slip=checks.number("slip", slip, 0, 1))


def on_grid(
    rows: Sequence[str],
    land: Callable[[int, int], Iterable[Landing]],
    *,
    wind: Sequence[int] | None = None,
    slip: float = 0.0,
) -> MDP:
    """`land` maps a state and the one that a move reaches to where it ends up and what it pays."""
    height, width, cells = len(rows), len(rows[0]), "".join(rows)
    turns = [(0, 1 - slip), (1, slip / 2), (-1, slip / 2)] if slip else [(0, 1.0)]

    def reached(state: int, direction: int) -> int:
        (row, column), (down, right) = divmod(state, width), MOVES[direction % 4]
        row += down - (wind[column] if wind else 0)
        to = min(max(row, 0), height - 1) * width + min(max(column + right, 0), width - 1)
        return state if cells[to] == WALL else to

    transitions = [
        (state, action, to, turning * landing, reward)
        for state, action in np.ndindex(len(cells), len(MOVES))
        for turn, turning in turns
        for to, landing, reward in land(state, reached(state, action + turn))
    ]
    start = np.bincount(_starts(cells), minlength=len(cells))
    ends = np.array([cell not in (START, FLOOR, CLIFF) for cell in cells])
    columns = zip(*transitions, strict=True)
    mdp = MDP.from_transitions(*columns, start=start / start.sum(), terminal=ends)
    return replace(mdp, grid=tuple(rows))


def _rows(text_map: str | Iterable[str], symbols: str) -> list[str]:
    """The map without its indentation, blank lines, and spaces between the cells."""
    lines = text_map.splitlines() if isinstance(text_map, str) else text_map
    rows: list[str] = []
    for words in filter(None, map(str.split, lines)):
        row, name = "".join(words), f"row {len(rows)} of the map"
        if 1 < len(words) < len(row):
            raise ValueError(f"{name} has spaces between only some cells; write floor as '.'")
        if unknown := [cell for cell in row if cell not in symbols]:
            raise ValueError(f"{name} has {unknown[0]!r}: use {symbols}, or name it in rewards=")
        if rows and len(row) != len(rows[0]):
            raise ValueError(f"{name} has {len(row)} cells, but row 0 has {len(rows[0])}")
        rows.append(row)
    return rows


def _starts(cells: str) -> list[int]:
    symbol = START if START in cells else FLOOR
    if symbol not in cells:
        raise ValueError("the map has nowhere to start: it needs an S, or some floor")
    return [state for state, cell in enumerate(cells) if cell == symbol]
