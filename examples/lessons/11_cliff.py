# %% [markdown]
# # 11. Whose habits are you learning about?
#
# There is a way to improve without any gradient: learn each action's value, and pick the best. But
# an agent must also try actions that look worse, or it will never find out. Call such a try a
# **slip**. Should its values allow for slips, or pretend that they will not happen?

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# The table now holds a guess Q(s, a) for every action. The **greedy** action is the one with the
# highest Q, and trying others is **exploration**. An **ε-greedy** agent ("epsilon") picks at random
# among all actions with probability ε, and is greedy otherwise. With **softmax exploration** it
# treats the Q's as logits, at some temperature, and so seldom tries what looks dreadful.
#
# Three learners, **SARSA**, **Expected SARSA** and **Q-learning**, share lesson 2's update. The
# first is named for the s, a, r, s′, a′ that it uses. The three differ only in what the next state
# s′ is worth:
#
#     Q(s, a) ← Q(s, a) + α·(r + γ·next − Q(s, a))
#
#     SARSA            next = Q(s′, a′)              for the action a′ that is really taken there
#     Expected SARSA   next = Σ π(b|s′)·Q(s′, b)     the mean under the policy
#     Q-learning       next = max Q(s′, b)           the best action
#
# The first two learn the values of the policy that acts, slips included: they are **on-policy**.
# Q-learning learns those of the greedy policy while another one acts: it is **off-policy**.
#
# ## By hand: three states
#
# From state 0 the agent steps, unpaid, onto a ledge, state 1. There Q is 1 for walking and −9 for
# jumping, and either leads to the end, state 2. At ε = 0.2, half of its random picks are jumps, so
# it jumps one time in ten. This time it does. Q(0, step) was 0, and α = 0.5:
#
# | Learner | next | New Q(0, step) |
# |---|---|---|
# | SARSA | −9 | −4.5 |
# | Expected SARSA | 0.9 × 1 + 0.1 × (−9) = 0 | 0 |
# | Q-learning | 1 | 0.5 |

# %%
learners = {
    "SARSA": tb.Sarsa(gamma=1.0, alpha=0.5),
    "Expected SARSA": tb.ExpectedSarsa(gamma=1.0, alpha=0.5),
    "Q-learning": tb.QLearning(gamma=1.0, alpha=0.5),
}
table, by_states = [[0, 0], [1, -9], [0, 0]], []
for name, learner in learners.items():
    run = tb.Run((3, 2), learner, initial=table, epsilon=0.2, debug=True)
    run.observe(state=0, action=0, reward=0.0, next_state=1, next_action=1)
    by_states.append(run.q[0, 0])
    print(f"{name}: {run.q[0, 0]:.1f}")

# %% [markdown]
# ## The same on three tokens
#
# A **Q-head** is a value head with a guess for every token of the vocabulary. Let there be a choice
# of two at each position. The model writes "very", then slips and writes "bad" for "good", and then
# ".". `lc.q_returns` gives each token's target. The 0 after the rule is λ, and there the rule
# `"watkins"`, after the inventor, is Q-learning.

# %%
q = torch.tensor([[[0.0, 0.0], [1.0, -9.0], [-9.0, -9.0]]])  # [row, position, token]
actions, rewards = torch.tensor([[0, 1, 0]]), torch.tensor([[0.0, 0.0, -9.0]])
mask, policy = torch.ones(1, 3, dtype=torch.bool), torch.tensor([0.9, 0.1]).repeat(1, 3, 1)
by_tokens = []
for rule in ("sarsa", "expected_sarsa", "watkins"):
    targets = lc.q_returns(rewards, q, actions, mask, rule, 0, target_probs=policy, truncated=False)
    by_tokens.append(float(targets[0, 0]))
    print(f"{rule}: the target for 'very' is {by_tokens[-1]:z.1f}")

# %% [markdown]
# ## Experiment: the cliff
#
# Each step costs 1. Stepping on a C costs 100, and sends the agent back to S. The shortest path, of
# 13 steps, runs along the edge. Each learner gets 50 runs of 500 episodes at ε = 0.1, and
# Q-learning gets 50 more with softmax exploration. `tb.sweep`, no relation of lesson 2's sweep,
# makes one run for each seed.

# %%
cliff = tb.envs.cliff()
#   ............
#   ............
#   ............
#   SCCCCCCCCCCG
options = {"episodes": 500, "seeds": range(50 * SEED, 50 * SEED + 50)}
runs = {name: tb.sweep(cliff, learners[name], epsilon=0.1, **options) for name in learners}
runs["Q-learning, softmax"] = tb.sweep(cliff, learners["Q-learning"], temperature=1.0, **options)
returns = {name: np.mean([run.returns for run in runs[name]], 0) for name in runs}
for name in runs:
    print(f"{name}: {returns[name][400:].mean():.0f} an episode, over the last 100")

