"""Refusing, before the first step, a run that could only give a wrong table or never end.

SciPy is slow to import and most runs need none of it, so the graph searches load on first use.
"""

from typing import Any

import numpy as np

from .. import checks
from ..checks import Bools
from ..learners.agent import Agent, Policy
from ..learners.learner import Learner
from ..mdp.process import MDP


def check_can_act(learner: Learner, agent: Agent, mdp: MDP | None) -> None:
    """Refuse a behaviour policy from which the learner would get a wrong table, or none."""
    behaviour, target = agent.behaviour.table, agent.target.table
    if learner.predicts and not len(behaviour):
        raise ValueError("a learner of state values needs policy=, the policy that acts")
    if learner.predicts and learner.uses_ratio():
        uncovered = (target > 0) & (behaviour == 0)
        if uncovered.any() and mdp is not None:
            uncovered &= _visited(agent, mdp)[:, None]
        if uncovered.any():
            raise ValueError(
                f"no coverage: {checks.first('target', uncovered)} is an action that the behaviour "
                "policy never takes, so importance sampling cannot evaluate the target"
            )
    if mdp is not None and getattr(learner, "gamma", None) == 1 and not learner.continuing:
        _check_values_exist(learner, agent, mdp)


def check_episodes_end(agent: Agent, mdp: MDP) -> None:
    from ..mdp.chains import route_to_end

    stuck = _visited(agent, mdp) & (route_to_end(mdp, _usable(agent.behaviour, agent, mdp)) < 0)
    if stuck.any():
        raise ValueError(
            f"no episode ends from state {stuck.argmax()}, and both Monte Carlo and episodes= wait "
            "for that; set time_limit"
        )


def _check_values_exist(learner: Learner, agent: Agent, mdp: MDP) -> None:
    from ..mdp.chains import has_paying_loop, route_to_end
    from ..mdp.solvers import policy_iteration

    follows_behaviour = learner.predicts or learner.takes_next_action
    optimises = (agent.on_policy and not follows_behaviour) or not agent.target.is_fixed()
    usable = _usable(agent.target, agent, mdp)
    visited = _visited(agent, mdp)
    if (stuck := visited & (route_to_end(mdp, usable) < 0)).any():
        raise ValueError(
            f"gamma=1 needs a proper policy, but nothing terminates from state {stuck.argmax()}; "
            "mark terminal states, or use gamma < 1 or an average-reward learner"
        )
    if optimises and has_paying_loop(mdp):  # it may still cost more than it pays; the solver knows
        columns: Any = mdp.transitions
        names = "state", "action", "next_state", "probability", "reward", "terminated"
        seen = MDP.from_transitions(
            *(columns[name] for name in names),
            shape=(mdp.n_states, mdp.n_actions),
            terminal=~visited,
            allowed=usable,
        )
        policy_iteration(seen, 1.0)


def _usable(policy: Policy, agent: Agent, mdp: MDP) -> Bools:
    return policy.table > 0 if policy.is_fixed() else mdp.allowed & (agent.q > -np.inf)


def _visited(agent: Agent, mdp: MDP) -> Bools:
    from ..mdp.chains import reachable

    return reachable(mdp, _usable(agent.behaviour, agent, mdp))
