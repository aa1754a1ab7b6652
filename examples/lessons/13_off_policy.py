# %% [markdown]
# # 13. Can we learn from someone else's tokens?
#
# Completions often come from another policy than the one that we are training: last hour's model,
# or one that was kept from writing rare tokens. When can we correct for that, and when does it go
# wrong?

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import ON, walker

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# The policy that acts is the **behaviour policy** μ ("mu"), and we want the values of π. If π is
# twice as likely as μ to produce an episode, **importance sampling** counts that episode twice. The
# weight is the product of lesson 5's ratios, one for each step:
#
#     x[t]    = π(a[t]|s[t]) / μ(a[t]|s[t])
#     V(s[0]) = the mean, over μ's episodes, of (x[0]·x[1]·…)·G[0]
#
# This needs **coverage**: μ must sometimes do whatever π might. **Top-k** sampling, which draws
# only from the k likeliest tokens, breaks it. And a product of many ratios scatters wildly, so
# **V-trace**, GAE's off-policy form, caps each one and accepts some bias.
#
# A second danger needs no noise at all. A value head is no table. It has **shared parameters**, so
# updating one state moves others. Shared parameters, bootstrapping and off-policy data together are
# the **deadly triad**, under which the guesses can grow without limit.
#
# ## By hand: three states
#
# We want our walker's value, 0.2, but can only watch a more timid one:
#
# | Room | π(on) | μ(on) | x |
# |---|---|---|---|
# | 0 | 0.5 | 0.25 | 2 |
# | 1 | 0.5 | 0.5 | 1 |
# | 2 | 0.8 | 0.4 | 2 |
#
# It gets through with probability 0.25 × 0.5 × 0.4 = 0.05. Such an episode counts 2 × 1 × 2 = 4
# times, and all others have a return of 0. The mean is 0.05 × 4 = 0.2, as it should be. From room 1
# the weight is 1 × 2, and from room 2 it is 2. Below, `weighted=False` asks for this plain mean,
# and not one that divides by the sum of the weights.

# %%
timid = np.array([[0.25, 0.75], [0.5, 0.5], [0.4, 0.6], [0.5, 0.5]])
learner = tb.OffPolicyMonteCarlo(gamma=1.0, target=walker, weighted=False)  # `target` is π
run = tb.Run((4, 2), learner, policy=timid, debug=True)
for room, reward in enumerate([0, 0, 1]):
    run.observe(room, ON, reward, room + 1, terminated=room == 2)
by_states = run.v[:3]
print("the weighted return from each room:", by_states)

# %% [markdown]
# ## The same on three tokens
#
# `lc.vtrace` takes the logarithm of each ratio. With no cap, and a critic of zero, it is plain
# importance sampling. With its usual cap of 1 the episode counts only once, so the mean would be
# 0.05, not 0.2. That is the cap's bias.

# %%
log_ratios = torch.tensor([[0.5 / 0.25, 0.5 / 0.5, 0.8 / 0.4]]).log()
rewards, mask = torch.tensor([[0.0, 0.0, 1.0]]), torch.ones(1, 3, dtype=torch.bool)
by_tokens = {}
for cap in (1e9, 1.0):
    estimate = lc.vtrace(rewards, 0 * rewards, mask, log_ratios, max_ratio=cap, truncated=False)
    by_tokens[cap] = estimate.returns[0]
    print(f"cap {cap:g}:", by_tokens[cap])

# %% [markdown]
# ## Experiment: a missing token, and a runaway critic
#
# One token is the whole answer, and the least likely of three pays the most. We estimate π's value
# from three behaviour policies.

# %%
pi, pay = np.array([0.5, 0.3, 0.2]), np.array([0.0, 0.2, 1.0])
behaviours = {"π itself": pi, "rarely the third": [0.62, 0.37, 0.01], "top-2": [0.625, 0.375, 0]}
random, weighted = np.random.default_rng(SEED), {}
for name, mu in behaviours.items():
    tokens = random.choice(3, size=100_000, p=mu)
    weighted[name] = pi[tokens] / np.take(mu, tokens) * pay[tokens]
    print(f"{name:17} {weighted[name].mean():.2f}, standard deviation {weighted[name].std():.2f}")
