# %% [markdown]
# # 2. Wait for the outcome, or trust a guess?
#
# Lesson 1 computed values from a full description of the task. An agent usually has none: it has
# only episodes. How can it learn values from those?

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import ON, corridor  # tasks.py keeps what lesson 1 built

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# Keep a table with a guess at each state's value. Anything that guesses values is a **critic**, and
# from now on V means its guess, unless we say "true". After a visit to s, move V(s) part of the way
# to a **target**, a number that we trust a little more. The share of the way is the **step size** α
# ("alpha"), and **←** means "becomes":
#
#     V(s) ← V(s) + α·(target − V(s))
#
# Methods differ in their target. **Monte Carlo** waits for the episode's end and uses the return.
# **Temporal-difference** learning, or **TD**, waits one step and lets the critic guess the rest.
# Leaning on your own guess is **bootstrapping**. The **n-step** target lies between them.
#
#     Monte Carlo   G[t]
#     TD            r[t] + γ·V(s[t+1])
#     n-step        r[t] + γ·r[t+1] + … + γⁿ⁻¹·r[t+n−1] + γⁿ·V(s[t+n])
#
# TD's target less the present guess is the **TD error** δ ("delta"). It is lesson 1's advantage,
# with guesses in place of true values, and the one s′ that came in place of the average:
#
#     δ[t] = r[t] + γ·V(s[t+1]) − V(s[t])
#
# A target can be wrong in two ways. Its **bias** is how far its mean lies from the truth. Its
# **variance** is how much it scatters: its mean squared distance from its own mean. The square root
# of the variance is the **standard deviation**. Averaging many targets cures scatter, but not bias.
#
# ## By hand: three states
#
# The critic guesses 0.1, 0.5 and 0.6 for the corridor's rooms. The walker goes on three times and
# is paid 1. With α = 0.5:
#
# | Room | V | Monte Carlo's target | New V | TD's target | δ | New V |
# |---|---|---|---|---|---|---|
# | 0 | 0.1 | 1 | 0.55 | 0 + 0.5 | 0.4 | 0.3 |
# | 1 | 0.5 | 1 | 0.75 | 0 + 0.6 | 0.1 | 0.55 |
# | 2 | 0.6 | 1 | 0.8 | 1 + 0 | 0.4 | 0.8 |
#
# A `tb.Run` holds a table, here for 4 states and the 1 action that we use, and learns from the
# steps that we `observe`. `tb.TD0` is TD. With `record=True` it keeps each update for us to read.
# `step` says when it was made, so Monte Carlo's all come at the end, and `error` is the target less
# the guess.

# %%
by_states = {}
for name, method in [("Monte Carlo", tb.MonteCarlo), ("TD", tb.TD0)]:
    run = tb.Run((4, 1), method(gamma=1.0, alpha=0.5), initial=[0.1, 0.5, 0.6, 0], record=True)
    for room in range(3):
        next_state, reward, ended = corridor.step(room, ON)
        run.observe(room, ON, reward, next_state, terminated=ended)
    by_states[name] = run.v[:3]
    print(name, run.updates, sep="\n")

# %% [markdown]
# ## The same on three tokens
#
# The guesses are now for the prefixes before "very", "good" and ".". `lmcredit` gives the targets
# for all tokens at once, and they are the table's.

# %%
mask = torch.ones(1, 3, dtype=torch.bool)
rewards, values = torch.tensor([[0.0, 0.0, 1.0]]), torch.tensor([[0.1, 0.5, 0.6]])
targets = {
    "Monte Carlo": lc.mc_returns(rewards, mask, truncated=False),
    "TD": lc.n_step_returns(rewards, values, mask, n=1, truncated=False),
}
by_tokens = {name: values + 0.5 * (target - values) for name, target in targets.items()}
for name in targets:
    print(f"{name}: targets {targets[name]}, new V {by_tokens[name]}")

