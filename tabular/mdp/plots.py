"""Pictures of values and policies: a grid world as its map, any other MDP as rows of states."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from .. import checks
from ..checks import Bools
from ..policies import as_probabilities
from .grids import CLIFF, FLOOR, MOVES, WALL
from .process import MDP

MAX_LABELS = 400  # more cells than this are too small to write in


def plot_values(mdp: MDP, values: ArrayLike, ax: Axes | None = None) -> Axes:
    """Colour each state by v [S], or by the best of q [S, A], and write the number in it."""
    values = checks.floats("values", values)
    best = values.max(1) if values.shape == mdp.allowed.shape else values
    best = checks.finite("values", best, (mdp.n_states,))
    ax, shape, occupied = _board(mdp, ax)
    cells = np.full(shape, np.nan)
    cells.flat[np.flatnonzero(occupied)] = best[occupied]
    image = ax.imshow(cells, cmap="YlGn", alpha=0.7)
    if mdp.n_states > MAX_LABELS:
        ax.figure.colorbar(image, ax=ax)
    else:
        for state in np.flatnonzero(occupied):
            _write(ax, shape, state, (0.46, 0.46), f"{best[state] + 0:.3g}", "right", "bottom")
    return ax


def plot_policy(mdp: MDP, policy: ArrayLike, ax: Axes | None = None) -> Axes:
    """Draw actions [S] or probabilities [S, A]. Pass the axes of `plot_values` to see both.

    On a grid each action is an arrow, longer if it is likelier. Elsewhere it is written out.
    """
    probabilities = as_probabilities("policy", policy, mdp.allowed)
    ax, shape, occupied = _board(mdp, ax)
    if mdp.grid:
        states, actions = np.nonzero(probabilities * occupied[:, None])
        down, right = np.array(MOVES)[actions].T * 0.36 * np.sqrt(probabilities[states, actions])
        row, column = np.divmod(states, shape[1])
        ax.quiver(column, row, right, down, angles="xy", units="xy", scale=1, width=0.03)
        return ax
    if mdp.n_states > MAX_LABELS:
        raise ValueError(f"only a grid's policy can be drawn for over {MAX_LABELS} states")
    for state in np.flatnonzero(occupied):
        shares = probabilities[state]
        likeliest = [action for action in np.argsort(-shares, kind="stable")[:2] if shares[action]]
        lines = [f"a={a}" + (f": {shares[a]:.0%}" if shares[a] < 1 else "") for a in likeliest]
        _write(ax, shape, state, (0, 0), "\n".join(lines), "center", "center")
    return ax


def _board(mdp: MDP, ax: Axes | None) -> tuple[Axes, tuple[int, int], Bools]:
    """Axes with the empty cells on them, their (rows, columns), and the states that one acts in."""
    width = len(mdp.grid[0]) if mdp.grid else mdp.n_states if mdp.n_states <= 21 else 10
    shape = height, _ = -(-mdp.n_states // width), width
    cells = np.array(list("".join(mdp.grid or ()) or FLOOR * mdp.n_states))
    if ax is None:
        inches = min(0.8, 14 / max(shape))
        ax = plt.subplots(figsize=(1 + inches * width, 1 + inches * height), layout="tight")[1]
    if not ax.images:
        shade = np.zeros(shape)
        shade.flat[: mdp.n_states] = 0.7 * (cells == WALL) + 0.2 * (mdp.terminal | (cells == CLIFF))
        ax.imshow(shade, cmap="Greys", vmin=0, vmax=1)
        ax.set(xticks=[], yticks=[])
        if mdp.n_states <= MAX_LABELS:
            ax.hlines(np.arange(1, height) - 0.5, -0.5, width - 0.5, color="0.6", linewidth=0.5)
            ax.vlines(np.arange(1, width) - 0.5, -0.5, height - 0.5, color="0.6", linewidth=0.5)
            for state in np.flatnonzero(cells != WALL):
                name = f"{state} {cells[state].strip(FLOOR)}"
                _write(ax, shape, state, (-0.46, -0.46), name, "left", "top", color="0.3")
    return ax, shape, ~mdp.terminal & (cells != CLIFF)


def _write(
    ax: Axes,
    shape: tuple[int, int],
    state: np.integer,
    offset: tuple[float, float],
    text: str,
    *alignment: str,
    **style: Any,
) -> None:
    (row, column), (ha, va) = divmod(int(state), shape[1]), alignment
    ax.text(column + offset[0], row + offset[1], text, ha=ha, va=va, fontsize=8, **style)
