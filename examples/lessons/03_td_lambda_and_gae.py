# %% [markdown]
# # 3. Must we choose how far to look?
#
# Looking one step ahead is biased, and looking to the end is noisy. Can we have some of each? The
# textbook's answer and the one used on language models go by different names. We will see that they
# are the same numbers.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from exercises import check
from tasks import food_tree

import lmcredit as lc
import tabular as tb

SEED = 0

# %% [markdown]
# ## The idea
#
# Average all the n-step targets, giving each a weight **λ** ("lambda") times that of the one
# before. With λ between 0 and 1, the n-step target gets (1 − λ)·λⁿ⁻¹, and the full return gets what
# is left. This average is the **λ-return**. At λ = 0 it is TD's target, and at λ = 1 Monte Carlo's.
#
# Add up n TD errors, discounted, and the V's in between cancel: what is left is the n-step target
# less V(s[t]). The error k steps on is part of every target longer than k steps, and their weights
# add up to λᵏ. So the λ-return less V(s[t]) is a sum of TD errors that fades with distance. That
# sum is the **generalised advantage estimate**, **GAE**. We write any estimate of an advantage as
# **Â**, and any recipe for one is an **estimator**. GAE takes one pass from the end:
#
#     Â[t] = δ[t] + γλ·δ[t+1] + (γλ)²·δ[t+2] + …  =  δ[t] + γλ·Â[t+1]
#     λ-return[t] = V(s[t]) + Â[t]
#
# That pass needs the whole episode. **TD(λ)** learns as it goes, by looking back. Each state keeps
# a **trace** z, a fading memory of its visits, and every new TD error is shared out by the traces:
#
#     z ← γλ·z for every state,  then  z(s[t]) ← z(s[t]) + 1
#     V ← V + α·δ[t]·z for every state
#
# ## By hand: three states
#
# Take lesson 2's walk, whose TD errors were 0.4, 0.1 and 0.4, with λ = 0.5. Each row is one step of
# TD(λ), and shows δ × z for each room:
#
# | Step | δ | Room 0 | Room 1 | Room 2 |
# |---|---|---|---|---|
# | 0 | 0.4 | 0.4 × 1 | | |
# | 1 | 0.1 | 0.1 × 0.5 | 0.1 × 1 | |
# | 2 | 0.4 | 0.4 × 0.25 | 0.4 × 0.5 | 0.4 × 1 |
# | Total | | 0.55 | 0.3 | 0.4 |
#
# With α = 1, each room's V rises by its total, and room 0's becomes 0.65. That is its λ-return: its
# 1-, 2- and 3-step targets are 0.5, 0.6 and 1, with weights of 0.5, 0.25 and 0.25.
#
# `replacing` and `cutoff` below switch off shortcuts that `tabular` takes by default, so that we
# get the rule exactly as written above. `debug=True` runs it as plain Python, which a debugger can
# follow. Otherwise `tabular` first spends a few seconds compiling it for speed.


# %%
def td_lambda(alpha: float, lam: float) -> tb.TDLambda:
    return tb.TDLambda(gamma=1.0, alpha=alpha, lam=lam, replacing=False, cutoff=0)


guesses = np.array([0.1, 0.5, 0.6, 0])
run = tb.Run((4, 1), td_lambda(alpha=1.0, lam=0.5), initial=guesses, debug=True)
for room, reward in enumerate([0, 0, 1]):
    run.observe(room, 0, reward, room + 1, terminated=room == 2)
by_states = (run.v - guesses)[:3]
print("V rose by", by_states)

# %% [markdown]
# ## The same on three tokens
#
# TD(λ) fills that table row by row. GAE adds it up column by column, from the last:
#
#     Â(".")    = 0.4
#     Â("good") = 0.1 + 0.5 × 0.4 = 0.3
#     Â("very") = 0.4 + 0.5 × 0.3 = 0.55

# %%
mask = torch.ones(1, 3, dtype=torch.bool)
rewards, values = torch.tensor([[0.0, 0.0, 1.0]]), torch.tensor([[0.1, 0.5, 0.6]])
by_tokens, lambda_returns = lc.gae(rewards, values, mask, lam=0.5, truncated=False)
print("advantages", by_tokens, "\nλ-returns ", lambda_returns)