# %% [markdown]
# ## Experiment: noisy against biased
#
# A walk starts in the middle of states 1 to 5, and moves left or right at random. It pays 1 if it
# leaves on the right and 0 on the left, so the start is truly worth 1/2. We let 200 TD critics
# learn it from all 0s, and 200 from all 1s. `run.learn` plays the episodes, and after every ten we
# look at the start's two targets. Monte Carlo's is the return. TD's is the guess for whichever
# neighbour comes next.

# %%
walk, neighbours, checkpoints = tb.envs.random_walk(5), [2, 4], range(0, 151, 10)
seen = {}  # for each kind of target, an array [checkpoint, sample]
for initial in (0, 1):
    learner = tb.TD0(gamma=1.0, alpha=0.1)
    runs = [tb.Run(walk, learner, initial=initial, seed=200 * SEED + i) for i in range(200)]
    guesses = [
        [run.learn(episodes=n - run.episodes).v[neighbours] for run in runs] for n in checkpoints
    ]
    seen[f"TD from {initial}"] = np.reshape(guesses, (len(checkpoints), -1))
seen["Monte Carlo"] = np.array([run.learn(episodes=1).returns[checkpoints] for run in runs]).T
for name, samples in seen.items():
    first, last = samples[0], samples[-1]
    print(f"{name}: mean {first.mean():.2f} at first;", end=" ")
    print(f"after 150 episodes, mean {last.mean():.2f} and variance {last.var():.2f}")

# %% [markdown]
# Text adds a second difficulty: the reward is far away. One completion of 32 tokens scores 1. Start
# every guess at 0, and replace them all by their targets, again and again. Each such pass is a
# **sweep**. How many sweeps go by before the first prefix hears of the reward?

# %%
mask = torch.ones(1, 32, dtype=torch.bool)
rewards, sweeps = lc.place_scores(torch.ones(1), mask), {}
for n in (1, 4, 32):
    values, sweeps[n] = torch.zeros(1, 32), 0
    while values[0, 0] == 0:
        values = lc.n_step_returns(rewards, values, mask, n=n, truncated=False)
        sweeps[n] += 1
    print(f"n = {n}: heard in sweep {sweeps[n]}")

# %% tags=["figure"]
# The mean and the scatter of each target, as the critics learn
figure, axes = plt.subplots(figsize=(6.5, 3.4), layout="constrained")
for (name, samples), colour in zip(seen.items(), ["C0", "C1", "0.5"], strict=True):
    mean, spread = samples.mean(1), samples.std(1)
    axes.plot(checkpoints, mean, color=colour, label=name)
    axes.fill_between(checkpoints, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0)
axes.axhline(0.5, color="k", ls=":", label="truth")
axes.set(title="The start's target ± one standard deviation", xlabel="episodes", ylim=(-0.1, 1.25))
axes.legend(frameon=False, ncols=4, loc="upper center")
figure.savefig("monte_carlo_and_td.png")

# %% [markdown]
# ## What it shows
#
# - Monte Carlo's target has no bias from the first episode on. It is a coin flip between 0 and 1,
#   though, so its variance stays at 0.25 for ever, and even a mean of 200 wobbles about 0.5.
# - TD's target has under a quarter of that variance. But it starts as whatever the table starts as,
#   and its bias fades only as the table learns.
# - News travels n tokens a sweep. With completions of hundreds of tokens, one-step TD is slow to
#   hear anything. The next lesson blends every n.
#
# ## The misconception
#
# *"A steady target is an accurate one."* In the first episode TD's target has no variance at all,
# and it is as wrong as it can be. Smooth numbers tell you that a critic agrees with itself.
#
# ## Exercises


# %% tags=["exercise"]
def td_update(value: float, reward: float, next_value: float, gamma: float, alpha: float) -> float:
    """The new V(s), after one step of TD."""
    return ...


check(td_update)


# %% tags=["exercise"]
def n_step_target(rewards: list[float], values: list[float], n: int) -> float:
    """The n-step target of s[0], at γ = 1. values[t] is V(s[t]), and n may outlast the episode."""
    return ...


check(n_step_target)