# %% [markdown]
# A learned table is a poor witness to what a learner is aiming at, because rarely tried entries are
# far from settled. So we solve for both aims: the optimal Q, and the Q of the best ε-greedy policy.
# S is state 36. A Q takes its own action as given, so an episode, whose first step may slip too,
# earns a little less.

# %%
optimal = slipping = tb.value_iteration(cliff, gamma=1.0).q
for _ in range(20):  # act ε-greedily on the table, find that policy's true Q, and repeat
    slipping = tb.evaluate_policy(cliff, tb.epsilon_greedy(slipping, 0.1), gamma=1.0).q
print(
    f"the best first step is worth {optimal[36].max():.1f}, or {slipping[36].max():.1f} with slips"
)
print(f"slips lower an entry by up to {(optimal - slipping).max():.1f}")

# %% [markdown]
# Can SARSA find the optimal policy, if the slips fade? Theory says that it will in the end, if α
# shrinks suitably and exploration is **GLIE**: greedy in the limit, with infinite exploration. That
# is, ε goes to 0, but slowly enough that every action is tried for ever.
#
# Let us see what "in the end" is worth. The agent can leave at once for 0.5, or step onto a ledge
# where walking pays 1 and jumping −15. The ledge is optimal. But the agent jumps with probability
# ε/2 and loses 16 by it, so with slips the ledge is worth 1 − 8ε, which beats leaving only when ε <
# 1/16. `tb.decay(power=p)` is a number that shrinks as 1/nᵖ, and `run.policy` is each state's
# greedy action.

# %%
ledge = tb.MDP.from_transitions(
    state=[0, 0, 1, 1],
    action=[0, 1, 0, 1],
    next_state=[2, 1, 2, 2],
    probability=1.0,
    reward=[0.5, 0, 1, -15],
    start=0,
    terminal=[2],
)
schedules = {
    "ε = 0": 0.0,
    "ε = 0.2": 0.2,
    "ε = 0.02": 0.02,
    "GLIE, 1/√episodes": tb.decay(power=0.5, per="episode"),
    "GLIE, 100/(100 + visits)": tb.glie(),  # each state counts its own visits
}
sarsa = tb.Sarsa(gamma=1.0, alpha=tb.decay(power=0.7))  # α shrinks with each update
found, visits = {}, {}
for name, epsilon in schedules.items():
    tries = tb.sweep(ledge, sarsa, steps=40_000, epsilon=epsilon, seeds=options["seeds"])
    found[name] = np.mean([run.policy[:2].tolist() == [1, 0] for run in tries])
    visits[name] = np.median([run.visits[1].sum() for run in tries])
    print(f"{name:25} {found[name]:4.0%} of runs end optimal;", end=" ")
    print(f"visits to the ledge in a typical run: {visits[name]:.0f}")

# %% tags=["figure"]
# The two exact tables' greedy actions and highest Q's, and each learner's return as it explores
figure, panels = plt.subplot_mosaic(
    "ac;bc", figsize=(12, 5.4), width_ratios=[3, 2], layout="constrained"
)
for key, exact, title in [("a", optimal, "Q-learning's aim"), ("b", slipping, "SARSA's aim")]:
    tb.plot_values(cliff, exact.max(1).round(1), ax=panels[key])
    tb.plot_policy(cliff, exact.argmax(1), ax=panels[key]).set_title(title)
for name, curve in returns.items():
    panels["c"].plot(np.arange(5, 500, 10), curve.reshape(-1, 10).mean(1), label=name)
panels["c"].set(title="Return while exploring", xlabel="episodes", ylim=(-120, 0))
panels["c"].legend(frameon=False, loc="lower right")
figure.savefig("cliff.png")

# %% [markdown]
# ## What it shows
#
# - Q-learning aims at the shortest path and, under ε-greedy, earns least: it walks the edge as if
#   it never slipped. A language model that is sampled at a temperature slips too.
# - The two aims are different tables. Allowing for slips lowers an entry by up to 7.7.
# - How you explore matters as much. With softmax exploration the same Q-learning shuns a step once
#   it has proved dreadful, and earns about as much as the other two.
# - With ε = 0, most runs stay with whatever paid first. With ε = 0.2, SARSA is right to shun the
#   ledge.
# - GLIE promises nothing about 40,000 steps. One GLIE schedule succeeds and the other fails: it
#   keeps ε high in a state that is seldom visited, so the ledge stays dangerous, so it is seldom
#   visited. A small fixed ε, which is not GLIE, does well.
#
# ## The misconception
#
# *"The learner that finds the optimal policy earns the most."* Only once it stops exploring. If you
# will go on sampling, you want the values of the policy that samples.
#
# ## Exercises


# %% tags=["exercise"]
def epsilon_greedy(q: list[float], epsilon: float) -> list[float]:
    """Each action's probability. You may assume that one action has the highest Q."""
    return ...


check(epsilon_greedy)


# %% tags=["exercise"]
def expected_sarsa_target(reward: float, gamma: float, q: list, policy: list) -> float:
    """The target, given the next state's Q's and the policy there."""
    return ...


check(expected_sarsa_target)
