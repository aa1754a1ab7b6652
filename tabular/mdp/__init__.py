"""The world: an MDP, classic tasks, Gymnasium's tables, exact solvers and pictures."""

from . import envs as envs