# %% [markdown]
# ## Experiment: two learners, one table
#
# Two critics learn lesson 1's token tree, `food_tree()`, from the same 1,000 completions. One is
# `tabular`'s TD(λ), fed a token at a time. The other waits for each completion to end, and adds α
# times `lc.gae`. `tree.sample` gives a batch, with tensors of `states`, `actions` and `rewards`,
# and their `mask`. `[None]` makes a batch of a single row.


# %%
def both_critics(episodes: list, size: int, lam: float) -> tuple[np.ndarray, np.ndarray]:
    """An episode is the states that it acts in, and their rewards. State `size - 1` is "ended"."""
    run = tb.Run((size, 1), td_lambda(alpha=0.1, lam=lam), debug=True)
    table = torch.zeros(size, dtype=torch.float64)
    for states, rewards in episodes:
        following = [*states[1:].tolist(), size - 1]
        for s, r, s_next in zip(states.tolist(), rewards.tolist(), following, strict=True):
            run.observe(s, 0, r, s_next, terminated=s_next == size - 1)

        mask = torch.ones(1, len(states), dtype=torch.bool)
        estimate = lc.gae(rewards.double()[None], table[states][None], mask, lam, truncated=False)
        table.index_add_(0, states, 0.1 * estimate.advantages[0])  # V ← V + α·Â at those states
    return run.v, table.numpy()


tree = food_tree()
batch = tree.sample(1000, seed=SEED)
episodes = [(batch.states[i, row], batch.rewards[i, row]) for i, row in enumerate(batch.mask)]
critics = {lam: both_critics(episodes, len(tree.values), lam) for lam in (0.0, 0.5, 0.95)}
for lam, (traces, gae) in critics.items():
    agree = abs(traces - gae).max() < 1e-12
    print(f"λ = {lam}: V(prompt) {traces[0]:.12f} and {gae[0]:.12f}; all entries agree: {agree}")

# %% [markdown]
# Is that always so? Here is an episode that comes back to its first state, as no text can.

# %%
loop = [(torch.tensor([0, 1, 0]), torch.tensor([1.0, 0.0, 1.0]))]
revisited = both_critics(loop, 3, lam=0.5)
print(f"V(0) is {revisited[0][0]:.4f} by TD(λ), and {revisited[1][0]:.4f} by GAE")

# %% tags=["figure"]
# How much of a later TD error reaches a token, and the two critics' tables against each other
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
for lam in (0.5, 0.9, 0.95, 1.0):
    left.plot(lam ** np.arange(61), label=f"λ = {lam}")
left.set(title="Weight of a later TD error in Â", xlabel="tokens later")
left.legend(frameon=False)
right.plot([0, 1], [0, 1], "k:")
right.plot(*critics[0.95], "o", alpha=0.6)
right.set(title="Each prefix's V at λ = 0.95", xlabel="by tb.TDLambda", ylabel="by lc.gae")
figure.savefig("td_lambda_and_gae.png")

# %% [markdown]
# ## What it shows
#
# - On text, TD(λ) and GAE give the same table to twelve decimal places, at each λ that we tried.
# - The reason is that a prefix never occurs twice in an episode. TD(λ) changes only states that it
#   has left for good, so its later TD errors are the ones that GAE sees. Where a state does come
#   back, the two differ a little.
# - λ sets how far news reaches: about 1/(1 − λ) tokens. At λ = 0.95 a TD error 20 tokens on still
#   counts for 0.36, and one 100 tokens on for 0.006. Beyond that reach, credit rests on the critic.
#
# ## The misconception
#
# *"λ is a second discount."* They stand side by side in the formula, but γ changes the question:
# which rewards count, and so what the true values are. λ changes only how we estimate the answer.
#
# ## Exercises


# %% tags=["exercise"]
def gae_from_errors(errors: list[float], gamma: float, lam: float) -> list[float]:
    """Â for each step of an episode, given its TD errors."""
    return ...


check(gae_from_errors)


# %% tags=["exercise"]
def n_step_weights(lam: float, length: int) -> list[float]:
    """The λ-return's weights on the targets for n = 1 … length. The last is the full return."""
    return ...


check(n_step_weights)
