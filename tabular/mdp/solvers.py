"""Exact answers for a known MDP: discounted or episodic values, and gain and bias."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from .. import checks
from ..checks import Floats, Ints
from ..policies import as_probabilities
from ..rules import backup
from .chains import LongRun, induced_chain, linear_solver, lookahead, route_to_end
from .process import MDP

TIE = 1e-11  # actions this close, relative to what their values are made of, are equally good
ROUNDING = 8 * np.finfo(float).eps


@dataclass(frozen=True, eq=False)
class Solution:
    """values [S], q [S, A] (-inf where not allowed), and the policy that they belong to."""

    values: Floats
    q: Floats
    policy: np.ndarray


@dataclass(frozen=True, eq=False)
class AverageSolution:
    """gain [S], bias [S], q = r − gain + E[bias(s′)] [S, A], and the policy they belong to."""

    gain: Floats
    bias: Floats
    q: Floats
    policy: np.ndarray


@dataclass(frozen=True, eq=False)
class BoundedSolution(AverageSolution):
    """Also `bounds`, a (lower, upper) pair between which the optimal gain lies."""

    bounds: tuple[float, float]


def evaluate_policy(mdp: MDP, policy: ArrayLike, gamma: float) -> Solution:
    """v = (I − γP)⁻¹r, for actions [S] or probabilities [S, A].

    At γ=1 the policy must be proper: it terminates from every state.
    """
    gamma = checks.number("gamma", gamma, 0, 1)
    probabilities = as_probabilities("policy", policy, mdp.allowed)
    if gamma == 1:
        mdp = _absorption_as_termination(mdp)
        if (stuck := route_to_end(mdp, probabilities > 0) < 0).any():
            raise ValueError(
                f"gamma=1 needs a proper policy, but this one never terminates from state "
                f"{stuck.argmax()}; use gamma < 1, or evaluate_average_reward"
            )
    total, r = _discounted_chain(mdp, probabilities, gamma)
    values = total(r)
    q = backup(_rewards(mdp), gamma, lookahead(mdp)(values))
    return Solution(values, q, np.asarray(policy).copy())


def value_iteration(
    mdp: MDP, gamma: float, *, tolerance: float = 1e-10, max_sweeps: int = 100_000
) -> Solution:
    """Repeat v ← max_a (r + γPv) until v is provably within `tolerance` of the optimum.

    Where values are too large for that, it is relative to the smallest. If sweeps can prove
    neither, as at γ=1 or past `max_sweeps`, policy iteration finishes.
    """
    gamma = checks.number("gamma", gamma, 0, 1)
    tolerance = checks.number("tolerance", tolerance, 0)
    if gamma == 1:
        return policy_iteration(mdp, gamma)
    rewards, ahead = _rewards(mdp), lookahead(mdp)
    can_end = mdp.transitions["terminated"].any()
    values, q = np.zeros(mdp.n_states), rewards
    for _ in range(checks.integer("max_sweeps", max_sweeps)):
        previous, values = values, q.max(1)
        # The optimum exceeds v by γ/(1−γ) times something between the least and greatest change.
        change, scale = values - previous, abs(values).max()
        low, high = change.min(), change.max()
        if can_end:  # what follows a termination never changes
            low, high = min(low, 0), max(high, 0)
        error = gamma / (1 - gamma) * (high - low)
        stalled = gamma * (high - low) <= ROUNDING * scale
        smallest = abs(values).min(where=~mdp.terminal, initial=scale) if stalled else 0
        if error <= tolerance * max(min(scale, 1), smallest):
            shift = 0 if can_end else gamma / (1 - gamma) * (low + high) / 2
            q = backup(rewards, gamma, ahead(values + shift))
            return Solution(q.max(1), q, q.argmax(1))
        if stalled:
            break
        q = backup(rewards, gamma, ahead(values))
    return _iterate_policies(mdp, gamma, q.argmax(1))


def policy_iteration(mdp: MDP, gamma: float) -> Solution:
    """Evaluate exactly, act greedily, repeat. At γ=1, the best of the policies that terminate."""
    gamma = checks.number("gamma", gamma, 0, 1)
    if gamma < 1:
        return _iterate_policies(mdp, gamma, _rewards(mdp).argmax(1))
    mdp = _absorption_as_termination(mdp)
    policy = route_to_end(mdp, mdp.allowed)
    if (policy < 0).any():
        raise ValueError(
            f"gamma=1 needs a proper policy, but none terminates from state {policy.argmin()}; "
            "mark terminal states, or use gamma < 1 or solve_average_reward"
        )
    return _iterate_policies(mdp, gamma, policy)


def evaluate_average_reward(mdp: MDP, policy: ArrayLike) -> AverageSolution:
    """The gain and bias of any policy, periodic or multichain. A termination restarts the task."""
    return _evaluate_long_run(mdp.continuing, policy)[0]


def policy_gain(mdp: MDP, policy: ArrayLike) -> Floats:
    """The long-run reward a step from the start: a number, or [...] for policies [..., S, A].

    This is the score of an average-reward learner: `policy_gain(mdp, epsilon_greedy(run.q))`.
    """
    mdp = mdp.continuing
    policies = as_probabilities("policy", policy, mdp.allowed, many=True)
    stack = policies.reshape(-1, *mdp.allowed.shape)
    batch = max(1, 200_000 // len(mdp.transitions))
    chains = (induced_chain(mdp, stack[k : k + batch]) for k in range(0, len(stack), batch))
    gains = [LongRun(p, mdp.n_states).gain(r) for p, r in chains]
    return np.concatenate(gains).reshape(policies.shape[:-1]) @ mdp.start


def solve_average_reward(mdp: MDP) -> AverageSolution:
    """A policy of the highest gain in every state, by multichain policy iteration.

    Among such policies its bias need not be the highest. A termination restarts the task.
    """
    mdp = mdp.continuing
    rewards, ahead = _rewards(mdp), lookahead(mdp)
    policy, seen = rewards.argmax(1), set()
    while True:
        seen.add(hash(policy.tobytes()))
        solution, chain = _evaluate_long_run(mdp, policy)
        paid = abs(_taken(rewards, policy))
        tie = _tie(chain.gain(paid) if np.ptp(solution.gain) else solution.gain)
        gained, values = np.where(rewards > -np.inf, 0, rewards), solution.gain
        next_gain = gained + ahead(values)
        if (_improve(policy, next_gain, tie) == policy).all():  # so improve the bias instead
            keeps_gain = next_gain >= (next_gain.max(1) - tie)[:, None]
            gained = np.where(keeps_gain, rewards - solution.gain[:, None], -np.inf)
            values, size = solution.bias, paid + abs(solution.bias)
            tie = _tie(size + chain.gain(size))
        improved = _improve(policy, gained + ahead(values), tie)
        if hash(improved.tobytes()) in seen:  # unchanged, or circling among ties by rounding
            return solution
        further = _spread(policy, values, gained, 1.0, ahead, tie)
        policy = improved if hash(further.tobytes()) in seen else further


def relative_value_iteration(
    mdp: MDP, *, tau: float = 0.5, tolerance: float = 1e-10, max_sweeps: int = 100_000
) -> BoundedSolution:
    """Repeat D = max_a (r + Pv) − v; v += τD until D is constant: min D ≤ gain ≤ max D.

    Any τ < 1 removes periodicity. The optimal gain must be the same in every state. The bias
    is relative to that of state 0.
    """
    mdp = mdp.continuing
    tau = checks.number("tau", tau, 0, 1)
    tolerance = checks.number("tolerance", tolerance, 0)
    rewards, ahead = _rewards(mdp), lookahead(mdp)
    values = np.zeros(mdp.n_states)
    for _ in range(checks.integer("max_sweeps", max_sweeps, 1)):
        q = backup(rewards, 1.0, ahead(values))
        best = q.max(1)
        change, scale = best - values, abs(best).max()
        low, high = float(change.min()), float(change.max())
        if high - low <= max(tolerance * min(scale, 1), ROUNDING * scale):
            gain = np.full(mdp.n_states, (low + high) / 2)
            return BoundedSolution(gain, values, q - gain[0], q.argmax(1), (low, high))
        values += tau * (change - change[0])
    raise RuntimeError(
        f"relative value iteration did not converge in {max_sweeps} sweeps; the gain is in "
        f"[{low:.9g}, {high:.9g}]. It needs one optimal gain for all states, and tau < 1 on a "
        "periodic task; solve_average_reward needs neither"
    )


def _iterate_policies(mdp: MDP, gamma: float, policy: Ints) -> Solution:
    rewards, ahead = _rewards(mdp), lookahead(mdp)
    seen = set()
    while True:
        seen.add(hash(policy.tobytes()))
        probabilities = as_probabilities("policy", policy, mdp.allowed)
        # Improving a proper policy gives an improper one only if some loop pays.
        if gamma == 1 and (stuck := route_to_end(mdp, probabilities > 0) < 0).any():
            raise ValueError(
                f"at gamma=1 the value of state {stuck.argmax()} is infinite: a policy that is not "
                "proper collects reward for ever; use gamma < 1, or solve_average_reward"
            )
        total, r = _discounted_chain(mdp, probabilities, gamma)
        values = total(r)
        q = backup(rewards, gamma, ahead(values))
        tie = _tie(total(abs(r)) if r.min() < 0 < r.max() else values)
        improved = _improve(policy, q, tie)
        if hash(improved.tobytes()) in seen:  # unchanged, or circling among ties by rounding
            return Solution(values, q, policy)
        further = _spread(policy, values, rewards, gamma, ahead, tie)
        policy = improved if hash(further.tobytes()) in seen else further


def _spread(
    policy: Ints,
    values: Floats,
    rewards: Floats,
    gamma: float,
    ahead: Callable[[Floats], Floats],
    tie: Floats,
) -> Ints:
    """Improve a policy from its values by cheap sweeps, for as long as each changes an action.

    News travels one step a sweep, so without these a corridor costs an evaluation for each state.
    """
    policy = policy.copy()
    for _ in range(len(policy)):
        q = backup(rewards, gamma, ahead(values))
        best, values = q.max(1), _taken(q, policy)
        better = np.flatnonzero(best - values > tie + TIE * abs(best))
        if not better.size:
            break
        policy[better], values[better] = q[better].argmax(1), best[better]
    return policy


def _discounted_chain(
    mdp: MDP, probabilities: Floats, gamma: float
) -> tuple[Callable[[Floats], Floats], Floats]:
    """The function from x to (I − γP)⁻¹x, and r."""
    p, r = induced_chain(mdp, probabilities)
    return linear_solver(sparse.eye_array(mdp.n_states) - gamma * p, mdp.n_states), r


def _evaluate_long_run(mdp: MDP, policy: ArrayLike) -> tuple[AverageSolution, LongRun]:
    p, r = induced_chain(mdp, as_probabilities("policy", policy, mdp.allowed))
    chain = LongRun(p, mdp.n_states)
    gain, bias = chain.gain_and_bias(r)
    q = backup(_rewards(mdp), 1.0, lookahead(mdp)(bias), gain[:, None])
    return AverageSolution(gain, bias, q, np.asarray(policy).copy()), chain


def _tie(sizes: Floats) -> Floats:
    """[S] Each state has its own, or one huge penalty would blur the choices in all the others."""
    return TIE * (abs(sizes) + TIE * abs(sizes).max())


def _improve(policy: Ints, q: Floats, tie: Floats) -> Ints:
    """The greedy policy, keeping each current action that is within `tie` of the best."""
    return np.where(_taken(q, policy) >= q.max(1) - tie, policy, q.argmax(1))


def _taken(table: Floats, policy: Ints) -> Floats:
    return table.ravel("F").take(policy * len(policy) + np.arange(len(policy)))


def _rewards(mdp: MDP) -> Floats:
    """r [S, A], -inf where not allowed, in the memory order of `lookahead`."""
    return np.asfortranarray(np.where(mdp.allowed, mdp.rewards, -np.inf))


def _absorption_as_termination(mdp: MDP) -> MDP:
    """A state that nothing leaves and that pays nothing is worth 0, named terminal or not."""
    steps = mdp.transitions.copy()
    active = (steps["next_state"] != steps["state"]) | (steps["reward"] != 0)
    steps["terminated"] |= ~np.isin(steps["state"], steps["state"][active])
    return replace(mdp, transitions=steps)
