"""Sparse Markov chains: the linear algebra and graph searches under the exact solvers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from ..checks import Bools, Floats, Ints
from .process import MDP

DIRECT_STATES = 1500  # up to here, even a factorisation that fills in completely is quick


def induced_chain(mdp: MDP, policies: Floats) -> tuple[sparse.csr_array, Floats]:
    """(P, r) under a policy [S, A]. A row of P lacks its probability of terminating.

    A stack of K policies gives K unconnected chains in one matrix, [K·S, K·S].
    """
    steps = mdp.transitions
    stack = policies.reshape(-1, mdp.allowed.size)
    weights = stack[:, mdp.pairs] * (steps["probability"] * ~steps["terminated"])
    copy, step = np.nonzero(weights)
    first = copy * mdp.n_states
    edges = first + steps["state"][step], first + steps["next_state"][step]
    size = len(stack) * mdp.n_states
    matrix = sparse.csr_array((weights[copy, step], edges), shape=(size, size))
    return matrix, (policies * mdp.rewards).sum(-1).ravel()


def lookahead(mdp: MDP) -> Callable[[Floats], Floats]:
    """The function from v [S] to E[v(s′) | s, a], [S, A], which counts a termination as 0."""
    steps = mdp.transitions
    # Stored action by action, which makes the maximum over actions a vector operation.
    rows = steps["action"] * mdp.n_states + steps["state"]
    matrix = sparse.csr_array(
        (steps["probability"] * ~steps["terminated"], (rows, steps["next_state"])),
        shape=(mdp.allowed.size, mdp.n_states),
    )
    return lambda values: (matrix @ values).reshape(mdp.n_actions, mdp.n_states).T


def linear_solver(matrix: Any, n_states: int) -> Callable[[Floats], Floats]:
    """The function from b to the x with matrix·x = b, for chains of `n_states` each.

    Large chains that mix fast fill a factorisation in, but suit GMRES. Those that defeat GMRES
    (corridors, rings, grids) have little fill. Either spreads the rounding of a huge entry over
    the small ones, so an x that leaves some equation unmet is corrected once.
    """
    factors = cache(lambda: linalg.splu(sparse.csc_array(matrix)))
    magnitudes, (rows, columns) = abs(matrix), matrix.nonzero()
    # A factorisation need not fill in beyond the entries' distances from the diagonal.
    direct = n_states <= DIRECT_STATES or abs(rows - columns).sum() <= DIRECT_STATES**2

    def roughly(b: Floats) -> Floats:
        if not direct and not factors.cache_info().currsize:
            x, residual = np.zeros_like(b), np.linalg.norm(b)
            while True:
                x, _ = linalg.gmres(matrix, b, x, rtol=1e-15, restart=40, maxiter=1)
                before, residual = residual, np.linalg.norm(b - matrix @ x)
                if residual <= 1e-14 * (np.linalg.norm(x) + np.linalg.norm(b)):
                    return x
                if not residual < before / 2:
                    break
        return factors().solve(b)

    def solve(b: Floats) -> Floats:
        x = roughly(b)
        unmet = b - matrix @ x
        return x + roughly(unmet) if (abs(unmet) > 1e-12 * (magnitudes @ abs(x))).any() else x

    return solve


class LongRun:
    """Where a chain P settles, be it periodic or multichain. P* is its limiting matrix."""

    def __init__(self, p: sparse.csr_array, n_states: int) -> None:
        _, component = csgraph.connected_components(p, connection="strong")
        sources, targets = p.nonzero()
        leaky = component[sources[component[sources] != component[targets]]]
        self.transient = np.isin(component, leaky)
        self.recurrent = np.flatnonzero(~self.transient)
        _, firsts, group = np.unique(
            component[self.recurrent], return_index=True, return_inverse=True
        )
        # Fix the bias of one state per class at 0, and let its column carry the class's gain.
        self.anchors, size = firsts[group], len(self.recurrent)
        self.free = (self.anchors != np.arange(size)).astype(float)
        classes = sparse.csr_array((np.ones(size), (np.arange(size), self.anchors)), (size, size))
        laplacian = sparse.eye_array(size) - p[self.recurrent][:, self.recurrent]
        self.within = linear_solver(laplacian @ sparse.diags_array(self.free) + classes, n_states)
        self.leaving = p[self.transient]
        staying = self.leaving[:, self.transient]
        self.drain = linear_solver(sparse.eye_array(staying.shape[0]) - staying, n_states)

    def gain(self, r: Floats) -> Floats:
        """g = P*r."""
        return self._spread(self.within(r[self.recurrent])[self.anchors])

    def gain_and_bias(self, r: Floats) -> tuple[Floats, Floats]:
        """Also the b with g + b = r + Pb and P*b = 0."""
        solution = self.within(r[self.recurrent])
        gain, bias = self._spread(solution[self.anchors]), np.zeros_like(r)
        relative = solution * self.free
        bias[self.recurrent] = relative - self.within(relative)[self.anchors]
        if self.transient.any():
            bias[self.transient] = self.drain((r - gain)[self.transient] + self.leaving @ bias)
        return gain, bias

    def _spread(self, settled: Floats) -> Floats:
        """The gain of every state, from that of the recurrent ones."""
        gain = np.zeros(len(self.transient))
        gain[self.recurrent] = settled
        if self.transient.any():
            # Solved as a difference, so that equal gains stay equal however slowly states drain.
            common = settled[abs(settled).argmin()]
            excess = np.where(self.transient, 0, gain - common)
            gain[self.transient] = common + self.drain(self.leaving @ excess)
        return gain


def route_to_end(mdp: MDP, usable: Bools) -> Ints:
    """[S] a usable action on a shortest route to a termination, or -1 where there is none."""
    steps = mdp.transitions[usable.ravel()[mdp.pairs]]
    end = mdp.n_states
    targets = np.where(steps["terminated"], end, steps["next_state"])
    distance = _distances(targets, steps["state"], end)
    closer = steps[distance[targets] < distance[steps["state"]]]
    # Of those, the action likeliest to get closer: an unlikely route can take astronomically long.
    progress = np.zeros(mdp.allowed.shape)
    np.add.at(progress, (closer["state"], closer["action"]), closer["probability"])
    return np.where(progress.any(1), progress.argmax(1), -1)


def reachable(mdp: MDP, usable: Bools) -> Bools:
    """[S] the states that an episode can visit with the usable actions."""
    steps = mdp.transitions[usable.ravel()[mdp.pairs] & ~mdp.transitions["terminated"]]
    starts, origin = np.flatnonzero(mdp.start), mdp.n_states
    sources = np.append(steps["state"], np.full_like(starts, origin))
    return np.isfinite(_distances(sources, np.append(steps["next_state"], starts), origin)[:-1])


def has_paying_loop(mdp: MDP) -> bool:
    """Whether some action that never terminates pays on average, and can be returned to."""
    p, _ = induced_chain(mdp, mdp.allowed.astype(float))
    _, component = csgraph.connected_components(p, connection="strong")
    steps = mdp.transitions
    leaves = steps["terminated"] | (component[steps["state"]] != component[steps["next_state"]])
    stays = np.bincount(mdp.pairs, leaves, mdp.allowed.size) == 0
    return bool((mdp.rewards.ravel()[stays] > 0).any())


def _distances(sources: Ints, targets: Ints, root: int) -> Floats:
    """Steps along the edges from `root`, the last node, to every node."""
    graph = sparse.csr_array((np.ones(len(sources)), (sources, targets)), (root + 1, root + 1))
    return csgraph.dijkstra(graph, indices=[root], unweighted=True)[0]
