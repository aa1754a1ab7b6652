"""Reading the model that a Gymnasium environment publishes in its `P` table."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import gymnasium
from gymnasium import wrappers

from .spaces import Numbering

# These only check, record, render, or decide when a new episode begins.
HARMLESS_WRAPPERS = (
    gymnasium.Wrapper,
    wrappers.Autoreset,
    wrappers.HumanRendering,
    wrappers.OrderEnforcing,
    wrappers.PassiveEnvChecker,
    wrappers.RecordEpisodeStatistics,
    wrappers.RecordVideo,
    wrappers.RenderCollection,
    wrappers.TimeLimit,
)


def read_model(env: Any) -> tuple[list[Any], tuple[int, int]]:
    """The columns and shape of `MDP.from_transitions`."""
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"expected a Gymnasium environment, not {env!r}")
    core: Any = env.unwrapped
    if not hasattr(core, "P"):
        raise ValueError(f"{core} has no `P`; pass the environment itself to `learn`")
    if getattr(core, "fickle_passenger", False):
        raise ValueError("`P` leaves out the fickle passenger; pass the environment to `learn`")
    _refuse_changes(env, "step")
    states, actions = Numbering(core.observation_space), Numbering(core.action_space)
    rows = [
        (states.of_key(state), actions.of_key(action), states.of_key(to), chance, reward, ended)
        for state, choices in _items(core.P)
        for action, outcomes in _items(choices)
        for chance, to, reward, ended in outcomes
    ]
    return list(zip(*rows, strict=True)), (states.size, actions.size)


def read_start(env: Any) -> Any:
    """The start distribution, or None if the environment does not publish one."""
    _refuse_changes(env, "reset")
    start = getattr(env.unwrapped, "initial_state_distrib", None)
    if start is None:
        warnings.warn(
            f"{env.unwrapped} has no `initial_state_distrib`, so episodes will start in any state "
            "that is not terminal; say where with start=",
            stacklevel=3,
        )
    return start


def _refuse_changes(env: Any, method: str) -> None:
    """Refuse any code between the tables and the caller, unless it is known to be harmless."""
    while isinstance(env, gymnasium.Wrapper):
        if not any(_inherits(env, method, kind) for kind in HARMLESS_WRAPPERS):
            raise ValueError(
                f"`P` leaves out what {type(env).__name__}.{method} changes; convert "
                "`env.unwrapped`, or pass the environment itself to `learn`"
            )
        env = env.env
    stock = [kind for kind in type(env).__mro__ if kind.__module__.startswith("gymnasium.envs.")]
    if stock and not _inherits(env, method, stock[0]):
        raise ValueError(
            f"the tables of {stock[0].__name__} leave out what {type(env).__name__}.{method} "
            "changes; pass the environment itself to `learn`"
        )


def _inherits(env: Any, method: str, kind: type) -> bool:
    return getattr(getattr(env, method), "__func__", None) is getattr(kind, method)


def _items(table: Any) -> Iterable[tuple[Any, Any]]:
    return table.items() if isinstance(table, Mapping) else enumerate(table)