print(f"the truth is {pi @ pay:.2f}")

# %% [markdown]
# Now the triad, in **Baird's counterexample**. There are seven states and no rewards, so every true
# value is 0. π always moves to the last state, but the behaviour visits all seven equally. Each V
# is a sum of two out of eight parameters, one of them doubled, so setting all to 0 would get every
# value right. An update moves each parameter by the error, times its weight in that sum. We apply
# TD's mean update at γ = 0.99, so luck plays no part. Then we take away one member of the triad at
# a time.

# %%
shared = np.zeros((7, 8))  # V = shared @ parameters
shared[:6, :6], shared[:6, 7], shared[6, 6:] = 2 * np.eye(6), 1, (1, 2)
start = np.array([1, 1, 1, 1, 1, 1, 10, 1.0])
everywhere, last_only = np.full(7, 1 / 7), np.eye(7)[6]


def train(mixtures: np.ndarray, parameters: np.ndarray, visits: np.ndarray, bootstrap=True):
    """The largest |V| before each of 1,000 updates."""
    largest = []
    for _ in range(1000):
        v = mixtures @ parameters
        largest.append(abs(v).max())
        target = 0.99 * v[6] if bootstrap else 0.0  # the return is always 0
        parameters = parameters + 0.01 * (visits * (target - v)) @ mixtures
    return np.array(largest)


largest = {
    "all three": train(shared, start, everywhere),
    "on-policy visits": train(shared, start, last_only),
    "a table": train(np.eye(7), shared @ start, everywhere),
    "Monte Carlo targets": train(shared, start, everywhere, bootstrap=False),
}
for name, sizes in largest.items():
    print(f"{name:20} the largest guess goes from {sizes[0]:.0f} to {sizes[-1]:.1f}")

# %% tags=["figure"]
# Importance sampling under three behaviour policies, and Baird's counterexample
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
counts = np.geomspace(30, 100_000, 300).astype(int)
for name, samples in weighted.items():
    left.semilogx(counts, samples.cumsum()[counts - 1] / counts, label=name)
left.axhline(pi @ pay, color="k", ls=":", label="truth")
left.set(title="The estimate of π's value", xlabel="samples", ylim=(0, 0.7))
left.legend(frameon=False, loc="upper right")
for (name, sizes), style in zip(largest.items(), ["C3", "C0", "C1--", "C2"], strict=True):
    right.semilogy(sizes, style, label=name)
right.set(title="The largest guess; the truth is 0", xlabel="updates", ylim=(0.02, 1000))
right.legend(frameon=False, loc="lower left")
figure.savefig("off_policy.png")

# %% [markdown]
# ## What it shows
#
# - A behaviour that draws the best token once in a hundred still finds the truth, with five times
#   the standard deviation.
# - Top-2 never draws it, and settles on 0.06 with the *least* scatter of the three. The missing
#   token is not in the batch, so no weight can bring it back.
# - With the whole triad, the guesses grow at every update. Without any one member, they shrink, if
#   slowly. A value head that is trained with λ < 1, and so bootstraps, on old completions has all
#   three. It need not blow up, but nothing says that it cannot.
#
# ## The misconception
#
# *"Ratios correct for any way of sampling."* They reweight what was sampled. If you sample with
# top-k, you can learn only about policies that keep to those k tokens.
#
# ## Exercises


# %% tags=["exercise"]
def episode_weight(pi: list[float], mu: list[float]) -> float:
    """How many times an episode counts, given each of its actions' probability under π and μ."""
    return ...


check(episode_weight)


# %% tags=["exercise"]
def covers(pi: list[float], mu: list[float]) -> bool:
    """Whether μ covers π in one state, given both probabilities of every action there."""
    return ...


check(covers)
