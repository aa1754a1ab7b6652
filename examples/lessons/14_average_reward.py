# %% [markdown]
# # 14. What if the text never ends?
#
# An assistant that runs for ever has no final score, and the sum of its rewards is infinite. A
# discount makes the sum finite. But does it still ask for what we want?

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
# In a task without end, the natural aim is the most reward per step in the long run: the **gain** ρ
# ("rho"). Subtract it from every reward, and what is left says how far ahead of the usual pace an
# action puts us. Q now measures that lead, and there is no γ.
#
# **R-learning** is Q-learning on those rewards. It also learns ρ, from its greedy steps, with a
# second step size β ("beta"). With h(s) short for max Q(s, b), it uses two errors, which agree if
# the action was greedy:
#
#     δ = r − ρ + h(s′) − Q(s, a)        Q(s, a) ← Q(s, a) + α·δ
#     e = r − ρ + h(s′) − h(s)           ρ ← ρ + β·e        after a greedy action only
#
# Like TD, it moves news one step at a time, and lesson 3's cure applies. The target becomes a
# λ-return, which stops at the first later action that is not greedy, since what follows says
# nothing of the greedy policy:
#
#     target[t] − Q(s[t], a[t]) = δ[t] + λ·e[t+1] + λ²·e[t+2] + …
#
# **R(λ)** shares out each e by traces, as TD(λ) did. **TTD(λ)**, for truncated temporal
# differences, cuts the sum short: it keeps the last n steps and adds up only n terms. [Average
# reward](../../docs/average-reward.md) gives each step of both, and their source.
#
# ## By hand: three states
#
# Three rooms form a ring, with one action each, and the step from room 2 back to room 0 pays 3. So
# ρ = 1, which we hold fixed. Every Q starts at 0, and so every h. The errors of one lap are then r
# − ρ: −1, −1 and 2. With λ = 0.5, room 0's target is:
#
# | Learner | Target |
# |---|---|
# | R-learning | −1 |
# | TTD(0.5), n = 2 | −1 + 0.5 × (−1) = −1.5 |
# | R(0.5), after the lap | −1 + 0.5 × (−1) + 0.25 × 2 = −1 |
#
# Room 1 gets −1 from R-learning, and −1 + 0.5 × 2 = 0 from the other two. We stop watching after
# the lap, so room 2 gets 2 from all three. `frozen=True` adds up the updates without applying them,
# so that the errors stay as we computed them.

# %%
fixed = {"alpha": 1.0, "beta": 0.0, "initial_gain": 1.0}
learners = {
    "R-learning": tb.RLearning(**fixed),
    "TTD(λ)": tb.TTDLambda(lam=0.5, n=2, **fixed),
    "R(λ)": tb.RLambda(lam=0.5, **fixed),
}
by_states = {}
for name, learner in learners.items():
    run = tb.Run((3, 1), learner, frozen=True, debug=True)
    for room, reward in enumerate([0, 0, 3]):
        run.observe(room, 0, reward, (room + 1) % 3, truncated=room == 2)  # we stop watching
    by_states[name] = run.changes[:, 0]
    print(f"{name:11}", by_states[name])

# %% [markdown]
# ## The same on three tokens
#
# A model writes "very good." for ever, and each full stop pays 3. We see it through a **window** of
# three tokens. A window always ends in a truncation, and its bootstrap value is h of the next
# state. All three learners are one call:

# %%
q, actions = torch.zeros(1, 3, 1), torch.zeros(1, 3, dtype=torch.int64)
rewards, mask = torch.tensor([[0.0, 0.0, 3.0]]), torch.ones(1, 3, dtype=torch.bool)
settings = {"R-learning": {"lam": 0.0}, "TTD(λ)": {"lam": 0.5, "n": 2}, "R(λ)": {"lam": 0.5}}
by_tokens, ending = {}, {"truncated": True, "bootstrap": 0.0}
for name, setting in settings.items():
    by_tokens[name] = lc.q_returns(
        rewards, q, actions, mask, "watkins", gain=1, **ending, **setting
    )
    print(f"{name:11}", by_tokens[name])

# %% [markdown]
# ## Experiment: short sentences or long ones
#
# At state 0 a writer picks one of two loops. A short sentence takes 5 tokens and pays 5, and a long
# one takes 10 and pays 20, each at its last token. Their gains are 1 and 2. First
# `tb.policy_iteration` finds the optimal policy for each γ, and `tb.policy_gain` its gain. Then we
# let tables learn the task.

# %%
loops = tb.envs.two_cycles()
gammas = np.linspace(0.5, 0.99, 50)
gains = np.array([tb.policy_gain(loops, tb.policy_iteration(loops, g).policy) for g in gammas])
print(f"of γ = 0.50, 0.51, …, the first to pick the long sentence is {gammas[gains > 1.5][0]:.2f}")

learners = {
    "Q-learning, γ = 0.7": tb.QLearning(gamma=0.7),
    "R-learning": tb.RLearning(),
    "TTD(λ)": tb.TTDLambda(lam=0.9, n=8),
    "R(λ)": tb.RLambda(lam=0.9),
}
seeds, in_tables = range(20 * SEED, 20 * SEED + 20), {}
for name, learner in learners.items():
    runs = tb.sweep(loops, learner, steps=50_000, epsilon=0.1, seeds=seeds)
    in_tables[name] = np.mean([tb.policy_gain(loops, run.policy) for run in runs])
    print(f"{name:20} its greedy policy earns {in_tables[name]:.1f} a token")

# %% [markdown]
# Now as a trainer would do it. Sixteen streams of text are cut into windows of 20 tokens. For each
# batch of windows, `lc.q_returns` gives the targets and `lc.update_gain` the next ρ. The Q-head is
# a table, and starts out favouring the short sentence. In mid-sentence only one token is possible,
# so we keep the other's Q out of reach.

# %%
following = torch.zeros(loops.allowed.shape, dtype=torch.int64)  # each state and token's s′
following[torch.tensor(loops.allowed)] = torch.tensor(loops.transitions["next_state"].copy())
pay, mask = torch.tensor(loops.rewards), torch.ones(16, 20, dtype=torch.bool)


def train(gamma: float = 1.0, beta: float = 0.2, **setting) -> tuple[np.ndarray, float]:
    """Q(long) − Q(short) after each batch, and the last ρ."""
    random, here = np.random.default_rng(SEED), torch.zeros(16, dtype=torch.int64)
    table = torch.tensor(np.where(loops.allowed, 0.0, -1e9))
    table[0, 0], gain, leads = 1.0, 0.0, []
    for _ in range(80):
        states, tokens = torch.zeros(2, 16, 20, dtype=torch.int64)
        slips = torch.tensor(random.random((16, 20)) < 0.1)  # take the other sentence
        for t in range(20):  # write the windows; ^ swaps tokens 0 and 1 on a slip in state 0
            states[:, t], tokens[:, t] = here, table[here].argmax(1) ^ (slips[:, t] & (here == 0))
            here = following[here, tokens[:, t]]

        # Find the targets, and learn ρ from the greedy steps. amax is a maximum, so it gives h.
        batch = pay[states, tokens], table[states], tokens, mask, "watkins"
        ending = {"truncated": True, "bootstrap": table[here].amax(1), "gamma": gamma, "gain": gain}
        targets = lc.q_returns(*batch, **setting, **ending)
        h = table[states].amax(2)
        errors = lc.q_returns(*batch, lam=0.0, **ending) - h  # e
        gain = float(lc.update_gain(gain, errors, table[states, tokens] == h, beta))

        # Find the mean of each Q's targets (scatter_reduce), and move halfway to it (lerp).
        entries = (2 * states + tokens).ravel()
        means = table.ravel().scatter_reduce(
            0, entries, targets.ravel(), "mean", include_self=False
        )
        table = table.lerp(means.view_as(table), 0.5)
        leads.append(float(table[0, 1] - table[0, 0]))
    return np.array(leads), gain


on_tokens = {
    "Q-learning, γ = 0.7": train(gamma=0.7, beta=0.0, lam=0.0),  # ρ stays at 0
    "R-learning": train(lam=0.0),
    "TTD(λ)": train(lam=0.9, n=8),
    "R(λ)": train(lam=0.9),
}
wrong = {name: int((leads <= 0).sum()) for name, (leads, _) in on_tokens.items()}
for name, (_, gain) in on_tokens.items():
    print(f"{name:20} spends {wrong[name]} of 80 batches preferring the short one; ρ = {gain:.1f}")

# %% tags=["figure"]
# The gain of each discount's optimal policy, and which sentence each learner prefers on tokens
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
left.plot(gammas, gains, drawstyle="steps-post")
left.set(title="Gain of the discounted optimum", xlabel="γ", ylim=(0, 2.3))
for name, (leads, _) in on_tokens.items():
    right.plot(leads, label=name)
right.axhline(0, color="k", ls=":")
right.set(title="Q(long) − Q(short), on tokens", xlabel="batches")
right.legend(frameon=False, loc="lower right", ncols=2)
figure.savefig("average_reward.png")

# %% [markdown]
# ## What it shows
#
# - Every γ up to 0.80 prefers the sentence that earns half as much, and Q-learning at 0.7 duly
#   learns to write it. A γ nearer to 1 works, but how near depends on the task: the first exercise
#   can show that loops 100 times as long take about 0.998.
# - The three learners of the gain have no γ to choose. They find the long sentence, in a table and
#   on tokens, and ρ settles on 2.
# - On tokens, R(λ) and TTD(λ) get there in fewer batches than R-learning at the same step sizes,
#   because the pay is ten tokens from the choice. [Where the reward comes at
#   once](../../docs/average-reward.md#do-they-learn-faster), they help little.
#
# ## The misconception
#
# *"The discount is a technical detail that keeps sums finite."* It is part of the goal, and it can
# change which policy is best.
#
# ## Exercises


# %% tags=["exercise"]
def loop_value(pay: float, length: int, gamma: float) -> float:
    """The discounted return of repeating for ever a loop that pays on its last step."""
    return ...


check(loop_value)


# %% tags=["exercise"]
def ttd_target(rewards: list[float], h: list[float], gain: float, lam: float) -> float:
    """TTD(λ)'s target for the first of these n greedy steps. h[t] is for the state AFTER step t.

    You need no Q(s, a): it cancels, as δ subtracts it too.
    """
    return ...


check(ttd_target)
